"""Registers sb3_caif with RL Zoo at the moment that ``rl_zoo3`` is imported.

The zoo fixes its ``--algo`` choices before it imports any plugin, so every interpreter calls :func:`install_hook`
at startup: through a ``.start`` file from Python 3.15 on, and through a ``.pth`` file before. This module therefore
imports nothing that Python has not already loaded, and it never raises. ``SB3_CAIF_ZOO_HOOK=0`` turns it off.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _ZooFinder:
    """An import finder that lets the others find ``rl_zoo3``, and registers once that has run."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "rl_zoo3":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            exec_module = spec.loader.exec_module

            def exec_and_register(module: "ModuleType") -> None:
                exec_module(module)
                if module.__name__ == name:  # a zip's loader serves other modules too
                    _register_algorithms()

            spec.loader.exec_module = exec_and_register  # type: ignore[method-assign]
        return spec


def _register_algorithms() -> None:
    try:
        from sb3_caif.zoo import register

        register()
    except Exception as error:
        import warnings

        warnings.warn(f"sb3_caif could not register with RL Zoo: {error!r}", stacklevel=2)


def install_hook() -> None:
    """Add the finder once. A virtual environment may call this twice, and two finders would recurse."""
    is_installed = any(isinstance(finder, _ZooFinder) for finder in sys.meta_path)
    if not is_installed and os.environ.get("SB3_CAIF_ZOO_HOOK") != "0":
        sys.meta_path.insert(0, _ZooFinder())
