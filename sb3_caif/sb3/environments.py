"""Refusing environments that would fail obscurely, and checking what they return during collection."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    is_vecenv_wrapped,
    unwrap_vec_normalize,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_caif.data.goals import OBSERVATION, find_covered_keys
from sb3_caif.data.observations import check_keys, select_numeric_keys
from sb3_caif.data.sensors import copy_checked

OVERWRITTEN_EPISODE_LIMIT = 3


class ObservationGuard(gym.ObservationWrapper):
    """Copies each observation, and refuses one that a vector environment would broadcast or truncate."""

    def observation(self, observation: Any) -> Any:
        space = self.observation_space
        if not isinstance(space, gym.spaces.Dict):
            return copy_checked(observation, space, OBSERVATION)
        check_keys(observation, self.env.observation_space)  # type: ignore[arg-type]
        return {key: copy_checked(observation[key], part, key) for key, part in space.items()}


def guard_environment(env: GymEnv) -> GymEnv:
    """Check a single environment's observations, and drop keys that SB3 cannot hold, such as a mission string."""
    if isinstance(env, gym.vector.VectorEnv):
        raise ValueError(
            "Stable-Baselines3 cannot train on Gymnasium's vector environments, such as those of gym.make_vec. "
            "Use stable_baselines3.common.env_util.make_vec_env."
        )
    if not isinstance(env, gym.Env):
        return env
    space, numeric_space = env.observation_space, select_numeric_keys(env.observation_space)
    guard = ObservationGuard(env)
    if dropped := sorted(getattr(space, "spaces", {}).keys() - getattr(numeric_space, "spaces", {}).keys()):
        warnings.warn(f"These keys are ignored, and removed from the observation space: {dropped}.", stacklevel=2)
        guard.observation_space = numeric_space
        if all(isinstance(space[key].sample(), str) for key in dropped):  # type: ignore[index]
            env.observation_space = numeric_space  # evaluate_policy and EvalCallback fail on a space with text
    return guard


def check_environment(env: VecEnv | None) -> None:
    """Refuse vector wrappers that alter the goal, or what replay holds."""
    if env is None:
        return
    if any(env.env_is_wrapped(gym.wrappers.NormalizeObservation)):
        raise ValueError("Remove NormalizeObservation: it would make replay drift, and the agent normalises inputs.")
    copies = env.get_attr("observation_space") if isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv) else []
    if len({frozenset(getattr(space, "spaces", ())) for space in copies}) > 1:
        raise ValueError("The environments' observations have different keys. Give each the same kind of goal.")
    normalize = unwrap_vec_normalize(env)
    if normalize is not None and normalize.norm_obs:
        raise ValueError(
            "VecNormalize would make observations drift apart from goals and from replay. Remove it: the agent "
            "normalises its inputs itself."
        )
    if is_vecenv_wrapped(env, VecFrameStack) and find_covered_keys(env.observation_space):
        raise ValueError(
            "VecFrameStack fills the goal with blank frames at each reset. Remove it: the agent has a state, "
            "so it sees motion without a stack."
        )


def get_camera_views(env: VecEnv | None) -> dict[str, Any]:
    """How the environment's goal wrapper crops and resizes each camera."""
    is_readable = env is not None and isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv)
    return env.get_attr("camera_views", 0)[0] if env and is_readable and env.has_attr("camera_views") else {}


def _is_same_observation(first: Any, second: Any, index: int) -> bool:
    """Whether one observation equals row ``index`` of a batch."""
    if isinstance(first, dict):
        return all(np.array_equal(part, second[key][index]) for key, part in first.items())
    return np.array_equal(first, second[index])


class CollectionEnv(VecEnvWrapper):
    """The training environment as collection steps it: checked, and aware of any other use between its steps."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._inner = venv.unwrapped
        self._envs = self._inner.envs if isinstance(self._inner, DummyVecEnv) else []
        self._guards = [env if is_wrapped(env, ObservationGuard) else ObservationGuard(env) for env in self._envs]
        # A subprocess sends its last frame after the reset, when an environment that reuses its buffer has replaced it.
        self._may_overwrite = isinstance(self._inner, SubprocVecEnv) and not venv.has_attr("call_count")
        self._overwritten_count = 0
        self._marks = self._read_marks()
        self._observation: Any = None

    def was_used_elsewhere(self) -> bool:
        """Whether something else, such as an evaluation, has stepped or reset the environment since this wrapper."""
        infos, counters = self._read_marks()
        return counters != self._marks[1] or any(new is not old for new, old in zip(infos, self._marks[0], strict=True))

    @contextmanager
    def guard(self) -> Iterator[None]:
        """A context in which a ``DummyVecEnv`` copies and checks what its environments return."""
        self._envs[:], unguarded = self._guards, list(self._envs)
        try:
            yield
        finally:
            self._envs[:] = unguarded
        self._marks = self._read_marks()

    def reset(self) -> VecEnvObs:
        with self.guard():
            self._observation = self.venv.reset()
        return self._observation

    def step_wait(self) -> VecEnvStepReturn:
        with self.guard():
            observation, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(dones):
            if (last := infos[index].get("terminal_observation")) is None:
                raise ValueError(
                    "The vector environment ended an episode without info['terminal_observation'], which holds the "
                    "episode's last frame. Set it, as Stable-Baselines3's DummyVecEnv does."
                )
            if self._may_overwrite and self._observation is not None:
                self._check_last_frame(last, observation, int(index), infos[index])
        self._observation = observation
        return observation, rewards, dones, infos

    def _check_last_frame(self, last: Any, observation: Any, index: int, info: dict[str, Any]) -> None:
        if _is_same_observation(last, self._observation, index):
            return
        is_overwritten = info["is_last_frame_lost"] = _is_same_observation(last, observation, index)
        self._overwritten_count = (self._overwritten_count + 1) * is_overwritten
        if self._overwritten_count >= OVERWRITTEN_EPISODE_LIMIT:
            raise ValueError(
                "Each episode's last frame equals the next one's first, so the environment reuses its observation "
                "buffer, which a SubprocVecEnv cannot copy in time. Return a new array from step() and reset()."
            )

    def _read_marks(self) -> tuple[list[Any], list[Any]]:
        """Objects that each step or reset replaces, and values that it changes."""
        counters = []
        for layer in self._envs:
            while isinstance(layer, gym.Wrapper):
                counters += [vars(layer).get("call_count"), vars(layer).get("_elapsed_steps")]
                layer = layer.env
            counters.append(layer._np_random and layer._np_random.bit_generator.state["state"])
        return [*getattr(self._inner, "buf_infos", ()), *self._inner.reset_infos], counters
