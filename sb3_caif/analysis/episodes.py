"""Episodes to look at: played in an environment, or taken from replay."""

import os
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from PIL import Image
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_caif.agents.base import WorldModelAlgorithm
from sb3_caif.data.goals import HAS_GOAL, find_covered_keys, format_goal_key
from sb3_caif.data.observations import get_main_frame
from sb3_caif.data.pictures import to_image


class Episode(NamedTuple):
    """T actions and the T + 1 observations around them, as the environment takes and gives them."""

    frames: np.ndarray  # of the key that the goal covers, or of the one image
    actions: np.ndarray
    goal: Any = None
    observations: list[dict[str, np.ndarray]] | None = None  # whole, if the agent has more than one sensor


def record_episode(
    model: BaseAlgorithm, env: gym.Env, seed: int | None = None, max_steps: int = 1000, deterministic: bool = True
) -> Episode:
    """Play one episode."""
    if not isinstance(env, gym.Env):
        raise TypeError(f"record_episode takes a single Gymnasium environment, not a {type(env).__name__}.")
    observations, state, is_done = [deepcopy(env.reset(seed=seed)[0])], None, False
    actions: list[np.ndarray] = []
    while not is_done and len(actions) < max_steps:
        action, state = model.predict(observations[-1], state, np.array([not actions]), deterministic)
        observation, _, terminated, truncated, _ = env.step(action[()])
        observations.append(deepcopy(observation))
        actions.append(action)
        is_done = terminated or truncated
    keys = find_covered_keys(env.observation_space)
    goals = {key: observations[0][format_goal_key(key)] for key in keys if observations[0].get(HAS_GOAL, True)}
    frames = np.stack([one[keys[0]] if keys else get_main_frame(one) for one in observations])
    has_sensors = isinstance(model, WorldModelAlgorithm) and len(model.policy.observations.sensors) > 1
    return Episode(frames, np.stack(actions), _simplify_goal(goals), observations if has_sensors else None)


def get_latest_episode(model: WorldModelAlgorithm, max_steps: int = 200) -> Episode:
    """The longest part of one episode among the last ``max_steps`` steps in replay."""
    replay, codec = model.replay_buffer, model.policy.observations
    with replay.lock:
        indices = replay.get_latest_episode(max_steps)
        stored = replay.pool.gather(np.append(replay.columns["frame"][indices], replay.columns["goal"][indices[-1]]))
        actions = model.policy.actions.decode(replay.columns["action"][indices])[1:]
    *observations, goal = (
        {key: sensor.to_observation(stored[key][index]) for key, sensor in codec.sensors.items()}
        for index in range(len(indices) + 1)
    )
    frames = np.stack([next(iter(one.values())) for one in observations])
    return Episode(frames, actions, _simplify_goal({key: goal[key] for key in codec.goal_keys}), observations)


def _simplify_goal(parts: dict[str, np.ndarray]) -> Any:
    return parts if len(parts) > 1 else next(iter(parts.values()), None)


def save_gif(
    path: str | os.PathLike, *panels: Sequence[np.ndarray] | np.ndarray, scale: int = 3, fps: float = 20
) -> None:
    """Write sequences of uint8 pictures side by side. A sequence that ends early holds its last picture."""

    def make_tile(panel: Sequence[np.ndarray] | np.ndarray, step: int) -> np.ndarray:
        picture = np.asarray(to_image(panel[min(step, len(panel) - 1)]).convert("RGB"))
        return np.pad(picture.repeat(scale, 0).repeat(scale, 1), ((2, 2), (2, 2), (0, 0)), constant_values=255)

    if len({to_image(panel[0]).height for panel in panels}) != 1:
        raise ValueError("The panels of a GIF must have the same height.")
    steps = range(max(map(len, panels)))
    first, *rest = (Image.fromarray(np.hstack([make_tile(panel, step) for panel in panels])) for step in steps)
    first.save(path, save_all=True, append_images=rest, duration=[1000 / fps] * len(rest) + [1000], loop=0)
