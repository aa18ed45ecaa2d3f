"""The actor and the critic that every world model shares."""

import copy

import torch as th
from torch import nn

from sb3_caif.networks.distributions import ActionDistribution
from sb3_caif.networks.layers import Layers


class ActorCritic(nn.Module):
    """The actor q(a | s), the critic that estimates the expected utility, and its slowly moving target."""

    return_range: th.Tensor

    def __init__(self, input_size: int, distribution: ActionDistribution, layers: Layers, layer_count: int) -> None:
        super().__init__()
        self.distribution = distribution
        self.actor = layers.build_stack(input_size, layer_count, distribution.output_size)
        self.critic = layers.build_stack(input_size, layer_count, 1)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("return_range", th.zeros(()))

    def compute_return_range(self, returns: th.Tensor) -> th.Tensor:
        """The running distance between the 5th and 95th percentiles of the returns, with this batch's."""
        flat = returns.flatten()
        tail = len(flat) // 20 + 1  # two partial sorts, which are faster than torch.quantile's full one
        spread = flat.topk(tail, sorted=False).values.min() - flat.topk(tail, largest=False, sorted=False).values.max()
        return th.lerp(self.return_range, spread, 0.01)

    @th.no_grad()
    def update_statistics(self, return_range: th.Tensor, tau: th.Tensor) -> None:
        """After a step: keep the running range of the returns, and move the target network by ``tau``."""
        self.return_range.copy_(return_range)
        for target, weight in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            target.lerp_(weight, tau)
