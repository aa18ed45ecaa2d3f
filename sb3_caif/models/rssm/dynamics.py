"""The recurrent latent dynamics: a prior that predicts and a posterior that corrects."""

from typing import NamedTuple

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_caif.models.rssm.config import RssmArchitecture
from sb3_caif.networks.layers import Layers, Stack
from sb3_caif.networks.noise import sample_normal

MIN_STD = 0.1


class State(NamedTuple):
    """The agent's belief about the world."""

    recurrent: th.Tensor
    stochastic: th.Tensor

    def flatten(self) -> th.Tensor:
        """(..., S)"""
        return th.cat(self, -1)


def to_gaussian(output: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Mean and standard deviation, in float32, from a network's output."""
    mean, std = output.float().chunk(2, -1)
    return mean, F.softplus(std) + MIN_STD


def sample_gaussian(output: th.Tensor, sample: bool = True) -> th.Tensor:
    """A reparameterised sample of ``to_gaussian(output)``, or its mean."""
    if not sample:
        return output[..., : output.shape[-1] // 2].float()
    mean, std = to_gaussian(output)
    return th.addcmul(mean, std, sample_normal(mean.shape, mean.device))


class Dynamics(nn.Module):
    """The prior p(s_t | s_t-1, a_t-1) and the posterior q(s_t | s_t-1, a_t-1, o_t)."""

    def __init__(
        self, feature_size: int, action_size: int, action_gain: float, arch: RssmArchitecture, layers: Layers
    ) -> None:
        super().__init__()
        self.sizes = [arch["recurrent_size"], arch["stochastic_size"]]
        self.size = sum(self.sizes)
        self.action_gain = action_gain
        self.posterior_sees_prior = arch["posterior_sees_prior"]
        self.input = layers.build_stack(arch["stochastic_size"] + action_size, 1)
        self.cell = nn.GRUCell(layers.width, arch["recurrent_size"])
        self.prior = layers.build_stack(arch["recurrent_size"], 1, 2 * arch["stochastic_size"])
        # The posterior's first layer is split by input, so that the frames' share is one product per batch.
        context = self.size if arch["posterior_sees_prior"] else arch["recurrent_size"]
        self.correction, *rest = layers.build_stack(context, 1, 2 * arch["stochastic_size"])
        self.evidence = nn.Linear(feature_size, layers.width, bias=False)
        self.posterior = Stack(*rest)
        bound = (context + feature_size) ** -0.5  # as for the undivided layer
        for parameter in (*self.correction.parameters(), self.evidence.weight):
            nn.init.uniform_(parameter, -bound, bound)

    def split(self, flat: th.Tensor) -> State:
        """The inverse of ``State.flatten``."""
        return State(*flat.split(self.sizes, -1))

    def imagine(self, state: State, action: th.Tensor, sample: bool = True) -> State:
        """One step of the prior."""
        recurrent = self._advance(state, action)
        return State(recurrent, sample_gaussian(self.prior(recurrent), sample))

    def filter(self, state: State, action: th.Tensor, evidence: th.Tensor, sample: bool) -> tuple[State, th.Tensor]:
        """One step of the posterior, given ``self.evidence(features)``. Also returns its Gaussian's output."""
        if self.posterior_sees_prior:
            state = self.imagine(state, action, sample)
        else:
            state = State(self._advance(state, action), state.stochastic)
        output = self.correct(state, evidence)
        return State(state.recurrent, sample_gaussian(output, sample)), output

    def correct(self, predicted: State, evidence: th.Tensor) -> th.Tensor:
        """The posterior's output, for a state that the prior predicted."""
        context = predicted.flatten() if self.posterior_sees_prior else predicted.recurrent
        return self.posterior(self.correction(context) + evidence)

    def filter_sequences(
        self, evidence: th.Tensor, actions: th.Tensor, first: th.Tensor
    ) -> tuple[State, th.Tensor, th.Tensor]:
        """Filter (L, B) sequences, forgetting at each ``first``. Returns states, prior and posterior outputs."""
        keep = (~first).float().unsqueeze(-1)
        state = self.split(actions.new_zeros(actions.shape[1], self.size))
        steps = []
        for step_evidence, action, mask in zip(evidence.unbind(), actions * keep, keep, strict=True):
            state = State(state.recurrent * mask, state.stochastic * mask)
            state, output = self.filter(state, action, step_evidence, sample=True)
            steps.append((*state, output))
        recurrent, stochastic, posterior = (th.stack(column) for column in zip(*steps, strict=True))
        return State(recurrent, stochastic), self.prior(recurrent), posterior

    def _advance(self, state: State, action: th.Tensor) -> th.Tensor:
        if self.action_gain != 1:
            action = action * self.action_gain
        return self.cell(self.input(th.cat([state.stochastic, action], -1)), state.recurrent)
