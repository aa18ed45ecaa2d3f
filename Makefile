# Each target first installs what it needs into .venv, with uv and the Python in .python-version.
VENV ?= .venv
# For example a CPU build's URL, in place of the default Linux build of several GB.
TORCH ?= torch
BIN = $(VENV)/bin
# Where uv is missing, PYTHON installs it into .uv.
PYTHON ?= python3
LOCAL_UV := $(shell uv --version >/dev/null 2>&1 || echo .uv/bin/uv)
UV = $(or $(LOCAL_UV),uv)

# uv compiles no bytecode, and without any each of the tests' subprocesses takes several seconds longer to import PyTorch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-wheel opengl

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev opengl
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict --quiet
	$(BIN)/pytest -n 2 --dist worksteal

# The base package and the minigrid extra install from wheels alone, and train, on the latest Python.
test-wheel: | $(LOCAL_UV)
	bash .ci/test-wheel $(or $(abspath $(LOCAL_UV)),uv) 3.15 "$(TORCH)"

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install uv

$(VENV)/created: .python-version | $(LOCAL_UV)
	$(UV) venv --allow-existing $(VENV)
	touch $@

$(VENV)/installed-demo: $(VENV)/created pyproject.toml $(wildcard hook/*.*) | $(LOCAL_UV)
	$(UV) pip install --python $(VENV) --reinstall-package sb3_caif "$(TORCH)" -e ".[minigrid]"
	touch $@

$(VENV)/installed-dev: $(VENV)/created pyproject.toml $(wildcard hook/*.*) | $(LOCAL_UV)
	$(UV) pip install --python $(VENV) --reinstall-package sb3_caif "$(TORCH)" -e ".[dev]" --group dev
	touch $@

# MuJoCo renders through Mesa. Where there is no apt, install your system's equivalents.
MESA = libegl1 libgl1 libgl1-mesa-dri libosmesa6
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
opengl:
	@if command -v apt-get >/dev/null && ! dpkg -s $(MESA) >/dev/null 2>&1; then \
		$(SUDO) apt-get update && $(SUDO) apt-get install -y --no-install-recommends $(MESA); \
	fi
