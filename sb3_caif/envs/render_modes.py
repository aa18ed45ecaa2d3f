"""The render modes of the ``caif/`` tasks."""

from collections.abc import Callable, Sequence

import gymnasium as gym


def check_render_mode(render_mode: str | None, supported_modes: Sequence[str] = ("rgb_array", "human")) -> None:
    """Refuse a mode that would otherwise be taken for another."""
    if render_mode is not None and render_mode not in supported_modes:
        raise ValueError(
            f"render_mode must be None or one of {list(supported_modes)}, but it is {render_mode!r}. "
            "Around 'rgb_array', Gymnasium's HumanRendering opens a window and RenderCollection keeps a list of frames."
        )


def make_with_render_mode(make_env: Callable[[str | None], gym.Env], render_mode: str | None) -> gym.Env:
    """Call ``make_env``, which knows only ``"rgb_array"`` and None, and add a window for ``"human"``."""
    check_render_mode(render_mode)
    return gym.wrappers.HumanRendering(make_env("rgb_array")) if render_mode == "human" else make_env(render_mode)
