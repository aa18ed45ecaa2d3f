"""The latent model behind the world-model interface, and its free energy of the past."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_caif.data.actions import ActionCodec
from sb3_caif.data.observations import ObservationCodec, Tensors
from sb3_caif.data.sampling import Batch, Sampler
from sb3_caif.models.base import REFRESH_INTERVAL, Inference, Preferences, WorldModel
from sb3_caif.models.config import METRIC
from sb3_caif.models.latent import config
from sb3_caif.models.latent.config import LatentArchitecture
from sb3_caif.models.latent.dynamics import Dynamics, Outcome
from sb3_caif.models.latent.encoder import BlockEncoder
from sb3_caif.models.latent.metric import compute_metric
from sb3_caif.networks.actor_critic import ActorCritic
from sb3_caif.networks.layers import gather_rows, get_hidden_weights, initialise_hidden_layers
from sb3_caif.networks.losses import Terms, compute_distances, compute_info_nce, compute_information_gain, compute_norm

CONTEXT_SIZE = 16  # of the encoding of the keys that no goal covers
HEAD_WIDTH = 64
NEAR_START_FRACTION = 0.25
HISTORY_STEPS = 2  # earlier frames that a state depends on
SAMPLE_SIZE = 2048  # rows of replay from which statistics are estimated
FILTER_ROW_COUNT = 256  # of the newest rows, and as many random ones, that each refresh adds to the filter
SLOWNESS_STEPS = 4
NOVELTY_SHARPNESS, MAX_GAIN = 2.0, 5.0  # on the distance, and in nats
CHANCE_THRESHOLD = 0.05  # taken off each outcome's probability, or the actor would count on modes that never occur
ROUNDING_ERROR = 1e-5  # between two encodings of one frame
TEMPORAL_CONTRAST_WEIGHT = 0.5
PREDICTION_WEIGHT = 0.25
INVERSE_WEIGHT = 3.0
TERMINATION_WEIGHT = 3.0
WORST_VALUE = -1.2  # of a terminal state far from the goal, which is below that of staying three mean distances away
MIN_VALUE = -1.5  # of any state: that of staying about six mean distances from the goal


class LatentModel(WorldModel):
    """Imagination and the goal share one embedding, so they cannot disagree.

    A frame is encoded in D numbers: first the keys that the goal covers, then the other keys, if there are any.
    A state holds that encoding, its last two differences, the last action, and a 1 that is 0 before the first frame.
    Values are in utility per step, from about -1 to 0.
    """

    name = "latent"
    architecture_type = LatentArchitecture
    caches_features = uses_practice_goals = expands_options = differentiates_actor_input = True
    has_curiosity = True
    curious_ent_coef = 1e-3
    mean_limit = 2.2
    priority_fraction = 0.5
    is_kept_without_goal: th.Tensor
    metric: th.Tensor  # (E, E) takes a difference of embeddings to the unit of the utility
    spreads: th.Tensor  # the running root mean squares of the encodings and of their differences
    input_scale: th.Tensor  # (S + E,) normalises a state and the way to its goal

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, architecture: LatentArchitecture) -> None:
        super().__init__(observations, actions, architecture)
        self.recipe = recipe = config.CONTINUOUS_RECIPE if self.is_continuous else config.DISCRETE_RECIPE
        self.embedding_size, heads = architecture["embedding_size"], replace(self.layers, width=HEAD_WIDTH)
        covered = {key: observations.sensors[key] for key in observations.goal_keys}
        others = {key: sensor for key, sensor in observations.sensors.items() if key not in covered}
        self.blocks = nn.ModuleList([BlockEncoder(covered, self.embedding_size, removes_static=True)])
        if others:
            self.blocks.append(BlockEncoder(others, CONTEXT_SIZE, removes_static=False))
        self.size = size = self.embedding_size + CONTEXT_SIZE * bool(others)
        self.near_start_fraction = NEAR_START_FRACTION * self.is_continuous
        self.state_size = 3 * size + actions.size + 1
        self.dynamics = Dynamics(
            self.state_size, actions.size, size, recipe.mode_count, replace(self.layers, activation="silu")
        )
        self.inverse_dynamics = heads.build_stack(3 * size, 1, actions.size)
        self.termination_head = heads.build_stack(size, 1, 1)
        with th.no_grad():
            cast(nn.Linear, self.termination_head[-1]).bias.sub_(5)
        self.register_buffer("metric", th.eye(self.embedding_size) / 2)
        self.register_buffer("spreads", th.zeros(2))
        self.register_buffer("input_scale", th.ones(self.policy_input_size))
        # The other inputs are zero where there is no goal: the state's final 1, and the way to the goal.
        is_kept = th.arange(self.policy_input_size) < self.state_size - 1
        self.register_buffer("is_kept_without_goal", is_kept, persistent=False)

    @classmethod
    def get_parts(cls, architecture: Any) -> set[str]:
        return {config.LATENT, METRIC}

    @classmethod
    def get_architecture_defaults(cls) -> dict[str, Any]:
        return config.ARCHITECTURE_DEFAULTS

    @classmethod
    def select_defaults(cls, architecture: Any, is_continuous: bool) -> dict[str, Any]:
        return config.CONTINUOUS_DEFAULTS if is_continuous else config.DISCRETE_DEFAULTS

    @th.no_grad()
    def initialise_actor_critic(self, actor_critic: ActorCritic) -> None:
        for stack, gain in ((actor_critic.actor, 0.1), (actor_critic.critic, 0)):
            initialise_hidden_layers(stack)
            cast(nn.Linear, stack[-1]).weight.mul_(gain)
        cast(nn.Linear, actor_critic.critic[-1]).bias.fill_(-0.6 if self.is_continuous else -0.9)  # a typical utility
        actor_critic.target.load_state_dict(actor_critic.critic.state_dict())

    def get_muon_weights(self, actor_critic: ActorCritic) -> list[th.Tensor]:
        stacks = self.dynamics.stack, actor_critic.actor, actor_critic.critic
        return [weight for stack in stacks for weight in get_hidden_weights(stack)]

    def _get_blocks(self) -> list[BlockEncoder]:
        return cast(list[BlockEncoder], self.blocks)

    def extract_features(self, frames: Tensors) -> Tensors:
        inputs = self.observations.to_inputs(frames)
        return {
            key: part.extract(inputs[key])
            for block in self._get_blocks()
            for key, part in block.items()
            if key in inputs
        }

    def calibrate(self, sampler: Sampler) -> None:
        with sampler.replay.lock:
            features = sampler.gather_features(sampler.sample_rows(SAMPLE_SIZE))
        for block in self._get_blocks():
            for key, part in block.items():
                part.calibrate(features[key])

    def refresh(self, sampler: Sampler, update_count: int) -> None:
        blocks, replay = self._get_blocks(), sampler.replay
        count = FILTER_ROW_COUNT if update_count else SAMPLE_SIZE
        with replay.lock:
            newest = np.arange(max(replay.oldest, replay.rows_added - count), replay.rows_added)
            before, after = sampler.gather_pairs(np.concatenate([newest, sampler.sample_rows(count)]), 1)
            pairs = sampler.gather_pairs(sampler.sample_rows(SAMPLE_SIZE // 2), SLOWNESS_STEPS)
        for block in blocks:
            for key, part in block.items():
                part.update_filter(before[key], after[key], update_count // REFRESH_INTERVAL)
        earlier, later = map(blocks[0], pairs)
        metric = compute_metric(earlier, later, self.recipe.slowness)
        mean_distance = compute_norm((earlier - earlier.roll(1, 0)) @ metric).mean()
        self.metric.copy_(metric / (self.recipe.distance_unit * mean_distance))

    def encode(self, features: Tensors) -> th.Tensor:
        parts = [block.forward(features) for block in self._get_blocks() if block.keys[0] in features]
        return parts[0] if len(parts) == 1 else th.cat(parts, 1)

    def embed_goal(self, encoded: th.Tensor) -> th.Tensor:
        return encoded[:, : self.embedding_size]

    def observe(self, state: th.Tensor, action: th.Tensor, encoded: th.Tensor, sample: bool) -> th.Tensor:
        has_begun = state[:, -1:]
        difference = (encoded - state[:, : self.size]) * has_begun
        return th.cat([encoded, difference, state[:, self.size : 2 * self.size], action, th.ones_like(has_begun)], 1)

    def imagine(self, state: th.Tensor, action: th.Tensor, sample: bool = True) -> th.Tensor:
        return self._predict(state, action, sample)[0]

    def imagine_outcomes(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        logits, steps = self.dynamics.predict_modes(state * self.input_scale[: self.state_size], action)
        steps = steps.movedim(-2, 0) / self.input_scale[self.size]
        state, action = (part.expand(len(steps), *part.shape) for part in (state, action))
        chances = F.normalize((logits.softmax(-1) - CHANCE_THRESHOLD).relu(), 1, -1)
        return self._advance(state, steps, action), chances.movedim(-1, 0)

    def _advance(self, state: th.Tensor, step: th.Tensor, action: th.Tensor) -> th.Tensor:
        encoded, difference, _, has_begun = state.split([self.size, self.size, self.size + action.shape[-1], 1], -1)
        return th.cat([encoded + step, step, difference, action, has_begun], -1)

    def _predict(
        self,
        state: th.Tensor,
        action: th.Tensor,
        sample: bool = False,
        target: tuple[th.Tensor, th.Tensor] | None = None,
    ) -> tuple[th.Tensor, th.Tensor | None]:
        """The next state. Given the true next encoding and whether its frame is unchanged, also the modes' loss."""
        scale, outcome = self.input_scale[self.size], None
        if target is not None and self.recipe.mode_count > 1:
            outcome = Outcome((target[0] - state[..., : self.size]) * scale, target[1])
        step, loss = self.dynamics.forward(state * self.input_scale[: self.state_size], action, sample, outcome)
        return self._advance(state, step / scale, action), loss

    @property
    def policy_input_size(self) -> int:
        return self.state_size + self.embedding_size

    def build_policy_input(
        self, states: th.Tensor, embeddings: th.Tensor, goals: th.Tensor, has_goal: th.Tensor | None = None
    ) -> th.Tensor:
        scale = self.input_scale if has_goal is None else self.input_scale * (has_goal | self.is_kept_without_goal)
        return th.cat([states, goals - embeddings], -1) * scale

    def score(self, embeddings: th.Tensor, preferences: Preferences) -> Terms:
        """Equation 10's match with the goal, as a function of the distance that the contrast has shaped.

        For discrete actions it is flat far from the goal, so that staying in a state which resembles the goal is never
        better than a long way to the real one.
        """
        distance = compute_norm((embeddings - preferences.goals) @ self.metric)
        return {"goal_match": distance.log1p() / -2 if self.is_continuous else 1 / (1 + distance.square()) - 1}

    def score_motion(self, states: th.Tensor, goals: th.Tensor) -> th.Tensor | None:
        """A goal picture is a state at rest, so the distance from it includes the velocity. This is what that adds.

        It is steep only near the goal: a swing may gather speed elsewhere, but spinning through the goal earns little.
        """
        if not self.is_continuous:
            return None
        parts = th.stack([self.embed_state(states) - goals, self.embed_state(states[..., self.size :])])
        squares = (parts @ self.metric).square().sum(-1).cumsum(0)
        position_cost, total_cost = (squares + 1e-4).sqrt().log1p()
        return (position_cost - total_cost) / 2

    def score_novelty(self, embeddings: th.Tensor, preferences: Preferences, settings: Any) -> th.Tensor:
        """Equation 4's intrinsic value, in the range of a goal's utility, so that one critic serves both."""
        metric = NOVELTY_SHARPNESS * self.metric
        states, frames = embeddings.flatten(0, -2) @ metric, preferences.negatives[::3] @ metric
        gain = compute_information_gain(states, frames, MAX_GAIN).view(embeddings.shape[:-1])
        return (1 - settings["gamma"]) * (gain / MAX_GAIN - 1)

    def sum_utility(self, terms: Terms, settings: Any) -> th.Tensor:
        return (1 - settings["gamma"]) * terms["goal_match"]

    def score_terminal(self, utility: th.Tensor, gamma: float) -> th.Tensor:
        """Flat at the goal, so that the model's own error does not make the agent refuse to arrive."""
        match = utility / (1 - gamma)
        return (-8 * match.square()).clamp(min=WORST_VALUE) if self.is_continuous else -WORST_VALUE * match

    def clip_values(self, values: th.Tensor) -> th.Tensor:
        """Without the lower bound, a critic that extrapolates to the last imagined state can diverge."""
        return values.clamp(MIN_VALUE, 0)

    def scale_velocity(self, states: th.Tensor, factors: th.Tensor) -> th.Tensor:
        encoded, differences, rest = states.tensor_split([self.size, 3 * self.size], 1)
        return th.cat([encoded, differences * factors, rest], 1)

    def predict_termination(self, states: th.Tensor) -> th.Tensor:
        return self.termination_head.forward(states[..., : self.size] * self.input_scale[0])[..., 0].sigmoid()

    def infer_states(self, batch: Batch, settings: Any) -> Inference:
        """What ``observe`` gives, for every step that has its history in the batch."""
        encoded = self.encode(batch.frames)
        observed, continues = gather_rows(encoded, batch.frame), ~batch.first[1:, :, None]
        differences = observed.diff(dim=0) * continues
        parts = (
            observed[HISTORY_STEPS:],
            differences[1:],
            differences[:-1] * continues[1:],
            batch.action[HISTORY_STEPS:],
        )
        return Inference(F.pad(th.cat(parts, -1), (0, 1), value=1), self.embed_goal(encoded))

    @th.no_grad()
    def _update_scales(self, states: th.Tensor) -> None:
        """The contrast sets the scale of the encoding, so the networks' inputs are normalised by running statistics."""
        size, scale = self.size, self.input_scale
        spreads = states[..., : 2 * size].unflatten(-1, (2, size)).square().mean((0, 1, 3)).sqrt().clamp(min=1e-3)
        spreads = th.where(self.spreads > 0, self.spreads.lerp(spreads, 0.05), spreads)
        self.spreads.copy_(spreads.where((spreads.sum() + states.sum()).isfinite(), self.spreads))
        inverse = 1 / self.spreads.where(self.spreads > 0, 1)
        scale[:size], scale[self.state_size :] = inverse[0], inverse[0]
        scale[size : 3 * size] = self.recipe.difference_gain * inverse[1]
        scale[3 * size : self.state_size - 1] = self.recipe.action_gain

    def compute_losses(self, batch: Batch, settings: Any) -> tuple[th.Tensor, Terms, Inference]:
        inference = self.infer_states(batch, settings)
        states, size, rollout_steps = inference.states, self.size, self.recipe.rollout_steps
        self._update_scales(states)
        observed, normalised = states[..., :size], states[..., : 2 * size] * self.input_scale[: 2 * size]
        actions, resets = batch.action[HISTORY_STEPS:], batch.first.cumsum(0)[HISTORY_STEPS:]

        # One step from every state, and from every other one of the first three the whole rollout.
        is_unchanged = states[..., size : 2 * size].abs().amax(-1) < ROUNDING_ERROR
        predicted, mode_losses = self._predict(states[:-1], actions[1:], target=(observed[1:], is_unchanged[1:]))
        continues, starts = resets[1:] == resets[:-1], slice(0, 3, 2)
        errors = compute_norm(predicted[..., :size] - observed[1:], 1e-3) * continues
        steps, state, rollout = range(2, rollout_steps + 1), predicted[starts], []
        targets = th.stack([observed[step:][starts] for step in steps])
        for step, target in zip(steps, targets.detach(), strict=True):
            state = self._predict(state, actions[step:][starts], target=(target, is_unchanged[step:][starts]))[0]
            rollout.append(state)
        rolled, is_valid = (
            th.stack(rollout)[..., :size],
            th.stack([resets[step:][starts] for step in steps]) == resets[starts],
        )
        rollout_errors = compute_norm(rolled - targets, 1e-3) * is_valid

        ends = slice(None, None, len(steps) - 1)
        contrasts = [
            _compute_forward_contrast(predicted[::2, :, :size], observed[1::2], continues[::2]),
            _compute_forward_contrast(rolled[ends], targets[ends], is_valid[ends]),
        ]
        pairs = (
            gather_rows(inference.embeddings, part[HISTORY_STEPS::3].flatten()) for part in (batch.frame, batch.future)
        )
        scores = -compute_distances(*pairs)
        inferred = self.inverse_dynamics(
            th.cat([normalised[:-2, :, :size], normalised[1:-1, :, size:], normalised[2:, :, size:]], -1)
        )
        inverse_errors = (inferred - (actions[1:-1] + actions[2:]) / 2).square().mean(-1) * (resets[2:] == resets[:-2])
        logits, terminal = self.termination_head(normalised[..., :size])[..., 0], batch.terminal[HISTORY_STEPS:].float()
        terms = {
            "contrast": (contrasts[0] + contrasts[1]) / 2,
            "prediction": PREDICTION_WEIGHT * (errors.mean() + rollout_errors.mean()),
            "temporal_contrast": TEMPORAL_CONTRAST_WEIGHT * (compute_info_nce(scores) + compute_info_nce(scores.T)) / 2,
            "action_recall": INVERSE_WEIGHT * inverse_errors.mean(),
            "termination": TERMINATION_WEIGHT * F.binary_cross_entropy_with_logits(logits, terminal),
        }
        if mode_losses is not None:
            terms["modes"] = (mode_losses * continues).mean()
        loss = th.stack(list(terms.values())).sum()
        with th.no_grad():  # an error matters most near the goal, where the utility is steepest
            goals = gather_rows(inference.embeddings, batch.goal[HISTORY_STEPS + 1 :])
            priorities = errors / (1 + compute_norm((self.embed_state(observed[1:]) - goals) @ self.metric))
        return loss, terms | {"free_energy": loss}, inference._replace(errors=priorities)


def _compute_forward_contrast(predicted: th.Tensor, observed: th.Tensor, is_valid: th.Tensor) -> th.Tensor:
    """Equation 8's InfoNCE term, with minus the distance as its critic: each prediction picks out the true frame."""
    scores = -compute_distances(predicted.flatten(0, -2), observed.flatten(0, -2))
    return -(scores.log_softmax(1).diagonal() * is_valid.flatten()).mean()
