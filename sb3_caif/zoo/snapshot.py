"""A copy, in a run's directory, of the user's modules and files that its environment is built from."""

import ast
import contextlib
import importlib
import json
import os
import pickle
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym

from sb3_caif.envs.backgrounds import FRAME_SUFFIXES, VIDEO_SUFFIXES

# Only images, arrays and robot models, because a string in the code may as well name a file of credentials.
ASSET_SUFFIXES = FRAME_SUFFIXES | VIDEO_SUFFIXES | {".gif", ".pgm", ".ppm", ".tif", ".tiff", ".npy", ".npz"}
ASSET_SUFFIXES |= {".xml", ".urdf", ".obj", ".stl"}
MAX_ASSET_BYTES = 100 * 2**20  # of one file or directory that is named in the code


class Snapshot:
    """The copy in ``parameter_directory``, where RL Zoo keeps a run's ``config.yml``."""

    def __init__(self, parameter_directory: str | os.PathLike) -> None:
        self.root = Path(parameter_directory).absolute() / "snapshot"
        self.manifest_path = self.root / "manifest.json"

    def save(self, env_id: str, gym_packages: Sequence[str], settings: Any) -> None:
        """Copy the modules that are not installed, and the files that they or the nested ``settings`` name."""
        self.root.mkdir(exist_ok=True)
        spec, copies = gym.spec(env_id), dict[str, str]()
        if isinstance(spec.entry_point, str):  # so far, perhaps only subprocesses have imported it
            importlib.import_module(spec.entry_point.partition(":")[0])
        with contextlib.suppress(TypeError, pickle.PicklingError):  # gym_packages may still register it
            (self.root / "spec.pkl").write_bytes(cloudpickle.dumps(spec))

        def copy_setting(text: str) -> None:
            if os.path.isfile(path := Path(os.path.expanduser(text))) and path.suffix.lower() in ASSET_SUFFIXES:
                _copy_file(path, self.root / copies.setdefault(text, f"files/{len(copies)}/{path.name}"))
            else:
                _copy_assets(text, Path.cwd(), self.root / "cwd")

        _map_strings(copy_setting, settings)
        _map_strings(lambda text: _copy_assets(text, Path.cwd(), self.root / "cwd"), spec.kwargs)
        for path, import_path in _find_local_modules():
            _copy_file(path, destination := self.root / "modules" / import_path)
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    _copy_assets(node.value, path.parent, destination.parent)
                    _copy_assets(node.value, Path.cwd(), self.root / "cwd")
        manifest = {"env_id": env_id, "gym_packages": list(gym_packages), "copies": copies, "cwd": os.getcwd()}
        self.manifest_path.write_text(json.dumps(manifest), encoding="utf-8")

    def register_env(self) -> None:
        """Register the run's environment. A module that can be imported as it is takes precedence over its copy."""
        manifest = self._read_manifest()
        sys.path.append(str(self.root / "modules"))
        with self.enter_working_directory():
            for package in manifest["gym_packages"]:
                importlib.import_module(package)
            if manifest["env_id"] not in gym.registry and (path := self.root / "spec.pkl").is_file():
                gym.registry[manifest["env_id"]] = pickle.loads(path.read_bytes())

    def enter_working_directory(self) -> contextlib.AbstractContextManager:
        """A context in which relative paths mean what they did in training."""
        is_needed = (self.root / "cwd").is_dir() and os.getcwd() != self._read_manifest()["cwd"]
        return contextlib.chdir(self.root / "cwd") if is_needed else contextlib.nullcontext()

    def resolve_paths(self, settings: Any) -> Any:
        """The nested ``settings``, with each copied file's path replaced by that of its copy."""
        copies = self._read_manifest()["copies"]
        return _map_strings(lambda text: str(self.root / copies[text]) if text in copies else text, settings)

    def _read_manifest(self) -> dict[str, Any]:
        return json.loads(self.manifest_path.read_bytes())


def _map_strings(function: Callable[[str], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_strings(function, item) for item in value)
    return function(value) if isinstance(value, str) else value


def _find_local_modules() -> Iterator[tuple[Path, Path]]:
    """The source file of each imported module that is not installed, and its path from its ``sys.path`` entry."""
    stdlib_directory = sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_installed = {"site-packages", "dist-packages"} & {*path.parts} or path.is_relative_to(stdlib_directory)
        is_ours = name.partition(".")[0] in ("sb3_caif", "rl_zoo3")  # which may be installed in editable mode
        if path.suffix == ".py" and not is_installed and not is_ours and path.is_file():
            depth = name.count(".") + 1 + (path.name == "__init__.py")
            yield path, Path(*path.parts[-depth:])


def _copy_assets(text: str, source_directory: Path, output_directory: Path) -> None:
    """If ``text`` is the relative path of an asset, or of a directory with assets, copy those."""
    path, source = Path(text), source_directory / text
    if not path.parts or path.is_absolute() or ".." in path.parts or not os.path.exists(source):
        return
    if output_directory.is_relative_to(source):  # the log directory
        return
    candidates = source.rglob("*") if source.is_dir() else [source]
    files = [file for file in candidates if file.suffix.lower() in ASSET_SUFFIXES and file.is_file()]
    if sum(file.stat().st_size for file in files) > MAX_ASSET_BYTES:
        warnings.warn(f"{source} exceeds {MAX_ASSET_BYTES >> 20} MiB and is not copied into the run.", stacklevel=2)
        return
    for file in files:
        _copy_file(file, output_directory / file.relative_to(source_directory))


def _copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
