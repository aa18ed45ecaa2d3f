"""Seeing an environment through its renderer, and keeping a view as a goal picture."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import is_wrapped

from sb3_caif.data.images import ImageLayout
from sb3_caif.data.observations import get_main_frame
from sb3_caif.data.pictures import read_picture, to_image
from sb3_caif.envs.control import CameraEnv
from sb3_caif.settings import Size, check_value

LOSSLESS = (".png", ".npy")


class RenderedPixels(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Replaces each observation with ``env.render()``, resized just as a screenshot given as the goal will be.

    :param env: An environment made with ``render_mode="rgb_array"``.
    :param size: The shorter side of the pictures. The aspect ratio is kept.
    """

    def __init__(self, env: gym.Env, size: int = 64) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, size=size)
        gym.ObservationWrapper.__init__(self, env)
        if env.render_mode != "rgb_array":
            raise ValueError(f'Make the environment with render_mode="rgb_array"; its mode is {env.render_mode!r}.')
        env.reset()  # most environments cannot render before
        sides = np.array(np.shape(env.render())[:2])  # type: ignore[arg-type]
        height, width = np.rint(sides * check_value("size", size, Size) / sides.min()).astype(int).tolist()
        self.observation_space = spaces.Box(0, 255, (height, width, 3), np.uint8)
        self._layout = ImageLayout.from_space(self.observation_space)

    def observation(self, observation: Any) -> np.ndarray:
        return read_picture(np.asarray(self.env.render()), self._layout)


def _rendered(env: gym.Env) -> Any:
    if env.render_mode != "rgb_array":
        raise ValueError('Pass an observation, or an environment made with render_mode="rgb_array".')
    observes_render = is_wrapped(env, RenderedPixels) or isinstance(env.unwrapped, CameraEnv)
    if not observes_render and len(env.observation_space.shape or ()) != 1:
        raise ValueError("What this environment renders may not be what the agent sees. Pass an observation instead.")
    return env.render()


def save_goal(path: str | os.PathLike, view: gym.Env | np.ndarray | Mapping[str, np.ndarray]) -> None:
    """Save a view as a goal picture, in a PNG or ``.npy`` file.

    :param view: An observation, or an environment with ``render_mode="rgb_array"`` for what it shows now.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in LOSSLESS:
        raise ValueError(f"Save the goal as one of {LOSSLESS}, which keep every pixel, not as {path.name}.")
    seen = _rendered(view) if isinstance(view, gym.Env) else get_main_frame(view)
    if not isinstance(seen, np.ndarray) or seen.ndim not in (2, 3):
        raise ValueError("Pass one image, or an observation with one. `env.reset()` and `env.step()` return it first.")
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, seen)
        return
    to_image(seen, "Use .npy.").save(path)
