"""How well a state matches the preferred outcome: minus the free energy of the future, without entropy."""

import math
from abc import ABC, abstractmethod

import torch as th
from torch import nn

from sb3_caif.data.sampling import Batch
from sb3_caif.models.base import Preferences
from sb3_caif.models.rssm.config import RssmSettings
from sb3_caif.networks.layers import Layers, gather_rows
from sb3_caif.networks.losses import Terms, compute_distances, compute_info_nce, compute_information_gain


class Utility(nn.Module, ABC):
    """Scores what ``state_head`` makes of a state against a goal, which ``frame_head`` embeds in ``size`` numbers."""

    frame_head: nn.Module

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.state_head: nn.Module = nn.Identity()

    def compute_losses(self, states: th.Tensor, frames: th.Tensor, batch: Batch, settings: RssmSettings) -> Terms:
        """What the utility adds to the world model's loss, given (L, B, S) states and (U, size) frames."""
        return {}

    @abstractmethod
    def score(self, states: th.Tensor, preferences: Preferences) -> Terms:
        """The (H, N) terms whose sum is the utility, given ``state_head``'s output (H, N, ...)."""


class PaperUtility(Utility):
    """Equation 10, on the heads of equation 8, with the critic divided by its number of dimensions."""

    def __init__(self, size: int, state_head: nn.Module, frame_head: nn.Module) -> None:
        super().__init__(size)
        self.state_head, self.frame_head = state_head, frame_head

    def score(self, states: th.Tensor, preferences: Preferences) -> Terms:
        match = (states.float() * preferences.goals).mean(-1)
        negatives = (preferences.negatives / self.size).T.to(states.dtype)
        # Scores lie in [-1, 1], so their exponentials need no shift. One step at a time stays in the cache.
        total = th.stack([(step @ negatives).float().exp().sum(-1) for step in states.unbind()])
        return {"goal_match": match, "contrast": math.log(negatives.shape[1] + 1) - (total + match.exp()).log()}


class TemporalUtility(Utility):
    """Minus the distance to the goal, in a space where a state lies close to the frames that follow it.

    Equation 10 contrasts a state with its own frame, which says little about goals that are not
    already near. Four losses shape this space so that it slopes towards any goal:

    - ``temporal_contrast``: each state picks out a frame from its own future, and that frame picks it out.
    - ``alignment``: a state lies where its own frame lies, so that the utility peaks on the goal itself.
    - ``action_recall``: inverse dynamics, so that the space keeps whatever the agent can move, however few
      pixels that covers.
    - ``continuity``: consecutive frames lie within ``MAX_STEP``, so that whatever can change in a single step,
      such as a drawing of the last action, counts for little.
    """

    SCALE = 0.05  # keeps discounted sums of distances in a range that a fresh network reaches quickly
    MAX_GAIN = math.log(1000)
    MAX_STEP = 0.5
    INVERSE_STEPS = 6
    INVERSE_WEIGHT = 30.0

    def __init__(self, feature_size: int, state_size: int, action_size: int, size: int, layers: Layers) -> None:
        super().__init__(size)
        self.state_head = layers.build_stack(state_size, 1, size)
        self.frame_head = layers.build_stack(feature_size, 1, size)
        self.inverse_dynamics = layers.build_stack(2 * size, 1, action_size)

    def compute_losses(self, states: th.Tensor, frames: th.Tensor, batch: Batch, settings: RssmSettings) -> Terms:
        anchors, observed = self.state_head(states).float(), gather_rows(frames, batch.frame)
        scores = -compute_distances(anchors.flatten(0, 1), gather_rows(frames, batch.future.flatten()))
        copies = batch.future_copies.flatten() if settings["merge_identical_frames"] else None
        excess = (th.linalg.vector_norm(observed.diff(dim=0), dim=-1) - self.MAX_STEP).relu()
        return {
            "continuity": settings["continuity_weight"] * (excess.square() * ~batch.first[1:]).mean(),
            "temporal_contrast": (compute_info_nce(scores, copies) + compute_info_nce(scores.T)) / 2,
            "alignment": settings["alignment_weight"] * (anchors - observed).square().mean(),
            "action_recall": self.INVERSE_WEIGHT * self._compute_inverse_loss(observed, batch),
        }

    def _compute_inverse_loss(self, frames: th.Tensor, batch: Batch) -> th.Tensor:
        """The squared error in the mean action between (L, B, size) frames some steps apart in one episode."""
        gap = min(self.INVERSE_STEPS, len(frames) - 1)
        action_sums, resets = batch.action.cumsum(0), batch.first.cumsum(0)
        inferred = self.inverse_dynamics(th.cat([frames[:-gap], frames[gap:] - frames[:-gap]], -1)).float()
        error = (inferred - (action_sums[gap:] - action_sums[:-gap]) / gap).square().sum(-1)
        return (error * (resets[gap:] == resets[:-gap])).mean()

    def score(self, states: th.Tensor, preferences: Preferences) -> Terms:
        return {"goal_match": -self.SCALE * th.linalg.vector_norm(states.float() - preferences.goals, dim=-1)}

    def saturate(self, utility: th.Tensor, radius: float) -> th.Tensor:
        """The utility, made flat beyond ``radius``: an indirect path then costs no more than waiting."""
        return 2 * self.SCALE * (utility / (self.SCALE * radius)).expm1()

    def score_novelty(self, states: th.Tensor, preferences: Preferences) -> th.Tensor:
        """Equation 4's intrinsic value. At most zero, like a goal's utility, so that one critic serves both."""
        gain = compute_information_gain(states.float().flatten(0, 1), preferences.negatives, self.MAX_GAIN)
        return self.SCALE * (gain.view(states.shape[:2]) - self.MAX_GAIN)
