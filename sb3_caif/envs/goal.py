"""Wrappers that attach a goal to an environment's observations."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import is_wrapped

from sb3_caif.data.goals import (
    ACHIEVED_GOAL,
    GOAL_MASK,
    HAS_GOAL,
    OBSERVATION,
    format_goal_key,
    get_alternatives,
    is_goal_key,
    list_goals,
    make_blank_goal,
)
from sb3_caif.data.images import ImageLayout, Region, is_image_shape
from sb3_caif.data.observations import check_keys, select_numeric_keys, split_by_key
from sb3_caif.data.sensors import ImageSensor, Sensor, VectorSensor, copy_checked, make_camera_sensor

REFUSED_WRAPPERS: dict[type[gym.Wrapper], str] = {
    gym.wrappers.FrameStackObservation: "a goal is a single frame, and the agent has a state, so it sees motion",
    gym.wrappers.NormalizeObservation: "observations would drift away from the goal, and the agent normalises both",
    gym.wrappers.Autoreset: "its resets would not draw a new goal. Put it outside the goal wrapper",
}


class _Goal(NamedTuple):
    """One goal, by the keys of the wrapped environment."""

    values: dict[str, np.ndarray]
    masks: dict[str, np.ndarray]  # from alpha channels


class _GoalWrapper(gym.ObservationWrapper, gym.utils.RecordConstructorArgs, ABC):
    """Chooses a goal at each reset and adds it to every observation. Rewards pass through."""

    def __init__(self, env: gym.Env, goal: Any, mask: Any, key: Any, keep: Sequence[str] | None) -> None:
        gym.ObservationWrapper.__init__(self, env)
        for wrapper, reason in REFUSED_WRAPPERS.items():
            if is_wrapped(env, wrapper):
                raise ValueError(f"Remove {wrapper.__name__}: {reason}.")
        self.call_count = 0  # tells an agent that something else has used its environment
        self._parts = self._select_parts(env.observation_space, goal, key, keep)
        self._sensors = {name: self._make_sensor(name, space) for name, space in self._parts.items()}
        self._names = {name: name for name in self._parts}  # in this wrapper's observations
        if len(self._covered) == 1 and self._covered[0] not in (OBSERVATION, ACHIEVED_GOAL):
            self._names |= {self._covered[0]: OBSERVATION} | (
                {OBSERVATION: "state"} if OBSERVATION in self._parts else {}
            )
            if len(set(self._names.values())) < len(self._names):
                raise ValueError(
                    f"Rename the key '{OBSERVATION}': the wrapper gives that name to '{self._covered[0]}'."
                )
        views = {self._names[name]: getattr(sensor, "view", None) for name, sensor in self._sensors.items()}
        self.camera_views = {name: view for name, view in views.items() if view}  # the agent applies them in predict
        self._capacity, self._is_optional = max(1, len(get_alternatives(goal))), goal is None
        self._has_mask, self._mask = True, None
        self.set_goal(goal, mask)
        self._has_mask = mask is not None or any(
            one.masks for goals in self._sources if not callable(goals) for one in goals
        )
        parts = {self._names[name]: sensor.space for name, sensor in self._sensors.items()}
        for name in self._covered:
            sensor, output_name = self._sensors[name], self._names[name]
            parts |= {format_goal_key(output_name, index): sensor.space for index in range(self._capacity)}
            if self._has_mask:
                parts[format_goal_key(output_name, prefix=GOAL_MASK)] = spaces.MultiBinary(sensor.mask_shape)
        self.observation_space = spaces.Dict(parts | ({HAS_GOAL: spaces.MultiBinary(1)} if self._is_optional else {}))

    def set_goal(self, goal: Any, mask: Any = None) -> None:
        """Replace the goal, and the mask if one is given, from the next reset on. Both take the constructor's forms.

        The observation space stays, so ``None``, a mask or a longer ``AnyOf`` needs a wrapper that was built with one.
        """
        alternatives = get_alternatives(goal)
        if len(alternatives) > self._capacity or not (alternatives or self._is_optional):
            raise self._make_capacity_error(f"hold {self._capacity} goal(s), and cannot hold {len(alternatives)}")
        rank = None if isinstance(first := self._sensors[self._covered[0]], ImageSensor) else len(first.space.shape)
        # Goals that are not functions are read now, so that a bad one fails at once.
        sources = [one if callable(one) else list(map(self._read_goal, list_goals(one, rank))) for one in alternatives]
        if mask is not None:
            self._mask = mask if callable(mask) and self._has_mask else self._read_mask(mask)
        self._sources = sources
        self.call_count += 1

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        frames = self._read_frames(observation)  # first: a goal function that renders may overwrite the same buffer
        blank = _Goal({name: make_blank_goal(self._sensors[name].space) for name in self._covered}, {})
        goals = [self._draw_goal(source) for source in self._sources] or [blank]
        masks = self._read_mask(self._mask(self.env)) if callable(self._mask) else self._mask or {}
        self._goal_parts = {}
        for name in self._covered:
            for index, goal in zip(range(self._capacity), cycle(goals)):
                self._goal_parts[format_goal_key(self._names[name], index)] = goal.values[name]
            if self._has_mask:
                everything = np.ones(self._sensors[name].mask_shape, np.int8)
                mask = np.prod(
                    [everything, *(one[name] for one in (masks, *(g.masks for g in goals)) if name in one)], 0
                )
                self._goal_parts[format_goal_key(self._names[name], prefix=GOAL_MASK)] = mask.astype(np.int8)
        if self._is_optional:
            self._goal_parts[HAS_GOAL] = np.array([bool(self._sources)], np.int8)
        return frames | self._copy_goal_parts(), info

    def observation(self, observation: Any) -> dict[str, np.ndarray]:
        return self._read_frames(observation) | self._copy_goal_parts()

    def _copy_goal_parts(self) -> dict[str, np.ndarray]:
        return {key: part.copy() for key, part in self._goal_parts.items()}

    def _read_frames(self, observation: Any) -> dict[str, np.ndarray]:
        self.call_count += 1
        if isinstance(space := self.env.observation_space, spaces.Dict):
            check_keys(observation, space)
        else:
            observation = {OBSERVATION: observation}
        frames = {}
        for name, sensor in self._sensors.items():
            frame = copy_checked(observation[name], self._parts[name], name)
            if isinstance(sensor, ImageSensor) and sensor.view:
                frame = sensor.apply_view(frame)
            frames[self._names[name]] = frame
        return frames

    def _select_parts(self, space: spaces.Space, goal: Any, key: Any, keep: Sequence[str] | None) -> dict[str, Any]:
        """The spaces that are passed on. Sets ``_covered``, the keys that the goal is for."""
        all_parts = getattr(space, "spaces", {OBSERVATION: space})
        numeric_parts = getattr(select_numeric_keys(space), "spaces", all_parts)
        parts = {name: part for name, part in numeric_parts.items() if not is_goal_key(name)}
        example = next(iter(get_alternatives(goal)), None)
        example = example[0] if isinstance(example, list | tuple) and example else example
        if key is None and isinstance(example, Mapping):
            key = [name for name in example if not is_goal_key(name)]
        self._covered = [self._find_key(parts)] if key is None else [key] if isinstance(key, str) else list(key)
        kept = list(parts) if keep is None else [keep] if isinstance(keep, str) else list(keep)
        if (missing := [name for name in (*self._covered, *kept) if name not in parts]) or not self._covered:
            raise ValueError(f"The observation lacks the keys {missing}, as images or vectors: its space is {space}.")
        if ignored := sorted(name for name in all_parts if name not in numeric_parts):
            warnings.warn(f"These keys of the observation are ignored: {ignored}.", stacklevel=4)
        kept = [name for name in kept if name != ACHIEVED_GOAL]  # it would be taken for the subject of the new goal
        return {name: parts[name] for name in (*self._covered, *kept)}

    def _read_goal(self, goal: Any) -> _Goal:
        parts = {name: self._sensors[name].read_goal(one) for name, one in split_by_key(goal, self._covered).items()}
        masks = {name: alpha for name, (_, alpha) in parts.items() if alpha is not None}
        if masks and not self._has_mask:
            raise self._make_capacity_error("hold no mask, and this goal's transparent pixels are one")
        return _Goal(
            {name: self._sensors[name].to_observation(frames[0]) for name, (frames, _) in parts.items()}, masks
        )

    def _read_mask(self, mask: Any) -> dict[str, np.ndarray]:
        if not self._has_mask:
            raise self._make_capacity_error("hold no mask")
        parts = split_by_key(mask, self._covered, is_partial=True)
        return {name: self._sensors[name].read_mask(part) for name, part in parts.items()}

    def _draw_goal(self, source: Any) -> _Goal:
        if callable(source):
            return self._read_goal(source(self.env))
        return source[self.np_random.integers(len(source)) if len(source) > 1 else 0]

    def _make_capacity_error(self, problem: str) -> ValueError:
        return ValueError(
            f"This wrapper's observations {problem}. Build another around it, which any trained agent accepts: "
            f"env = {type(self).__name__}(env, goal, mask=mask)."
        )

    def _make_sensor(self, name: str, space: spaces.Space) -> Sensor:
        return VectorSensor(space)

    @abstractmethod
    def _find_key(self, parts: dict[str, spaces.Space]) -> str:
        """The key that a goal without keys is for."""


class GoalImageWrapper(_GoalWrapper):
    """Turns an image observation into ``{"observation": image, "desired_goal": image}``.

    Other keys of a Dict observation are passed on. A goal for several keys is put in ``"desired_goal/<key>"``.

    :param env: An environment whose observation is an image or a Dict. If it has a goal already, this one replaces it.
    :param goal: An array, a PIL image or a file path, or a dict of those by key; a list of goals, of which one is drawn
        per episode with the environment's generator; or a function of ``env``, called at each reset, that returns one.
        ``AnyOf(a, b)`` makes several count as success, and ``None`` leaves the agent to explore.
    :param keep: The other keys to pass on. By default, all of them.
    :param mask: True or white where the goal matters, in any form that a goal takes except a list. A goal's own
        transparent pixels are masked out too.
    :param key: The key, or keys, that the goal is for. Needed only with several cameras, if ``goal`` is no dict.
    :param size: The shorter side, or ``(height, width)``, to which every camera is resized; or a dict of those by key.
    :param crop: ``(left, top, right, bottom)`` in the pixels of the goal's camera; or a dict of those by key.
    """

    def __init__(
        self,
        env: gym.Env,
        goal: Any,
        keep: Sequence[str] | None = None,
        *,
        mask: Any = None,
        key: str | Sequence[str] | None = None,
        size: int | tuple[int, int] | Mapping[str, Any] | None = None,
        crop: Region | Mapping[str, Region] | None = None,
    ) -> None:
        arguments = {"goal": goal, "keep": keep, "mask": mask, "key": key, "size": size, "crop": crop}
        gym.utils.RecordConstructorArgs.__init__(self, **arguments, _disable_deepcopy=True)
        self._size, self._crop = size, crop
        super().__init__(env, goal, mask, key, keep)
        cameras = [name for name, sensor in self._sensors.items() if isinstance(sensor, ImageSensor)]
        for option in (size, crop):
            if isinstance(option, Mapping):
                split_by_key(option, cameras, is_partial=True)

    def _find_key(self, parts: dict[str, spaces.Space]) -> str:
        images = [name for name, part in parts.items() if isinstance(part, spaces.Box) and len(part.shape) > 1]
        images = [name for name in images if is_image_shape(parts[name].shape)] or images
        if len(images) > 1 and not {OBSERVATION, ACHIEVED_GOAL} & set(images):
            raise ValueError(f"The observation has the cameras {images}. Say which the goal is for: key='{images[0]}'.")
        name = next((name for name in (OBSERVATION, ACHIEVED_GOAL, *images) if name in images), next(iter(parts)))
        ImageLayout.from_space(parts[name])
        return name

    def _make_sensor(self, name: str, space: spaces.Space) -> Sensor:
        if not (isinstance(space, spaces.Box) and is_image_shape(space.shape)):
            return VectorSensor(space)
        size = self._size.get(name) if isinstance(self._size, Mapping) else self._size
        crop = (
            self._crop.get(name) if isinstance(self._crop, Mapping) else self._crop if name in self._covered else None
        )
        return make_camera_sensor(space, size, crop)


class GoalVectorWrapper(_GoalWrapper):
    """Turns a vector observation into ``{"observation": vector, "desired_goal": vector}``.

    :param env: An environment whose observation is a Box or a Dict. If it has a goal already, this one replaces it.
    :param goal: The vector to reach, or a dict of them by key; a list of goals, or a function of ``env`` that returns
        one; ``AnyOf`` several of those; or ``None``.
    :param mask: True for each entry that matters.
    :param key: The key, or keys, that the goal is for. Needed only if there are several and ``goal`` is no dict.
    """

    def __init__(self, env: gym.Env, goal: Any, *, mask: Any = None, key: str | Sequence[str] | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, goal=goal, mask=mask, key=key, _disable_deepcopy=True)
        self._goal_size = np.shape(goal)[-1:] if isinstance(goal, np.ndarray | list | tuple) else None
        super().__init__(env, goal, mask, key, None)

    def _find_key(self, parts: dict[str, spaces.Space]) -> str:
        if ACHIEVED_GOAL in parts and (OBSERVATION not in parts or parts[OBSERVATION].shape != self._goal_size):
            return ACHIEVED_GOAL
        names = (
            [OBSERVATION] if OBSERVATION in parts else [name for name in parts if not is_image_shape(parts[name].shape)]
        )
        if len(names) != 1 or not isinstance(parts[names[0]], spaces.Box):
            raise ValueError(f"Expected one Box observation, but got {self.env.observation_space}. Name it with key=.")
        return names[0]
