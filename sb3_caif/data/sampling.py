"""Drawing batches from replay, in a time that does not grow with its size."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_caif.data.frames import FeatureReader
from sb3_caif.data.observations import Tensors
from sb3_caif.data.replay import NO_ROW, SequenceReplay

CANDIDATE_COUNT = 2048  # rows among which repeats are counted and priorities compared
BUCKET_SIZE = 32  # frame counts are rounded up to this, because oneDNN builds a kernel for each new shape


class Batch(NamedTuple):
    """B sequences of L steps. Steps refer to ``frames`` by index, so a frame is encoded once."""

    frames: Tensors  # (U, ...) for each key, as the world model's extract_features returns them
    frame: th.Tensor  # (L, B) the observed frame
    goal: th.Tensor  # (L, B) the goal
    future: th.Tensor  # (L, B) the frame observed some steps later in the same episode
    frame_copies: th.Tensor  # (L, B) how many steps of this batch show the same frame
    future_copies: th.Tensor  # (L, B) likewise for future
    action: th.Tensor  # (L, B, A) the action that led to the frame
    first: th.Tensor  # (L, B) the step before this one, if any, belongs to another episode
    terminal: th.Tensor  # (L, B) the episode terminated here, and was not truncated
    has_action: th.Tensor  # (L, B) an action led here, so this is not an episode's first frame
    reward: th.Tensor  # (L, B) for that action; zero if replay keeps no rewards
    recorded: th.Tensor  # (L, B) the step was added from a dataset
    row: th.Tensor  # (L, B) the step's row number in replay


@dataclass(frozen=True)
class Sampling:
    """The shape of a batch, and which sequences it favours."""

    batch_size: int
    sequence_length: int
    terminal_fraction: float = 0.0  # share of sequences that end on a terminal step
    future_steps: float = 0.0  # mean of the geometric distance to the future frame; 0 for the frame itself
    rare_fraction: float = 0.0  # share of sequences that end on a step drawn evenly from the distinct ones
    priority_fraction: float = 0.0  # share of sequences placed over a step that the model predicts badly
    static_shapes: bool = False  # pad ``frames`` to the most that a batch can need


def sample_surprising_rows(
    replay: SequenceReplay, count: int, rng: np.random.Generator, exponent: float = 1.5
) -> np.ndarray:
    """Rows drawn by a power of the model's last error on them. One that it has not met counts as fairly surprising."""
    rows = rng.integers(replay.oldest, replay.rows_added, CANDIDATE_COUNT)
    errors = replay.columns["priority"][rows % replay.capacity].astype(float)
    is_known = np.isfinite(errors)
    weights = np.where(is_known, errors, 2 * errors[is_known].mean() if is_known.any() else 1) ** exponent + 1e-12
    return rng.choice(rows, count, p=weights / weights.sum())


class Sampler:
    """Draws from one replay with one random generator."""

    def __init__(self, replay: SequenceReplay, reader: FeatureReader, rng: np.random.Generator) -> None:
        self.replay, self.reader, self.rng = replay, reader, rng

    def sample_rows(self, shape: int | tuple[int, ...]) -> np.ndarray:
        """Row numbers, drawn uniformly."""
        return self.rng.integers(self.replay.oldest, self.replay.rows_added, shape)

    def get_column(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A column's values at these row numbers."""
        return self.replay.columns[name][rows % self.replay.capacity]

    def gather_features(self, rows: np.ndarray) -> Tensors:
        """The features of the frames observed at these row numbers."""
        return self.reader.gather(self.get_column("frame", rows))

    def gather_pairs(self, rows: np.ndarray, step_count: int) -> tuple[Tensors, Tensors]:
        """``gather_features`` at these rows, and ``step_count`` steps later."""
        later_rows = self.advance_rows(rows, np.full(len(rows), step_count))
        return self.gather_features(rows), self.gather_features(later_rows)

    def advance_rows(self, rows: np.ndarray, step_counts: np.ndarray) -> np.ndarray:
        """For each row, the one so many steps later, or the last of its episode."""
        for step in range(step_counts.max()):
            following = self.get_column("next", rows)
            rows = np.where((step_counts > step) & (following != NO_ROW), following, rows)
        return rows

    def sample_batch(self, sampling: Sampling) -> Batch:
        """Draw sequences. They continue across episode ends, which ``first`` marks."""
        with self.replay.lock:
            rows, first = self._sample_sequences(sampling)
            future = rows
            if sampling.future_steps:
                future = self.advance_rows(rows, self.rng.geometric(1 / sampling.future_steps, rows.shape))
            indices, columns = rows % self.replay.capacity, self.replay.columns
            needed = np.stack([columns["frame"][indices], columns["goal"][indices], self.get_column("frame", future)])
            slots, inverse = np.unique(needed, return_inverse=True)
            inverse = inverse.reshape(needed.shape)
            frame_count = needed.size if sampling.static_shapes else -(-len(slots) // BUCKET_SIZE) * BUCKET_SIZE
            copies = [np.bincount(part.ravel())[part].astype(np.float32) for part in (inverse[0], inverse[2])]
            reward = columns["reward"][indices] if "reward" in columns else np.zeros(rows.shape, np.float32)
            flags = first, columns["terminal"][indices], ~columns["first"][indices]
            arrays = (*inverse, *copies, columns["action"][indices], *flags, reward, columns["recorded"][indices], rows)
            frames = self.reader.gather(np.resize(slots, frame_count))
        return Batch(frames, *(th.from_numpy(array).to(self.reader.device, non_blocking=True) for array in arrays))

    def _sample_sequences(self, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
        """Row numbers (L, B) and their reset mask, found by following links back from each sequence's last row."""
        replay = self.replay
        rows = self.sample_rows((sampling.sequence_length, sampling.batch_size))
        if count := round(sampling.priority_fraction * sampling.batch_size):
            start = (sampling.batch_size - count) // 2
            offsets = self.rng.integers(min(5, sampling.sequence_length), size=count)
            rows[-1, start : start + count] = self.advance_rows(
                sample_surprising_rows(replay, count, self.rng), offsets
            )
        if rare_count := round(sampling.rare_fraction * sampling.batch_size):
            rows[-1, -rare_count:] = self._sample_rare_rows(rare_count)
        evicted_count = bisect.bisect_left(replay.terminal_rows, replay.oldest)
        if evicted_count < len(replay.terminal_rows):
            count = round(sampling.terminal_fraction * sampling.batch_size)
            indices = self.rng.integers(evicted_count, len(replay.terminal_rows), count)
            rows[-1, :count] = [replay.terminal_rows[index] for index in indices]
        first = np.ones(rows.shape, bool)
        for step in range(len(rows) - 1, 0, -1):
            previous = self.get_column("previous", rows[step])
            is_linked = previous >= replay.oldest  # where the history ends, the random row stays
            np.copyto(rows[step - 1], previous, where=is_linked)
            first[step] = self.get_column("first", rows[step]) | ~is_linked
        return rows, first

    def _sample_rare_rows(self, count: int) -> np.ndarray:
        """Rows drawn so that an action taken from one frame a thousand times is about as likely as one taken once."""
        rows = self.sample_rows(CANDIDATE_COUNT)
        before, action = self.get_column("frame", self.get_column("previous", rows)), self.get_column("action", rows)
        signature = before + action @ self.rng.random(
            size=int(action.shape[1])
        )  # equal only for equal frames and actions
        _, inverse, copies = np.unique(signature, return_inverse=True, return_counts=True)
        return self.rng.choice(rows, count, p=1 / (copies[inverse] * len(copies)))
