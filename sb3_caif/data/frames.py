"""Storage that keeps each distinct frame once, and a cache of what is derived from it."""

from collections.abc import Callable, Mapping

import numpy as np
import torch as th

from sb3_caif.data.observations import Frames, Tensors, to_tensors

Layout = Mapping[str, tuple[tuple[int, ...], np.dtype]]  # the shape and dtype of each key
CHUNK_SIZE = 256  # frames converted at a time


class FramePool:
    """Frames of one layout, addressed by slot and freed when nothing refers to them.

    A frame's bytes are both its storage and its dictionary key, so equal frames share a slot exactly
    and memory is taken only as frames arrive.
    """

    def __init__(self, layout: Layout) -> None:
        self.record = np.dtype([(key, dtype, shape) for key, (shape, dtype) in layout.items()])
        self.keys = list(layout)
        self.is_cached = np.zeros(1024, bool)  # for each slot, whether the feature cache is up to date
        self._slots: dict[bytes, int] = {}
        self._frames: list[bytes] = []
        self._reference_counts: list[int] = []
        self._free_slots: list[int] = []

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, slot: int) -> bytes:
        return self._frames[slot]

    def pack(self, frames: Frames, index: int) -> bytes:
        """The bytes of row ``index`` of ``frames``."""
        return b"".join([frames[key][index].tobytes() for key in self.keys])

    def unpack(self, packed: list[bytes]) -> Frames:
        """The inverse of ``pack``, for a list of frames."""
        records = np.frombuffer(bytearray().join(packed), self.record)
        return {key: records[key].copy() if len(self.keys) > 1 else records[key] for key in self.keys}

    def acquire(self, frame: bytes, reference_count: int = 1) -> int:
        """Add references to ``frame`` and return its slot."""
        slot = self._slots.get(frame)
        if slot is None:
            if not self._free_slots:
                self._reference_counts.append(0)
                self._frames.append(b"")
                self._free_slots.append(len(self._frames) - 1)
            slot = self._free_slots.pop()
            if slot >= len(self.is_cached):
                self.is_cached = np.pad(self.is_cached, (0, slot))
            self._frames[slot], self.is_cached[slot] = frame, False
            self._slots[frame] = slot  # last, so that Ctrl-C can at worst waste a slot
        self._reference_counts[slot] += reference_count
        return slot

    def release(self, slot: int) -> None:
        """Drop one reference to the frame in ``slot``."""
        self._reference_counts[slot] -= 1
        if self._reference_counts[slot] == 0:
            del self._slots[self._frames[slot]]
            self._frames[slot] = b""
            self._free_slots.append(slot)

    def gather(self, slots: np.ndarray) -> Frames:
        """The frames in ``slots``."""
        return self.unpack([self._frames[slot] for slot in slots.tolist()])


class FeatureReader:
    """Gives a pool's frames to a network, as ``extract`` makes them.

    :param extract: A fixed function of each frame.
    :param uses_cache: Keep its results on ``device``, so that each is computed and uploaded once.
    """

    def __init__(
        self, pool: FramePool, extract: Callable[[Tensors], Tensors], device: th.device, uses_cache: bool
    ) -> None:
        self.pool, self.extract, self.device, self.uses_cache = pool, extract, device, uses_cache
        self._cache: Tensors = {}
        pool.is_cached[:] = False

    @th.no_grad()
    def gather(self, slots: np.ndarray) -> Tensors:
        """The features of the frames in ``slots``."""
        if not self.uses_cache:
            return self._compute(slots)
        missing = np.unique(slots[~self.pool.is_cached[slots]])
        for start in range(0, len(missing), CHUNK_SIZE):
            chunk = missing[start : start + CHUNK_SIZE]
            for key, features in self._compute(chunk).items():
                self._reserve(key, features)[th.as_tensor(chunk, device=self.device).long()] = features
            self.pool.is_cached[chunk] = True
        index = th.from_numpy(slots).to(self.device, non_blocking=True)
        return {key: table.index_select(0, index) for key, table in self._cache.items()}

    def get_bytes_per_frame(self) -> int:
        """What the cache takes of the host's memory for each frame."""
        return sum(table[0].nbytes for table in self._cache.values() if table.is_cpu)

    def _compute(self, slots: np.ndarray) -> Tensors:
        return self.extract(to_tensors(self.pool.gather(slots), self.device))

    def _reserve(self, key: str, features: th.Tensor) -> th.Tensor:
        table = self._cache.get(key, features[:0])
        if len(table) < len(self.pool.is_cached):
            self._cache[key] = features.new_empty(len(self.pool.is_cached), *features.shape[1:])
            self._cache[key][: len(table)] = table
        return self._cache[key]
