"""Opening a dataset in any supported form, and exporting replay to Minari."""

import importlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_caif.data.episodes import Recording, read_episode_dict
from sb3_caif.data.goals import OBSERVATION, find_covered_keys, format_goal_key, is_goal_key
from sb3_caif.data.images import is_image_shape
from sb3_caif.data.observations import select_numeric_keys


class Dataset(NamedTuple):
    """Episodes that are read one at a time, and ways to learn their spaces."""

    recordings: Iterable[Recording]
    get_observation_space: Callable[[], spaces.Space]
    get_action_space: Callable[[], spaces.Space]


def _import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f'This dataset needs sb3_caif\'s extra [{extra}]. In a clone, run: pip install ".[{extra}]"'
        raise ModuleNotFoundError(message) from error


def open_dataset(data: Any) -> Dataset:
    """:param data: A Minari dataset or id, a LeRobot v3 directory, or episodes as dicts of arrays."""
    if isinstance(data, str | os.PathLike):
        if ((path := Path(data).expanduser()) / "meta/info.json").is_file():
            directory = _import_extra("sb3_caif.data.lerobot", "lerobot").LeRobotDirectory(path)
            return Dataset(
                directory, directory.get_observation_space, lambda: infer_action_space(directory.iterate_actions())
            )
        if not isinstance(data, str) or path.exists() or path.is_absolute():
            raise FileNotFoundError(f"{data} is not a LeRobot directory: it has no meta/info.json.")
        data = _import_extra("minari", "minari").load_dataset(data)
    if hasattr(data, "iterate_episodes"):
        recordings = (read_episode_dict(vars(episode))[1] for episode in data.iterate_episodes())
        return Dataset(recordings, lambda: data.observation_space, lambda: data.action_space)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            f"Expected a Minari dataset or id, a LeRobot directory or a list of episodes, not a {type(data).__name__}."
        )
    episodes, copies = itertools.tee(data)

    def iterate_copies() -> Iterator[tuple[dict[str, np.ndarray], Recording]]:
        for index, episode in enumerate(itertools.tee(copies, 1)[0]):
            try:
                yield read_episode_dict(episode)
            except ValueError as error:
                raise ValueError(f"Episode {index}: {error}") from error

    def get_observation_space() -> spaces.Space:
        for observations, _ in iterate_copies():
            return spaces.Dict({key: _infer_sensor_space(part) for key, part in observations.items()})
        raise ValueError("The dataset holds no episode.")

    recordings = (read_episode_dict(episode)[1] for episode in episodes)
    return Dataset(
        recordings, get_observation_space, lambda: infer_action_space(one.actions for _, one in iterate_copies())
    )


def _infer_sensor_space(values: np.ndarray) -> spaces.Box:
    shape, dtype = values.shape[1:], values.dtype
    if is_image_shape(shape) and dtype.kind == "u":
        return spaces.Box(0, np.iinfo(dtype).max, shape, dtype.type)
    if is_image_shape(shape) and dtype.kind == "f" and values.min() >= 0 and values.max() <= 1:
        return spaces.Box(0, 1, shape, dtype.type)
    return spaces.Box(-np.inf, np.inf, shape, np.promote_types(dtype, np.float32).type)


def infer_action_space(batches: Iterable[np.ndarray]) -> spaces.Space:
    """``Discrete`` for single integers. Otherwise a Box from -1 to 1 if the actions suit that, or else their range."""
    actions = [batch for batch in batches if len(batch)]
    if not actions:
        raise ValueError("The dataset holds no 'actions'.")
    values = np.concatenate([batch for batch in actions if batch.shape[1:] == actions[0].shape[1:]])
    if values.dtype.kind in "iu" and values.ndim == 1:
        return spaces.Discrete(int(values.max() - min(values.min(), 0)) + 1, start=min(int(values.min()), 0))
    values = np.nan_to_num(
        values.astype(np.float32).reshape(len(values), *values.shape[1:] or (1,)), posinf=0, neginf=0
    )
    if 0.5 < abs(values).max() <= 1 and values.min() < 0:
        return spaces.Box(-1, 1, values.shape[1:], np.float32)
    return spaces.Box(values.min(0), values.max(0))


def contains_actions(space: spaces.Space, inferred: spaces.Space) -> bool:
    """Whether every action of a space that ``infer_action_space`` gave is one of ``space``."""
    if isinstance(space, spaces.Discrete) and isinstance(inferred, spaces.Discrete):
        return inferred.start in space and inferred.start + inferred.n - 1 in space
    if isinstance(space, spaces.Box) and isinstance(inferred, spaces.Box) and space.shape == inferred.shape:
        return bool((space.low <= inferred.low + 1e-6).all() and (inferred.high <= space.high + 1e-6).all())
    return False


def add_goal_keys(space: spaces.Space, goal_keys: str | Sequence[str] | None) -> spaces.Dict:
    """``space`` as a Dict with a goal: its own, or one for ``goal_keys``, its cameras or else its vectors."""
    parts = dict(getattr(select_numeric_keys(space), "spaces", {OBSERVATION: space}))
    if goal_keys is None and find_covered_keys(space):
        return spaces.Dict(parts)
    parts = {key: part for key, part in parts.items() if not is_goal_key(key)}
    if goal_keys is None:
        goal_keys = [key for key, part in parts.items() if is_image_shape(part.shape)] or list(parts)
        goal_keys = [OBSERVATION] if OBSERVATION in goal_keys else goal_keys
    goal_keys = [goal_keys] if isinstance(goal_keys, str) else goal_keys
    if missing := [key for key in goal_keys if key not in parts]:
        raise ValueError(f"goal_keys names {missing}, which the observations lack. They have {list(parts)}.")
    return spaces.Dict(parts | {format_goal_key(key): parts[key] for key in goal_keys})


def write_minari_dataset(
    dataset_id: str, episodes: Iterator[dict[str, Any]], action_space: spaces.Space, **metadata: Any
) -> Any:
    """Write episodes one at a time, without JPEG compression, and return the ``MinariDataset``."""
    minari = _import_extra("minari", "minari")
    first = next(episodes)
    space = spaces.Dict({key: _infer_sensor_space(part) for key, part in first["observations"].items()})
    if any("/" in key for key in space):  # HDF5, the default format, would read such a key as nested groups
        metadata = {"data_format": "arrow"} | metadata
    dataset = minari.create_dataset_from_buffers(
        dataset_id, [], observation_space=space, action_space=action_space, jpeg_encoding=False, **metadata
    )
    for episode in itertools.chain([first], episodes):
        dataset.update_dataset_from_buffer([minari.data_collector.EpisodeBuffer(**episode)])
    return dataset
