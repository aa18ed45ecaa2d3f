"""Letting Gymnasium's and dm_control's MuJoCo renderers share a process.

A thread has one current OpenGL context, and each library assumes that it is still its own. Unpatched, one renderer
draws with, or deletes, another's buffers and textures, and the frames are blank or wrong without any error.
"""

import atexit
import importlib
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import wrapt

from sb3_caif.envs.opengl import TritonFinder, prepare_rendering


def install_renderer_patches() -> None:
    """Patch each library now if it is imported, and otherwise when it is. This imports none of them."""
    if sys.platform == "linux":
        sys.meta_path.insert(0, TritonFinder())
    wrapt.register_post_import_hook(_patch_gymnasium, "gymnasium.envs.mujoco.mujoco_rendering")
    wrapt.register_post_import_hook(_patch_dm_control, "dm_control._render")
    wrapt.register_post_import_hook(_patch_dm_control_context, "dm_control._render.base")
    wrapt.register_post_import_hook(_filter_shape_warning, "dm_control.composer.environment")


def _call_before(owner: type, method_name: str, action: Callable[[Any], object]) -> None:
    def call(method: Callable, instance: Any, args: tuple, kwargs: dict) -> Any:
        action(instance)
        return method(*args, **kwargs)

    wrapt.wrap_function_wrapper(owner, method_name, call)


def _patch_gymnasium(module: Any) -> None:
    _call_before(module.OffScreenViewer, "_get_opengl_backend", _prepare_viewer)
    _call_before(module.OffScreenViewer, "free", _free_buffers)
    for viewer_class in (module.OffScreenViewer, module.WindowViewer):
        _call_before(viewer_class, "render", viewer_class.make_context_current)
    _call_before(module.WindowViewer, "free", _free_window_buffers)
    module.MujocoRenderer.close = _close_renderer


def _prepare_viewer(viewer: Any) -> None:
    prepare_rendering()
    if os.environ.get("MUJOCO_GL") == "osmesa":  # its functions are gone by the time of a destructor at exit
        reference = weakref.ref(viewer)
        atexit.register(lambda: (live_viewer := reference()) and live_viewer.free())


def _free_buffers(viewer: Any) -> None:
    # Left to the garbage collector, they would be deleted in whichever context is current by then.
    if hasattr(viewer, "con") and hasattr(viewer.opengl_context, "as_current"):
        with viewer.opengl_context.as_current():
            vars(viewer).pop("con").free()


def _free_window_buffers(viewer: Any) -> None:
    if hasattr(viewer, "con") and viewer.window and not sys.is_finalizing():
        viewer.make_context_current()
        viewer.con.free()


def _close_renderer(renderer: Any) -> None:
    # Gymnasium's own calls glfw.terminate(), which destroys the contexts of all other environments too.
    while renderer._viewers:
        renderer._viewers.popitem()[1].free()
    renderer.viewer = None


def _patch_dm_control(module: Any) -> None:
    """dm_control chooses its backend on import, and without ``MUJOCO_GL`` takes GLFW even if there is no display."""
    default_class = module.Renderer

    def create_context(*args: Any, **kwargs: Any) -> Any:
        prepare_rendering()
        backend = os.environ.get("MUJOCO_GL")
        if backend == "egl" and not importlib.import_module("mujoco.egl").EGL_DISPLAY:
            # MuJoCo's first context registers an exit handler that ends the shared display. Registered now, it
            # runs after the handler that frees this context.
            sys.modules["mujoco.egl"].GLContext(1, 1).free()
        is_replaced = module.BACKEND == "glfw" and backend in ("egl", "osmesa")
        return (getattr(module, f"_import_{backend}")() if is_replaced else default_class)(*args, **kwargs)

    module.Renderer = create_context


def _patch_dm_control_context(module: Any) -> None:
    make_current = module.ContextBase.make_current

    @contextmanager
    def always_make_current(context: Any) -> Iterator[Any]:
        with make_current(context) as executor:  # skips the switch if this was dm_control's last context
            executor.call(context._platform_make_current)
            yield executor

    module.ContextBase.make_current = always_make_current


def _filter_shape_warning(module: Any) -> None:
    """This module, which shimmy imports, turns on every DeprecationWarning, and named indexing raises one per step."""
    warnings.filterwarnings("ignore", "Setting the shape on a NumPy array", DeprecationWarning, r"dm_control\.")
