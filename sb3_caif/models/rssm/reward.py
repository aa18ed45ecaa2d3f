"""The Dreamers' utility: the predicted reward."""

from dataclasses import replace

import torch as th
from torch import nn

from sb3_caif.data.sampling import Batch
from sb3_caif.models.base import Preferences
from sb3_caif.models.rssm.config import RssmArchitecture, RssmSettings
from sb3_caif.models.rssm.utility import Utility
from sb3_caif.networks.layers import Layers, gather_rows
from sb3_caif.networks.losses import Terms


class RewardUtility(Utility):
    """A head that predicts the reward for arriving in a state, and sees the goal if the actor does."""

    max_reward: th.Tensor

    def __init__(self, feature_size: int, state_size: int, arch: RssmArchitecture, layers: Layers) -> None:
        super().__init__(arch["goal_size"])
        self.rewards, self.is_goal_conditioned = arch["rewards"], arch["goal_conditioned"]
        self.frame_head = nn.Linear(feature_size, self.size)
        input_size = state_size + self.size * self.is_goal_conditioned
        wide = replace(layers, width=arch["reward_head_width"])
        self.head = wide.build_stack(input_size, arch["behaviour_layers"], 1)
        self.register_buffer("max_reward", th.zeros(()))

    def compute_losses(self, states: th.Tensor, frames: th.Tensor, batch: Batch, settings: RssmSettings) -> Terms:
        rewards = batch.reward.sign() if self.rewards == "sign" else batch.reward
        if self.rewards == "scaled":
            self.max_reward.copy_(th.maximum(self.max_reward, rewards.abs().max()))
            rewards = rewards / self.max_reward.clamp(min=1e-12)
        error = (self._predict_reward(states, gather_rows(frames, batch.goal)) - rewards).square() / 2
        return {"reward": settings["reward_weight"] * (error * batch.has_action).mean()}

    def score(self, states: th.Tensor, preferences: Preferences) -> Terms:
        return {"reward": self._predict_reward(states, preferences.goals)}

    def _predict_reward(self, states: th.Tensor, goals: th.Tensor) -> th.Tensor:
        if self.is_goal_conditioned:
            states = th.cat([states, goals.expand(*states.shape[:-1], -1)], -1)
        return self.head(states)[..., 0].float()
