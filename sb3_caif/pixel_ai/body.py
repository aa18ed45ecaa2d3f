"""What an action does to the pose, and babbling to find that out."""

import numpy as np
import torch as th
from torch import nn

KNOWN_AFTER = 10  # steps per action dimension
TARGET_TIMEOUT_STEPS = 100  # steps after which a babbling target is given up
OVERSHOOT = 1.2  # targets reach beyond the limits, because straight paths between them crowd the middle


class Body(nn.Module):
    """A least-squares fit of ``change of pose = action @ effect``, so that actions need no particular unit or order."""

    products: th.Tensor
    steps: th.Tensor
    effect: th.Tensor
    inverse: th.Tensor
    noise: th.Tensor

    def __init__(self, actions: int, joints: int) -> None:
        super().__init__()
        self.register_buffer("products", th.zeros(actions + joints, actions + joints, dtype=th.float64))
        self.register_buffer("steps", th.zeros((), dtype=th.int64))
        self.register_buffer("effect", th.zeros(actions, joints))
        self.register_buffer("inverse", th.zeros(joints, actions))
        self.register_buffer("noise", th.ones(joints))  # the variance of each joint's change about the fit

    def observe(self, actions: th.Tensor, before: th.Tensor, after: th.Tensor) -> None:
        """Learn from (N, ...) steps, except those that a joint limit may have cut short."""
        mobile = (after != before) | (self.products.diagonal()[len(self.effect) :] > 0)  # a joint may rest at a limit
        rows = th.cat([actions, after - before], 1)[~(mobile & (after.abs() >= 0.99)).any(1)].double()
        self.products += rows.T @ rows
        self.steps += len(rows)
        if len(rows) and self.is_known():
            size = len(self.effect)
            inputs, mixed, changes = (
                self.products[:size, :size],
                self.products[:size, size:],
                self.products[size:, size:],
            )
            effect = th.linalg.pinv(inputs) @ mixed
            self.effect.copy_(effect)
            self.inverse.copy_(th.linalg.pinv(effect, rtol=1e-2))
            self.noise.copy_(((changes - mixed.T @ effect).diagonal() / self.steps).clamp(min=1e-6))

    def is_known(self) -> bool:
        """Whether there have been enough steps for a fit."""
        return int(self.steps) >= KNOWN_AFTER * len(self.effect)

    def command(self, change: th.Tensor) -> th.Tensor:
        """The actions in [-1, 1] that move straight towards each (N, J) change of pose, as far as they can."""
        actions = change @ self.inverse
        return actions / actions.abs().amax(1, keepdim=True).clamp(min=1)


class Babbler:
    """Moves at random until the body is known, then from one random pose to the next, by the joint readings."""

    def __init__(self, body: Body, rng: np.random.Generator) -> None:
        self.body, self.rng = body, rng
        self._targets = np.empty(0)

    def choose(self, poses: th.Tensor) -> np.ndarray:
        """An encoded action for each (N, J) pose."""
        noise = self.rng.uniform(-1, 1, (len(poses), len(self.body.effect))).astype(np.float32)
        if not self.body.is_known():
            return noise
        here = poses.cpu().numpy()
        fresh = self.rng.uniform(-OVERSHOOT, OVERSHOOT, here.shape).clip(-1, 1).astype(np.float32)
        targets = self._targets if self._targets.shape == here.shape else fresh
        done = (np.abs(targets - here).max(1) < 0.1) | (self.rng.random(len(here)) * TARGET_TIMEOUT_STEPS < 1)
        self._targets = np.where(done[:, None], fresh, targets)
        straight = self.body.command(th.as_tensor(self._targets, device=poses.device) - poses).cpu().numpy()
        return np.clip(straight + 0.3 * noise, -1, 1)
