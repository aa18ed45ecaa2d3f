"""A world model and an actor-critic, and how they act."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_caif.data.actions import ActionCodec, ActionLimits
from sb3_caif.data.observations import Frames, Goals, Tensors, select_rows, to_tensors
from sb3_caif.models.base import WorldModel
from sb3_caif.models.config import Settings
from sb3_caif.models.cycles import compute_cycle_penalty, get_history_size, update_history
from sb3_caif.models.exemplars import Exemplars
from sb3_caif.models.planning import plan_action
from sb3_caif.networks.actor_critic import ActorCritic
from sb3_caif.networks.distributions import ActionDistribution, ClippedGaussian, MultiCategorical, SquashedGaussian
from sb3_caif.settings import check_value, get_defaults, get_keywords

ACTING_SETTINGS = ("offset_rate", "planning", "gamma", "max_action", "max_action_change")


class AgentState(NamedTuple):
    """What N environments carry from one step to the next. All zero at the start of an episode."""

    belief: th.Tensor  # (N, S), followed with ``offset_rate`` by the (N, E) offset of the goal
    action: th.Tensor  # (N, A) the last one, encoded
    history: th.Tensor  # (N, ...) what detects cycles of discrete actions


class GoalTensors(NamedTuple):
    """:class:`~sb3_caif.data.observations.Goals` as tensors. Each has one row per environment, or one for all."""

    alternatives: list[Tensors]
    masks: Tensors | None = None
    is_given: th.Tensor | None = None  # (N, 1); None if every goal is


class Arrival(NamedTuple):
    """How N frames stand to their goals."""

    is_reached: th.Tensor
    step_count: th.Tensor
    is_in_data: th.Tensor


def _select_shared(frames: Frames) -> Frames:
    """Only the first row, if every row is the same."""
    is_shared = all(
        len(part) > 1 and np.array_equal(part[0], part[-1]) and (part == part[:1]).all() for part in frames.values()
    )
    return select_rows(frames, slice(1)) if is_shared else frames


class Agent(nn.Module):
    """Every network of one agent."""

    updates: th.Tensor

    def __init__(self, world: WorldModel, actions: ActionCodec) -> None:
        super().__init__()
        architecture = world.architecture
        distribution: ActionDistribution
        if actions.choices:
            distribution = MultiCategorical(actions.choices)
        elif architecture["continuous_actor"] == "clipped":
            distribution = ClippedGaussian(actions.size, world.mean_limit)
        else:
            distribution = SquashedGaussian(actions.size)
        self.world, self.actions, self.is_discrete = world, actions, bool(actions.choices)
        self.actor_critic = ActorCritic(
            world.policy_input_size, distribution, world.layers, architecture["behaviour_layers"]
        )
        world.initialise_actor_critic(self.actor_critic)
        self.exemplars = Exemplars(world) if world.observations.goal_keys else None
        self.register_buffer("updates", th.zeros((), dtype=th.int64))
        self.configure({})

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Take those of ``settings`` that acting depends on."""
        values, keywords = get_defaults(Settings) | dict(settings), get_keywords(Settings)
        self.settings = {name: check_value(name, values[name], keywords[name].annotation) for name in ACTING_SETTINGS}
        # Above 0, the belief ends with a running mean of the gap between its embedding and its frame's.
        # Deterministic actions aim that far beyond the goal, so that the frame comes to rest on it.
        self.offset_rate = self.settings["offset_rate"] * self.world.has_curiosity
        limits = self.settings["max_action"], self.settings["max_action_change"]
        self.limits = None if limits == (None, None) else ActionLimits(self.actions, *limits)

    def get_parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """The weights that each of the three losses trains."""
        modules = {"world": self.world, "actor": self.actor_critic.actor, "utility": self.actor_critic.critic}
        return {name: list(module.parameters()) for name, module in modules.items()}

    def get_state_sizes(self) -> tuple[int, ...]:
        """The width of each part of an ``AgentState``."""
        belief_size = self.world.state_size + self.world.embedding_size * (self.offset_rate > 0)
        return belief_size, self.actions.size, self.is_discrete * get_history_size(self.actions.size)

    def embed_frames(self, frames: Tensors) -> th.Tensor:
        """(N, E): stored frames, or goals, in the space of goals."""
        return self.world.embed_goal(self.world.encode(self.world.extract_features(frames)))

    def embed_goals(self, goals: GoalTensors, count: int) -> th.Tensor:
        """(K, count, E): for each environment, the K embeddings of which any counts as success."""
        if goals.masks is None:
            parts = [self.embed_frames(goal)[None] for goal in goals.alternatives]
        else:
            assert self.exemplars is not None
            parts = [
                self.exemplars.embeddings[self.exemplars.find_matches(goal, goals.masks)] for goal in goals.alternatives
            ]
        parts = [part.expand(-1, count, -1) for part in parts]
        return parts[0] if len(parts) == 1 else th.cat(parts)

    def to_goal_tensors(self, goals: Goals) -> GoalTensors:
        """A goal that every environment shares gets one row, so that it is encoded once."""
        device = self.updates.device
        alternatives = [
            to_tensors(goal if goals.masks else _select_shared(goal), device) for goal in goals.alternatives
        ]
        is_given = None if goals.is_given.all() else th.as_tensor(goals.is_given[:, None], device=device)
        return GoalTensors(alternatives, to_tensors(goals.masks, device) if goals.masks else None, is_given)

    def complete_goals(self, goals: Goals) -> list[Frames]:
        """The alternatives as whole frames: for masked goals the matching exemplars, once those have been drawn."""
        if not goals.masks or self.exemplars is None or self.exemplars.frames is None:
            return goals.alternatives
        masks, frames = to_tensors(goals.masks, self.updates.device), self.exemplars.frames
        matches = [self.exemplars.find_matches(goal, masks) for goal in self.to_goal_tensors(goals).alternatives]
        return [{key: frames[key][indices] for key in goals.masks} for indices in th.cat(matches).cpu().numpy()]

    def act_on_arrays(
        self, frames: Frames, goals: Goals, state: tuple[np.ndarray, ...], sample: bool
    ) -> tuple[np.ndarray, ...]:
        """:meth:`act`, from and to NumPy."""
        device = self.updates.device
        with th.inference_mode():
            tensors = AgentState(*(th.as_tensor(part, dtype=th.float32, device=device) for part in state))
            tensors = self.act(to_tensors(frames, device), self.to_goal_tensors(goals), tensors, sample)
        state = tuple(part.numpy(force=True) for part in tensors)
        if not np.isfinite(state[0].sum() + state[1].sum()):
            raise ValueError("The action is not finite: the weights or the recurrent state hold a NaN.")
        return state

    def act(self, frames: Tensors, goals: GoalTensors, state: AgentState, sample: bool) -> AgentState:
        """Take in each environment's stored frame, and act for the goal with the highest expected utility."""
        world, actor_critic, history = self.world, self.actor_critic, state.history
        encoded = world.encode(world.extract_features(frames))
        belief, offset = state.belief[:, : world.state_size], state.belief[:, world.state_size :]
        inputs = belief = world.observe(belief, state.action, encoded, sample)
        may_leave_cycle: th.Tensor | bool = True
        if world.is_goal_conditioned:
            embedding, targets, has_goal = (
                world.embed_state(belief),
                self.embed_goals(goals, belief.shape[0]),
                goals.is_given,
            )
            if self.is_discrete and not sample:
                may_leave_cycle = ~self._measure_distances(frames, world.embed_goal(encoded), goals, targets)[0][
                    :, None
                ]
            if self.offset_rate and not sample:
                offset = offset.lerp(embedding - world.embed_goal(encoded), self.offset_rate)
                targets = targets + offset
            target = targets[0]
            if len(targets) > 1:
                options = world.build_policy_input(belief.expand(len(targets), -1, -1), embedding, targets, has_goal)
                target = targets.take_along_dim(actor_critic.critic(options).argmax(0, keepdim=True), 0)[0]
            inputs = world.build_policy_input(belief, embedding, target, has_goal)

        is_planned = self.settings["planning"] and world.is_goal_conditioned and not sample and goals.is_given is None
        if is_planned:
            output = plan_action(world, actor_critic, belief, target, self.settings["gamma"], self.actions.size)
        else:
            output = actor_critic.actor.forward(inputs)
        if sample:
            action = actor_critic.distribution.sample(output)
        elif self.is_discrete:
            signature = encoded.abs() @ th.linspace(1, 2, encoded.shape[1], device=encoded.device)[:, None]
            penalty, durations = compute_cycle_penalty(history, signature)
            action = actor_critic.distribution.get_mode(output - penalty * may_leave_cycle)
            history = update_history(history, signature, durations, action)
        else:
            action = output if is_planned else actor_critic.distribution.get_mode(output)
        action = self.limits.apply(action, state.action) if self.limits else action
        return AgentState(th.cat([belief, offset], 1) if self.offset_rate else belief, action, history)

    def assess_arrival(self, frames: Tensors, goals: GoalTensors) -> Arrival:
        """Whether each stored frame shows its goal, how far it is, and whether replay has been near that goal."""
        assert self.exemplars is not None
        embedding = self.embed_frames(frames)
        targets = self.embed_goals(goals, embedding.shape[0])
        is_reached, distances = self._measure_distances(frames, embedding, goals, targets)
        step_count = self.exemplars.estimate_steps(distances).clamp(min=1) * ~is_reached
        if goals.masks is None:
            return Arrival(is_reached, step_count, (self.exemplars.measure_novelty(targets) <= 1).any(0))
        is_in_data = [self.exemplars.is_masked_goal_in_data(goal, goals.masks) for goal in goals.alternatives]
        return Arrival(is_reached, step_count, th.stack(is_in_data).any(0))

    def _measure_distances(
        self, frames: Tensors, embedding: th.Tensor, goals: GoalTensors, targets: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        """Whether each frame has reached its goal, and its distance from the nearest of ``targets``."""
        assert self.exemplars is not None
        distances = th.linalg.vector_norm(targets - embedding, dim=-1).amin(0)
        if goals.masks is None:
            return distances <= self.exemplars.radius.clamp(min=1e-4), distances
        is_reached = [self.exemplars.is_masked_goal_reached(frames, goal, goals.masks) for goal in goals.alternatives]
        return th.stack(is_reached).any(0), distances
