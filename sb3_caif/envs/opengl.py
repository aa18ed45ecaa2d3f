"""Choosing an OpenGL backend, and keeping Mesa's LLVM apart from triton's.

Mesa makes the symbols of its LLVM global. triton contains another LLVM, and segfaults if it binds to Mesa's.
PyTorch's default Linux build imports triton when an optimizer is first used.
"""

import ctypes.util
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder

OPENGL_ADVICE = (
    "MuJoCo cannot render on this machine. On Debian or Ubuntu, install `libegl1 libgl1-mesa-dri`, "
    "or install `libosmesa6` and set MUJOCO_GL=osmesa."
)


class TritonFinder:
    """An import finder that, if another LLVM is already loaded, makes triton's library prefer its own symbols."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        is_in_conflict = name == "triton._C.libtriton" and hasattr(ctypes.CDLL(None), "LLVMContextCreate")
        if is_in_conflict and (spec := PathFinder.find_spec(name, path)):
            ctypes.CDLL(spec.origin, getattr(os, "RTLD_DEEPBIND", 0))  # the import then reuses this handle


def prepare_rendering() -> None:
    """Choose an OpenGL backend, unless the user has, and import triton before Mesa is loaded."""
    if importlib.util.find_spec("triton") is not None:
        importlib.import_module("triton")
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL") and not os.environ.get("DISPLAY"):
        os.environ["MUJOCO_GL"] = _find_headless_backend()
    if os.environ.get("MUJOCO_GL") == "osmesa":
        # dm_control's rendering thread is gone by the time that an unclosed context is freed at exit.
        os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")


def _find_headless_backend() -> str:
    for backend, library in (("egl", "EGL"), ("osmesa", "OSMesa")):
        # PyOpenGL serves one platform per process, and MuJoCo refuses any other.
        if os.environ.get("PYOPENGL_PLATFORM", backend) == backend and ctypes.util.find_library(library):
            return backend
    raise RuntimeError(OPENGL_ADVICE)
