"""Translation between an environment's actions and the vectors that the networks use."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces


class BoxActions:
    """Continuous actions, encoded as flat vectors in [-1, 1]."""

    choices: tuple[int, ...] = ()

    def __init__(self, space: spaces.Box) -> None:
        if not space.is_bounded() or space.low.dtype.kind != "f":
            raise ValueError(f"Box actions must be floats with finite bounds, but the action space is {space}.")
        self.space = space
        self.size = space.low.size

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        """(n, size) to the environment's actions."""
        low, high = self.space.low, self.space.high
        actions = low + (encoded.reshape(-1, *low.shape) + 1) / 2 * (high - low)
        return np.minimum(np.maximum(actions.astype(low.dtype), low), high)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of ``decode``."""
        low, span = self.space.low, self.space.high - self.space.low
        return (2 * (actions - low) / np.where(span > 0, span, 1) - 1).reshape(-1, self.size).astype(np.float32)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """``count`` uniformly random actions, encoded."""
        return rng.uniform(-1, 1, (count, self.size)).astype(np.float32)


class DiscreteActions:
    """One or more discrete choices, each encoded as a one-hot vector as long as the longest."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        self.space = space
        if isinstance(space, spaces.MultiBinary):
            counts, self.start = np.full(space.shape, 2), np.array(0)
        else:
            counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            self.start = np.asarray(space.start)
        self.shape = counts.shape
        self.choices = tuple(int(count) for count in counts.flat)
        self.size = len(self.choices) * max(self.choices)

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        """(n, size) to the environment's actions."""
        chosen = encoded.reshape(len(encoded), *self.shape, -1).argmax(-1)
        return (chosen + self.start).astype(self.space.dtype)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of ``decode``."""
        return self._encode_indices(actions - self.start)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """``count`` uniformly random actions, encoded."""
        return self._encode_indices(rng.integers(self.choices, size=(count, len(self.choices))))

    def _encode_indices(self, indices: np.ndarray) -> np.ndarray:
        return (indices[..., None] == np.arange(max(self.choices))).reshape(-1, self.size).astype(np.float32)


ActionCodec = BoxActions | DiscreteActions


def make_action_codec(space: spaces.Space) -> ActionCodec:
    """The codec for an action space."""
    if isinstance(space, spaces.Box):
        return BoxActions(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space)
    raise ValueError(f"Actions must be Box, Discrete, MultiDiscrete or MultiBinary, but the space is {space}.")


class ActionLimits:
    """A user's limits on the size of continuous actions and on their change per step, in encoded units.

    :param max_action: The largest magnitude, in the environment's units: one number, or one for each entry.
    :param max_change: Likewise, for the difference from the previous action. An episode starts from rest.
    """

    def __init__(self, actions: ActionCodec, max_action: Any, max_change: Any) -> None:
        if not isinstance(actions, BoxActions):
            raise ValueError(
                "max_action and max_action_change have no effect on this agent: they belong to Box actions."
            )
        space = actions.space
        limits = {"max_action": max_action, "max_action_change": max_change}
        for name, limit in limits.items():
            if np.size(limit) not in (1, actions.size):
                raise ValueError(f"{name} must be one number or {actions.size}, but it is {limit}.")
        size, change = (np.resize(np.inf if limit is None else limit, space.shape) for limit in limits.values())
        low, high = np.maximum(space.low, -size), np.minimum(space.high, size)
        if (low > high).any():
            raise ValueError(f"max_action={max_action} leaves no action in the space {space}.")
        self.low, self.high = actions.encode(low), actions.encode(high)
        self.rest = actions.encode(np.clip(0, low, high))
        self.change = (
            (2 * change / np.maximum(space.high - space.low, 1e-12)).clip(max=2).reshape(1, -1).astype(np.float32)
        )

    def apply(self, actions: th.Tensor, previous: th.Tensor) -> th.Tensor:
        """(N, A) ``actions`` within the limits. A row of zeros in ``previous`` is the start of an episode."""
        low, high, rest, change = (
            th.as_tensor(part, device=actions.device) for part in (self.low, self.high, self.rest, self.change)
        )
        previous = th.where(previous.abs().amax(1, keepdim=True) > 0, previous, rest)
        limited = actions.clamp(previous - change, previous + change).clamp(low, high)
        return limited.where(limited != 0, 1e-20)  # the middle of the space must not be taken for a start
