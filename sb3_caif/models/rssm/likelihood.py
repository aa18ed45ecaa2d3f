"""Likelihood-AIF's utility: the expected free energy of equation 4, which decodes every imagined state."""

import math

import torch as th
from torch import nn

from sb3_caif.models.base import Preferences
from sb3_caif.models.rssm.dynamics import Dynamics, to_gaussian
from sb3_caif.models.rssm.utility import Utility
from sb3_caif.networks.encoders import DictEncoder
from sb3_caif.networks.losses import Terms, compute_complexity


class LikelihoodUtility(Utility):
    """Equation 4's extrinsic and intrinsic values. Its third term, the action entropy, is the actor's.

    - ``goal_match``: the log-density per pixel of the decoded frame under Laplace(goal, 1).
    - ``information_gain``: how far seeing that decoded frame would move the belief from the prior,
      as a KL divergence over its running standard deviation.
    """

    GAIN_WEIGHT = 1e-3
    gain_std: th.Tensor

    def __init__(
        self, encoder: DictEncoder, dynamics: Dynamics, decoders: nn.ModuleList, goal_keys: list[str], size: int
    ) -> None:
        super().__init__(size)
        self.encoder, self.dynamics, self.decoders, self.goal_keys = encoder, dynamics, decoders, goal_keys
        feature_size = sum(part.size for key, part in encoder.items() if key in goal_keys)
        self.frame_head = nn.Linear(feature_size, size)  # never trained: it only has to tell goals apart
        self.register_buffer("gain_std", th.zeros(()))

    def score(self, states: th.Tensor, preferences: Preferences) -> Terms:
        features, distances = [], []
        for (key, encoder), decoder in zip(self.encoder.items(), self.decoders, strict=True):
            goals = encoder.split_rows(encoder.standardise(preferences.frames[key][preferences.goal_indices]))
            key_features, key_distances = [], []
            for step in states.unbind():
                for chunk, goal in zip(encoder.split_rows(step), goals, strict=True):
                    decoded = decoder(chunk)
                    key_distances.append((decoded - goal).abs().flatten(1).sum(1).float() / goal[0].numel())
                    key_features.append(encoder.compute_features(decoded))
            features.append(th.cat(key_features))
            distances += [th.cat(key_distances)] if key in self.goal_keys else []
        state = self.dynamics.split(states.flatten(0, 1))
        posterior = self.dynamics.correct(state, self.dynamics.evidence(th.cat(features, 1)))
        gain = compute_complexity(to_gaussian(posterior), to_gaussian(self.dynamics.prior(state.recurrent)), 1.0, 1.0)
        gain = gain.view(states.shape[:2]) / state.stochastic.shape[-1]
        if not th.is_inference_mode_enabled():  # acting and analysis must not change the agent
            std = gain.detach().std(correction=0)
            running = th.where(self.gain_std > 0, th.lerp(self.gain_std, std, 0.01), std)
            self.gain_std.copy_(th.where(std.isfinite(), running, self.gain_std))
        return {
            "goal_match": -math.log(2) - th.stack(distances).mean(0).view_as(gain),
            "information_gain": self.GAIN_WEIGHT * gain / th.where(self.gain_std > 0, self.gain_std, 1),
        }
