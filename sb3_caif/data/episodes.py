"""Recorded episodes: checking them, reducing their frames, and moving them into and out of replay."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_caif.data.actions import ActionCodec
from sb3_caif.data.goals import GOAL, OBSERVATION, format_goal_key
from sb3_caif.data.memory import require_memory
from sb3_caif.data.observations import ObservationCodec, count_rows, select_rows
from sb3_caif.data.replay import MEMORY_REMEDY, NO_ROW, SequenceReplay

CHUNK_SIZE = 32  # observations that are held at their full size at a time
RECORDINGS_STREAM = -1  # their environment index in replay
FIELD_NAMES = {
    "actions": ("actions", "action"),
    "terminations": ("terminations", "terminated"),
    "rewards": ("rewards", "reward"),
}
UNUSED_FIELDS = ("truncations", "truncated", "infos", "id", "seed")


class Recording(NamedTuple):
    """One episode of T actions, as a dataset holds it."""

    observations: Iterable[dict[str, np.ndarray]]  # T + 1 of them, in consecutive batches
    actions: np.ndarray
    terminations: np.ndarray | None = None
    rewards: np.ndarray | None = None


class PackedEpisode(NamedTuple):
    """One episode, checked and reduced, as replay stores it."""

    frames: list[bytes]
    goals: list[bytes]
    actions: np.ndarray
    is_terminated: bool
    rewards: np.ndarray


def read_episode_dict(episode: Any) -> tuple[dict[str, np.ndarray], Recording]:
    """The observations of an episode that is a dict of arrays, and the episode as a ``Recording``."""
    if not isinstance(episode, Mapping):
        raise ValueError(f"it is a {type(episode).__name__}, not a dict with 'observations' and 'actions'.")
    if ambiguous := sorted({"done", "dones"} & episode.keys()):
        raise ValueError(f"'{ambiguous[0]}' is ambiguous. Name it 'terminations', or for a time limit 'truncations'.")
    fields = {name: next((episode[key] for key in keys if key in episode), None) for name, keys in FIELD_NAMES.items()}
    reserved = {*UNUSED_FIELDS, *(key for keys in FIELD_NAMES.values() for key in keys)}
    is_nested = "observations" in episode
    parts = (
        episode["observations"] if is_nested else {key: part for key, part in episode.items() if key not in reserved}
    )
    if isinstance(parts, list | tuple) and parts and isinstance(parts[0], Mapping):  # as an environment returned them
        if any(not isinstance(step, Mapping) or step.keys() != parts[0].keys() for step in parts):
            raise ValueError(f"not every entry of 'observations' has the keys of the first, {list(parts[0])}.")
        parts = {key: [step[key] for step in parts] for key in parts[0]}
    parts = parts if isinstance(parts, Mapping) else {OBSERVATION: parts}
    if fields["actions"] is None or not parts:
        raise ValueError(f"it needs 'observations' and 'actions', and its fields are {list(episode)}.")
    observations = {
        key: array for key, part in parts.items() if (array := _to_array(key, part)).dtype.kind not in "USO"
    }
    arrays = {name: None if part is None else _to_array(name, part) for name, part in fields.items()}
    action_count = len(np.asarray(arrays["actions"]))
    # In a table whose rows each hold an observation and the action that followed it, the last action has no outcome.
    is_table = "action" in episode and all(len(part) == action_count for part in observations.values())
    for name, part in (observations | arrays).items():
        expected_count = action_count + (name in observations and not is_table)
        if part is not None and len(part) != expected_count:
            raise ValueError(f"'{name}' has length {len(part)}, and {action_count} 'actions' need {expected_count}.")
    arrays = {name: part if part is None else part[: action_count - is_table] for name, part in arrays.items()}
    starts = range(0, action_count + 1 - is_table, CHUNK_SIZE)
    chunks = (select_rows(observations, slice(start, start + CHUNK_SIZE)) for start in starts)
    return observations, Recording(chunks, **arrays)  # type: ignore[arg-type]


def _to_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.atleast_1d(value)
    except ValueError:
        raise ValueError(f"the entries of '{name}' differ in shape.") from None


def pack_episodes(
    recordings: Iterable[Recording], codec: ObservationCodec, actions: ActionCodec, replay: SequenceReplay
) -> list[PackedEpisode]:
    """Check and reduce every episode for ``replay``, which is not changed. An error names the episode and the field."""
    episodes: list[PackedEpisode] = []
    distinct: dict[bytes, bytes] = {}
    try:
        for recording in recordings:
            episodes.append(_pack_episode(recording, codec, actions, replay, distinct))
    except (ValueError, OSError) as error:
        raise ValueError(f"Episode {len(episodes)}: {error}") from error
    if not episodes:
        raise ValueError("The dataset holds no episode.")
    return episodes


def _pack_episode(
    recording: Recording,
    codec: ObservationCodec,
    actions: ActionCodec,
    replay: SequenceReplay,
    distinct: dict[bytes, bytes],
) -> PackedEpisode:
    encoded = _encode_actions(np.asarray(recording.actions), actions)
    require_memory(2 * len(encoded) * replay.pool.record.itemsize, "It", MEMORY_REMEDY)

    def pack_rows(frames: dict[str, np.ndarray]) -> list[bytes]:
        packed = (replay.pool.pack(frames, index) for index in range(count_rows(frames)))
        return [distinct.setdefault(frame, frame) for frame in packed]

    frames: list[bytes] = []
    goals: list[bytes] = []
    for observations in recording.observations:
        chunk, is_batch = codec.read_frames(observations)
        if not is_batch:
            raise ValueError(f"the entries of {list(observations)} lack an axis of the space {codec.space}.")
        frames += pack_rows(chunk)
        if codec.goal_keys and any(key.startswith(GOAL) for key in observations):
            given = codec.read_goals(observations, count_rows(chunk))
            goals += (
                pack_rows(codec.fill_frames(given.alternatives[0])) if given.is_given.all() and not given.masks else []
            )
    if len(frames) != len(encoded) + 1:
        raise ValueError(f"it has {len(frames)} 'observations', and {len(encoded)} 'actions' need one more than that.")
    if len(goals) != len(frames):  # what an episode achieved is a goal that it shows the way to
        goals = pack_rows(codec.fill_frames({key: chunk[key][-1:] for key in codec.goal_keys}, count=1)) * len(frames)
    rewards = np.zeros(len(encoded))
    if "reward" in replay.columns:
        rewards = np.ravel(np.nan if recording.rewards is None else recording.rewards)
    if len(rewards) != len(encoded) or not np.isfinite(rewards).all():
        raise ValueError("this agent needs one finite entry of 'rewards' for each action.")
    terminations = np.zeros(1, bool) if recording.terminations is None else np.ravel(recording.terminations)
    if terminations[:-1].any():
        raise ValueError("'terminations' is true before the last step. Split the episode there.")
    return PackedEpisode(frames, goals, encoded, bool(terminations[-1]), rewards)


def _encode_actions(values: np.ndarray, actions: ActionCodec) -> np.ndarray:
    space: Any = actions.space
    if not len(values) or values.dtype.kind not in "biuf" or values[0].size != np.prod(space.shape):
        raise ValueError(f"'actions' has shape {values.shape} and dtype {values.dtype}, and its space is {space}.")
    values = values.reshape(-1, *space.shape)
    if len(invalid := np.argwhere(~np.isfinite(values))):
        raise ValueError(f"'actions' holds a value that is not finite, at step {invalid[0, 0]}.")
    encoded = actions.encode(values).clip(-1, 1)
    tolerance = 1e-5 * (space.high - space.low + abs(space.high)) if isinstance(space, spaces.Box) else 0
    if (
        is_outside := (abs(actions.decode(encoded).astype(float) - values) > tolerance).reshape(len(values), -1).any(1)
    ).any():
        step = int(is_outside.argmax())
        raise ValueError(f"'actions' is {values[step]} at step {step}, out of the bounds of {space}.")
    return encoded


def count_observations(episodes: Iterable[PackedEpisode]) -> int:
    """The rows of replay that ``episodes`` take."""
    return sum(len(episode.frames) for episode in episodes)


def add_episodes(episodes: list[PackedEpisode], replay: SequenceReplay) -> None:
    """Append checked episodes to ``replay``, marked as recorded."""
    if replay.size() + (count := count_observations(episodes)) > replay.capacity:
        raise ValueError(
            f"Replay holds {replay.size()} observations and the episodes {count}, which together are more than "
            f"buffer_size={replay.capacity}. Raise buffer_size."
        )
    for frames, goals, actions, is_terminated, rewards in episodes:
        replay.add(RECORDINGS_STREAM, frames[0], goals[0], recorded=True)
        for step, (action, reward) in enumerate(zip(actions, rewards, strict=True), 1):
            is_terminal = is_terminated and step == len(actions)
            replay.add(RECORDINGS_STREAM, frames[step], goals[step], action, is_terminal, reward=reward, recorded=True)


def iterate_episodes(replay: SequenceReplay, codec: ObservationCodec, actions: ActionCodec) -> Iterator[dict[str, Any]]:
    """Each episode in ``replay`` that has a step, oldest first, in the form that ``read_episode_dict`` takes."""
    columns, held = replay.columns, replay.get_indices()
    is_start = columns["first"][held] | (columns["previous"][held] < replay.oldest)
    for start in held[is_start & (columns["next"][held] != NO_ROW)]:
        indices = [start]
        while (row := columns["next"][indices[-1]]) != NO_ROW:
            indices.append(row % replay.capacity)
        frames, goals = (replay.pool.gather(columns[name][indices]) for name in ("frame", "goal"))
        parts = {key: (key, frames[key]) for key in codec.sensors}
        parts |= {format_goal_key(key): (key, goals[key]) for key in codec.goal_keys}
        steps, is_last = indices[1:], np.arange(len(indices) - 1) == len(indices) - 2
        yield {
            "observations": {
                name: np.stack([codec.sensors[key].to_observation(frame) for frame in part])
                for name, (key, part) in parts.items()
            },
            "actions": actions.decode(columns["action"][steps]),
            "rewards": columns["reward"][steps] if "reward" in columns else np.zeros(len(steps), np.float32),
            "terminations": columns["terminal"][steps],
            "truncations": is_last & ~columns["terminal"][steps],
        }
