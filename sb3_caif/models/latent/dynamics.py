"""The latent model's prior: the next difference of the encoding, given a state and an action."""

from typing import NamedTuple, cast

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_caif.networks.layers import Layers, initialise_hidden_layers
from sb3_caif.networks.losses import compute_norm
from sb3_caif.networks.noise import sample_uniform

ACTION_GAIN = 2.0
LIKELIHOOD_WEIGHT = 0.3
ASSIGNMENT_PRIOR_WEIGHT = 0.1  # so that a rare mode takes only the outcomes that it fits clearly best
IDLE_MODE_WEIGHT = 0.02  # draws modes that never win towards the data


class Outcome(NamedTuple):
    """What really followed a state and an action."""

    difference: th.Tensor  # (..., size)
    is_unchanged: th.Tensor  # (...,) the frame is identical to the one before it


class Dynamics(nn.Module):
    """Predicts one of ``mode_count`` outcomes. One alone would give a random outcome's mean, which never occurs.

    Of several, the first is that nothing changes. If learnt, it would drift in imagination. It explains
    only identical frames: if it took small moves too, the prediction loss would merge their frames in the embedding.
    """

    def __init__(self, state_size: int, action_size: int, size: int, mode_count: int, layers: Layers) -> None:
        super().__init__()
        self.size, self.mode_count = size, mode_count
        self.stack = layers.build_stack(
            state_size + action_size, 2, size if mode_count == 1 else mode_count * (size + 1) - size
        )
        initialise_hidden_layers(self.stack)
        with th.no_grad():
            cast(nn.Linear, self.stack[-1]).weight.mul_(0.1)

    def predict_modes(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The (..., mode_count) logits and the (..., mode_count, size) differences."""
        output = self.stack.forward(th.cat([state, ACTION_GAIN * action], -1))
        logits, moves = output.tensor_split([self.mode_count], -1)
        return logits, F.pad(moves, (self.size, 0)).unflatten(-1, (-1, self.size))

    def forward(
        self, state: th.Tensor, action: th.Tensor, sample: bool, outcome: Outcome | None = None
    ) -> tuple[th.Tensor, th.Tensor | None]:
        """The (..., size) difference, in normalised units like ``state``.

        :param outcome: If given, the mode that explains it is returned, with the loss of the modes.
        """
        if self.mode_count == 1:
            return self.stack.forward(th.cat([state, ACTION_GAIN * action], -1)), None
        logits, modes = self.predict_modes(state, action)
        loss = None
        if outcome is not None:
            errors = compute_norm(modes[..., 1:, :] - outcome.difference.detach()[..., None, :])
            log_probabilities = logits.log_softmax(-1)
            nearest = (errors - ASSIGNMENT_PRIOR_WEIGHT * log_probabilities[..., 1:]).argmin(-1)
            index = ((1 + nearest) * ~outcome.is_unchanged)[..., None]
            loss = IDLE_MODE_WEIGHT * errors.mean(-1) - LIKELIHOOD_WEIGHT * log_probabilities.gather(-1, index)[..., 0]
        else:
            gumbel_noise = (
                -sample_uniform(logits.shape, logits.device).clamp_(min=1e-20).log_().neg_().log_() if sample else 0
            )
            index = (logits + gumbel_noise).argmax(-1, keepdim=True)
        return modes.gather(-2, index[..., None].expand(*index.shape, self.size))[..., 0, :], loss
