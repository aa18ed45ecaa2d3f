"""Replay of step sequences from any number of environments."""

import bisect
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_caif.data.frames import FramePool, Layout
from sb3_caif.data.memory import require_memory

NO_ROW = -1
SLOT_OVERHEAD_BYTES = 200  # of Python's objects for each frame in the pool
MEMORY_REMEDY = "Lower buffer_size, or use smaller images."


class SequenceReplay:
    """A ring of rows, one per observation, each linked to its neighbours in the same environment.

    Rows are numbered for ever, and row ``i`` is at index ``i % capacity``, so a link to an overwritten
    row is recognised by its number.

    :param extra_columns: The shape of each further float32 column, such as ``{"reward": ()}``.
    """

    def __init__(
        self,
        capacity: int,
        layout: Layout,
        action_size: int,
        extra_columns: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        self.capacity = capacity
        self.pool = FramePool(layout)
        self.extra_names = list(extra_columns or ())
        self.lock = threading.RLock()  # held by a thread while it reads or writes rows
        formats: dict[str, Any] = {
            "frame": np.int32,
            "goal": np.int32,
            "action": (np.float32, (action_size,)),  # the one that led to the frame
            "first": bool,
            "terminal": bool,
            "previous": np.int64,  # continues across episode ends
            "next": np.int64,  # stops at the end of the episode
            "recorded": bool,  # added from a dataset, and not collected
            "priority": np.float32,  # the world model's last error on this step; NaN until it has one
            **{name: (np.float32, shape) for name, shape in (extra_columns or {}).items()},
        }
        row_bytes = sum(np.dtype(dtype).itemsize for dtype in formats.values())
        require_memory(capacity * row_bytes, f"Replay with buffer_size={capacity}", MEMORY_REMEDY)
        # np.zeros takes memory from the system only as rows are written.
        self.columns = {name: np.zeros(capacity, dtype) for name, dtype in formats.items()}
        # Rows from `oldest` up to `rows_added` are held. A row leaves that range before its frames are freed
        # and joins it once it is written, so Ctrl-C at any point leaves every held row whole.
        self.oldest = 0
        self.rows_added = 0
        self.steps = 0  # held rows that follow an action
        self.episodes = 0  # held rows that begin an episode
        self.has_recordings = False
        self.terminal_rows: list[int] = []
        self._last_rows: dict[int, int] = {}

    def size(self) -> int:
        """The number of observations held."""
        return self.rows_added - self.oldest

    def get_indices(self) -> np.ndarray:
        """The index in the columns of every held row, oldest first."""
        return np.arange(self.oldest, self.rows_added) % self.capacity

    def require_steps(self) -> None:
        """Raise a ``ValueError`` if there is nothing to sample."""
        if not self.steps:
            raise ValueError("Replay is empty: collect with learn() or call load_replay_buffer() first.")

    def has_several_goals(self) -> bool:
        """Whether the rows held differ in their goal."""
        goals = self.columns["goal"][: self.size()]
        return bool((goals != goals[:1]).any())

    def check_memory(self, step_count: int, feature_bytes: int = 0) -> None:
        """Refuse ``step_count`` more steps unless they fit, at the rate at which episodes and goals have arrived."""
        is_measured = self.steps >= 16
        row_count = min(self.capacity, self.size() + step_count * (self.size() / self.steps if is_measured else 1))
        frames_per_row = max(1, len(self.pool) / self.size()) if is_measured else 1
        frame_count = int((row_count - self.size()) * frames_per_row)
        frame_bytes = self.pool.record.itemsize + feature_bytes + SLOT_OVERHEAD_BYTES
        require_memory(frame_count * frame_bytes, f"Replay, for {frame_count} more frames,", MEMORY_REMEDY)

    def add(
        self,
        env_index: int,
        frame: bytes,
        goal: bytes,
        action: np.ndarray | None = None,
        terminal: bool = False,
        **extras: Any,
    ) -> None:
        """Append the packed frame that an environment showed after ``action``. Without an action, an episode begins."""
        if not isinstance(frame, bytes) or not isinstance(goal, bytes):
            raise TypeError("Replay takes packed frames. To add recorded data, call model.add_episodes(episodes).")
        with self.lock:
            self.has_recordings |= bool(extras.get("recorded"))
            slots = self.pool.acquire(frame), self.pool.acquire(goal)
            previous = self._last_rows.get(env_index, NO_ROW)
            self._last_rows[env_index] = self._append(*slots, action, terminal, previous, extras)

    def restore(self, columns: Mapping[str, np.ndarray]) -> None:
        """Fill an empty replay with rows whose frames the pool holds already. ``next`` and ``priority`` are derived."""
        count, first, previous = len(columns["first"]), columns["first"], columns["previous"]
        for name, column in columns.items():
            self.columns[name][:count] = column
        self.columns["next"][:count], self.columns["priority"][:count] = NO_ROW, np.nan
        (continuing,) = np.nonzero(~first & (previous != NO_ROW))
        self.columns["next"][previous[continuing]] = continuing
        self.has_recordings = bool(self.columns["recorded"][:count].any())
        self.terminal_rows = np.flatnonzero(columns["terminal"]).tolist()
        self.rows_added, self.episodes, self.steps = count, int(first.sum()), int((~first).sum())

    def get_latest_episode(self, step_limit: int) -> np.ndarray:
        """The column indices of the longest episode among the last ``step_limit`` steps of one environment."""
        rows = [self.rows_added - 1]
        while len(rows) <= step_limit and (row := self.columns["previous"][rows[-1] % self.capacity]) >= self.oldest:
            rows.append(row)
        indices = np.array(rows[::-1]) % self.capacity
        return max(reversed(np.split(indices, np.flatnonzero(self.columns["first"][indices]))), key=len)

    def _append(
        self, frame: int, goal: int, action: np.ndarray | None, terminal: bool, previous: int, extras: dict[str, Any]
    ) -> int:
        columns, row = self.columns, self.rows_added
        index = row % self.capacity
        if self.size() == self.capacity:
            self._evict()
        is_first = action is None
        columns["frame"][index], columns["goal"][index] = frame, goal
        columns["action"][index] = 0 if is_first else action
        columns["first"][index], columns["terminal"][index] = is_first, terminal
        columns["previous"][index], columns["next"][index], columns["priority"][index] = previous, NO_ROW, np.nan
        for name in ("recorded", *self.extra_names):
            columns[name][index] = extras.get(name, 0)
        self.rows_added += 1
        self.episodes += is_first
        self.steps += not is_first
        if not is_first and previous >= self.oldest:
            columns["next"][previous % self.capacity] = row
        if terminal:
            self.terminal_rows.append(row)
        return row

    def _evict(self) -> None:
        index = self.oldest % self.capacity
        self.oldest += 1
        is_first = bool(self.columns["first"][index])
        self.episodes -= is_first
        self.steps -= not is_first
        self.pool.release(self.columns["frame"][index])
        self.pool.release(self.columns["goal"][index])
        if self.terminal_rows and self.terminal_rows[len(self.terminal_rows) // 2] < self.oldest:
            del self.terminal_rows[: bisect.bisect_left(self.terminal_rows, self.oldest)]
