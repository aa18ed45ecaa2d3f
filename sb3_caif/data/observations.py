"""Translation of whole observations into dicts of frames, and of the goals that they carry."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_caif.data.goals import (
    GOAL,
    GOAL_MASK,
    HAS_GOAL,
    OBSERVATION,
    find_covered_keys,
    format_goal_key,
    is_goal_key,
    make_blank_goal,
)
from sb3_caif.data.images import ImageLayout, is_image_shape
from sb3_caif.data.sensors import NUMERIC_SPACES, ImageSensor, Sensor, VectorSensor, View

Frames = dict[str, np.ndarray]  # (n, *sensor.shape) for each key
Tensors = dict[str, th.Tensor]  # the same as tensors, or features derived from them
InputKind = Literal["images", "vectors", "any"]


class Goals(NamedTuple):
    """What each of n environments is asked for."""

    alternatives: list[Frames]  # of the covered keys; any of them counts as success
    is_given: np.ndarray  # (n,) False where there is no goal, and the frames mean nothing
    masks: Frames | None = None  # for each covered key, True where the goal matters; None if all of it does


def select_rows[Rows: Mapping[str, Any]](frames: Rows, index: Any) -> Any:
    """Index every array or tensor of a dict along its first axis."""
    return {key: part[index] for key, part in frames.items()}


def count_rows(frames: Mapping[str, Any]) -> int:
    """The length of the first axis."""
    return next(iter(frames.values())).shape[0]


def concatenate_frames(parts: Sequence[Frames]) -> Frames:
    """Join dicts of arrays along their first axis."""
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def to_tensors(frames: Frames, device: th.device) -> Tensors:
    """Share the arrays' memory where PyTorch can."""
    return {
        key: th.as_tensor(part if part.flags.writeable and min(part.strides) >= 0 else part.copy(), device=device)
        for key, part in frames.items()
    }


def get_main_frame(observation: Any) -> Any:
    """The array that stands for an observation: its "observation", unless that is a vector beside one image."""
    if not isinstance(observation, Mapping):
        return observation
    images = {key: part for key, part in observation.items() if not is_goal_key(key) and np.ndim(part) > 1}
    if OBSERVATION in images or (OBSERVATION in observation and len(images) != 1):
        return observation[OBSERVATION]
    if len(images) != 1:
        raise ValueError(f"Expected one image in the observation, whose keys are {list(observation)}.")
    return next(iter(images.values()))


def select_numeric_keys(space: spaces.Space) -> spaces.Space:
    """``space`` without the keys that no network can read, such as text."""
    if not isinstance(space, spaces.Dict):
        return space
    if nested := [key for key, part in space.items() if isinstance(part, spaces.Dict | spaces.Tuple)]:
        raise ValueError(f"The keys {nested} hold nested spaces. Give each camera and vector a key at the top level.")
    return spaces.Dict({key: part for key, part in space.items() if isinstance(part, NUMERIC_SPACES)})


def check_keys(observation: Any, space: spaces.Dict) -> None:
    """Refuse an environment's observation whose keys are not those of its space. Text is not compared."""
    if not isinstance(observation, Mapping):
        raise ValueError(f"The environment returned a {type(observation).__name__}, and its space is {space}.")
    if observation.keys() != space.spaces.keys():
        missing = sorted(space.spaces.keys() - observation.keys())
        extra = sorted(key for key in observation.keys() - space.spaces.keys() if not isinstance(observation[key], str))
        if missing or extra:
            problem = f"lacks the keys {missing}" if missing else f"has the extra keys {extra}"
            raise ValueError(f"The environment returned an observation that {problem}, which disagrees with its space.")


def split_by_key(value: Any, keys: Sequence[str], is_partial: bool = False) -> dict[str, Any]:
    """A goal, mask or option as a dict. A bare one is for the only one of ``keys``.

    :param is_partial: The dict may omit some of ``keys``.
    """
    if not isinstance(value, Mapping):
        if len(keys) > 1:
            raise ValueError(f"The goal covers the keys {list(keys)}, so give a dict with those keys.")
        return {keys[0]: value}
    parts = {key: part for key, part in value.items() if not is_goal_key(key)}
    if not parts or parts.keys() - set(keys) or not (is_partial or len(parts) == len(keys)):
        raise ValueError(f"Expected {'some of ' * is_partial}the keys {list(keys)}, but got {list(parts)}.")
    return parts


def _make_sensor(space: spaces.Space, kind: InputKind, image_size: int | None, view: View | None) -> Sensor:
    shape = space.shape or ()
    if kind == "vectors":
        if len(shape) == 3 and is_image_shape(shape) and min(shape) <= 4:
            raise ValueError(f'Observations of shape {shape} are images: use "CnnPolicy", not "MlpPolicy".')
        return VectorSensor(space)
    is_pixels = len(shape) >= 3 and isinstance(space, spaces.Box) and space.high.max() == 255
    return ImageSensor(space, image_size, view) if is_image_shape(shape) or is_pixels else VectorSensor(space)


class ObservationCodec:
    """Checks observations and splits them into frames and goals. Its sensors begin with those that a goal covers.

    :param space: A Box, or a Dict of cameras, vectors and goal keys.
    :param kind: What the policy class takes: at least one image, only vectors, or anything.
    :param image_size: See :class:`~sb3_caif.data.sensors.ImageSensor`.
    :param views: For each key that a goal wrapper crops or resizes, the fields of its ``View``.
    """

    def __init__(
        self,
        space: spaces.Space,
        kind: InputKind = "any",
        image_size: int | None = None,
        views: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(space, spaces.Box | spaces.Dict):
            raise ValueError(f"Observations must be images or vectors, in a Box or a Dict, but their space is {space}.")
        self.is_dict = isinstance(space, spaces.Dict)
        parts: Any = getattr(select_numeric_keys(space), "spaces", {OBSERVATION: space})
        self.goal_keys = find_covered_keys(space)
        self.views = {key: View(tuple(shape), crop and tuple(crop)) for key, (shape, crop) in (views or {}).items()}
        keys = [*self.goal_keys, *sorted(key for key in parts if key not in self.goal_keys and not is_goal_key(key))]
        if not keys:
            raise ValueError(f"Observations must hold images or vectors, but their space is {space}.")
        self.sensors = {key: _make_sensor(parts[key], kind, image_size, self.views.get(key)) for key in keys}
        if kind == "images" and not any(isinstance(sensor, ImageSensor) for sensor in self.sensors.values()):
            ImageSensor(parts[keys[0]])  # raises, with the reason
        goal_parts = {format_goal_key(key): parts[format_goal_key(key)] for key in self.goal_keys}
        # The keys that are needed, which is what files record.
        self.space = spaces.Dict({key: parts[key] for key in keys} | goal_parts) if self.is_dict else space
        self.has_optional_goal = HAS_GOAL in parts

    def find_source_key(self, key: str, available: Mapping[str, Any]) -> str | None:
        """The name of ``key`` in ``available``. A goal wrapper renames the one key that it covers to "observation"."""
        if key in available:
            return key
        unclaimed = [name for name in available if name not in self.sensors and not is_goal_key(name)]
        if key in self.goal_keys and OBSERVATION in unclaimed:
            return OBSERVATION
        return unclaimed[0] if key == OBSERVATION and len(unclaimed) == 1 else None

    def check_space(self, space: spaces.Space) -> list[str]:
        """Refuse an environment's space that lacks a sensor, or differs in one. Returns the keys that are ignored."""
        parts = dict(getattr(space, "spaces", {next(iter(self.sensors)): space}))
        names = {key: self.find_source_key(key, parts) for key in self.sensors}
        for key, name in names.items():
            if name is None or not self.sensors[key].accepts(parts[name]):
                found = f"only the keys {list(parts)}" if name is None else parts[name]
                raise ValueError(
                    f"Observation spaces do not match for '{key}': the agent has {self.sensors[key].space}, "
                    f"and the environment {found}."
                )
        return sorted(key for key in parts if key not in names.values() and not (self.goal_keys and is_goal_key(key)))

    def adopt_views(self, views: Mapping[str, View], space: spaces.Space) -> None:
        """Crop and resize cameras from now on as does the environment that has these ``views`` and this ``space``."""
        for key, sensor in self.sensors.items():
            name = self.find_source_key(key, parts := getattr(space, "spaces", {}))
            if name is None or name not in views or not isinstance(sensor, ImageSensor):
                continue
            if ImageLayout.from_space(parts[name]).shape == sensor.layout.shape:
                sensor.set_view(views[name])
                self.views[key] = views[name]

    def read_frames(self, observation: Any) -> tuple[Frames, bool]:
        """The frames of one observation or a batch, and whether it was a batch."""
        if isinstance(observation, tuple) and isinstance(observation[-1], Mapping):
            raise ValueError("Expected an observation. Unpack the result of reset: `obs, info = env.reset()`.")
        if not isinstance(observation, Mapping):
            if len(self.sensors) > 1:
                raise ValueError(f"Expected an observation with the keys {list(self.sensors)}.")
            observation = dict.fromkeys(self.sensors, observation)
        frames, is_batch = {}, False
        for key, sensor in self.sensors.items():
            if (name := self.find_source_key(key, observation)) is None:
                hint = " That is the name of the key which the goal is for." * (key == OBSERVATION in self.goal_keys)
                raise ValueError(f"The observation lacks the key '{key}'. Its keys are {list(observation)}.{hint}")
            frames[key], is_batch = sensor.read(np.asarray(observation[name]), name)
        if len(frames) > 1 and len(counts := {len(part) for part in frames.values()}) > 1:
            raise ValueError(f"The keys {list(frames)} hold batches of different sizes: {sorted(counts)}.")
        return frames, is_batch

    def read_goals(self, observation: Any, count: int) -> Goals:
        """The goals of ``count`` environments. A covered key that has no goal is masked out."""
        if not self.goal_keys:
            return Goals([], np.ones(count, bool))
        alternatives = [
            {key: self.sensors[key].read(np.asarray(observation[name]), name)[0] for key, name in names.items()}
            for names in self.find_goal_names(observation if isinstance(observation, Mapping) else {})
        ]
        if not alternatives:
            raise ValueError(f"Expected an observation with the keys {list(getattr(self.space, 'spaces', ()))}.")
        is_given = np.asarray(observation.get(HAS_GOAL, np.ones(count, bool)), bool).ravel()
        if any(len(part) != count for goal in alternatives for part in (is_given, *goal.values())):
            raise ValueError(f"Got {count} observations, but not as many of each of {list(observation)}.")
        if not is_given.all():
            for key, part in alternatives[0].items():
                sensor = self.sensors[key]
                if (part[~is_given] != sensor.read(make_blank_goal(sensor.space), key)[0]).any():
                    raise ValueError(f"'{GOAL}' holds a goal, but '{HAS_GOAL}' is 0. Set it to 1, or leave it out.")
        mask_names = {key: self._find_goal_key(key, observation, 0, GOAL_MASK) for key in alternatives[0]}
        for name in observation:
            if str(name).startswith(GOAL_MASK) and name not in (*mask_names.values(), *self.sensors):
                raise ValueError(f"'{name}' is the mask of no goal. The goals' masks are {list(mask_names.values())}.")
        masks = {key: observation.get(name) for key, name in mask_names.items()}
        return self._complete_goals(alternatives, is_given, masks)

    def find_goal_names(self, observation: Mapping[str, Any]) -> list[dict[str, str]]:
        """For each alternative, the name in ``observation`` of the goal for each covered key that has one."""
        alternatives: list[dict[str, str]] = []
        while True:
            names = {key: self._find_goal_key(key, observation, len(alternatives), GOAL) for key in self.goal_keys}
            if not (names := {key: name for key, name in names.items() if name in observation}):
                return alternatives
            alternatives.append(names)

    def read_user_goal(self, goal: Any, mask: Any = None) -> Goals:
        """One goal and its mask, in the forms that a goal wrapper takes."""
        parts = {
            key: self.sensors[key].read_goal(part) for key, part in split_by_key(goal, self.goal_keys, True).items()
        }
        masks = {key: alpha for key, (_, alpha) in parts.items()}
        for key, part in ({} if mask is None else split_by_key(mask, list(parts), True)).items():
            masks[key] = self.sensors[key].read_mask(part) & (True if masks[key] is None else masks[key])
        return self._complete_goals([{key: frames for key, (frames, _) in parts.items()}], np.ones(1, bool), masks)

    def _complete_goals(self, alternatives: list[Frames], is_given: np.ndarray, masks: Mapping[str, Any]) -> Goals:
        """Fill in the covered keys that ``alternatives`` lack, and bring the masks to one shape."""
        count = len(is_given)
        if len(masks) == len(self.goal_keys) and all(mask is None or np.all(mask) for mask in masks.values()):
            return Goals(alternatives, is_given)
        full_masks = {}
        for key in self.goal_keys:
            shape = self.sensors[key].mask_shape
            mask = np.full(shape, key in masks) if masks.get(key) is None else np.array(masks[key], bool)
            mask = self.sensors[key].reduce_masks(th.from_numpy(mask)).numpy()
            if mask.shape not in (shape, (count, *shape)):
                raise ValueError(f"The mask for '{key}' has shape {mask.shape}, and must have the shape {shape}.")
            full_masks[key] = np.broadcast_to(mask, (count, *shape))
        if not np.any([mask.reshape(count, -1).any(1) for mask in full_masks.values()], 0).all():
            raise ValueError("The mask is empty. It must be True where the goal matters.")
        return Goals([self.fill_frames(goal, self.goal_keys) for goal in alternatives], is_given, full_masks)

    def fill_frames(self, frames: Frames, keys: Sequence[str] | None = None, count: int | None = None) -> Frames:
        """``frames`` with zeros for each of ``keys`` that it lacks; by default, for every sensor."""
        count = count or count_rows(frames)
        return {
            key: frames[key] if key in frames else np.zeros((count, *self.sensors[key].shape), self.sensors[key].dtype)
            for key in keys or self.sensors
        }

    def to_inputs(self, frames: Tensors) -> Tensors:
        """Stored frames as network inputs."""
        return {key: self.sensors[key].to_input(part) for key, part in frames.items()}

    def _find_goal_key(self, key: str, observation: Mapping[str, Any], index: int, prefix: str) -> str:
        name = format_goal_key(key, index, prefix)
        is_sole_key = len(self.goal_keys) == 1 or key not in observation
        is_renamed = name not in observation and is_sole_key
        return format_goal_key(OBSERVATION, index, prefix) if is_renamed else name
