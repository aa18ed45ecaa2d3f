"""The free energy of the future: the actor's and the critic's losses on imagined trajectories."""

import math
from typing import NamedTuple

import torch as th

from sb3_caif.data.sampling import Batch
from sb3_caif.models.agent import Agent
from sb3_caif.models.base import Inference, Preferences, WorldModel
from sb3_caif.models.config import Settings
from sb3_caif.networks.layers import gather_rows
from sb3_caif.networks.losses import Terms, compute_lambda_returns
from sb3_caif.networks.noise import sample_indices, sample_uniform

MIN_RETURN_RANGE = 0.05
FUTURE_GOAL_FRACTION = 0.3  # of the hindsight goals
SUPPORT_MARGIN = 0.5  # of the support radius, within which a state is not penalised
IMITATION_WEIGHT = 0.05


class Starts(NamedTuple):
    """Where N imagined trajectories begin, detached from the world model's gradients."""

    states: th.Tensor  # (N, S)
    actions: th.Tensor  # (N, A) that led to them
    terminal: th.Tensor  # (N,)
    preferences: Preferences
    curious_count: int = 0  # the first so many have no goal, and seek information

    def get_has_goal(self) -> th.Tensor | None:
        """(N, 1), or None if every trajectory has one."""
        if not self.curious_count:
            return None
        return th.arange(len(self.states), device=self.states.device)[:, None] >= self.curious_count


class Trajectories(NamedTuple):
    """N imagined trajectories of H actions."""

    states: th.Tensor  # (H + 1, N, S)
    embeddings: th.Tensor  # (H + 1, N, ...) from embed_state
    outputs: th.Tensor  # (H, N, ...) of the actor
    actions: th.Tensor  # (H, N, A)


def sample_hindsight_goals(batch: Batch, step_count: int, fraction: float) -> th.Tensor:
    """The goals of the last ``step_count`` steps, as flat indices of frames, with ``fraction`` of them replaced.

    Some replacements come from the state's own future, which is within reach, and the rest from anywhere in the batch.
    """
    goal, future, frame = (part[-step_count:].flatten() for part in (batch.goal, batch.future, batch.frame))
    if not fraction:
        return goal
    uniform_samples = sample_uniform(goal.shape, goal.device)
    replayed = th.where(uniform_samples < fraction, frame[sample_indices(len(goal), goal.shape, goal.device)], goal)
    return th.where(uniform_samples < fraction * FUTURE_GOAL_FRACTION, future, replayed)


def sample_starts(world: WorldModel, inference: Inference, batch: Batch, settings: Settings) -> Starts:
    """``imagination_starts`` of the batch's states, each with a goal."""
    step_count, embeddings = len(inference.states), inference.embeddings.detach()
    takes_any_goal = world.is_goal_conditioned and not world.reads_rewards
    goals = sample_hindsight_goals(batch, step_count, settings["hindsight_fraction"] * takes_any_goal)
    states, terminal = inference.states.detach().flatten(0, 1), batch.terminal[-step_count:].flatten()
    actions = batch.action[-step_count:].flatten(0, 1)
    if 0 < settings["imagination_starts"] < len(states):
        indices = sample_uniform([len(states)], states.device).topk(settings["imagination_starts"]).indices
        states, actions, terminal, goals = (part[indices] for part in (states, actions, terminal, goals))
    if near_count := int(world.near_start_fraction * len(states)):
        states, actions, terminal, goals = (
            th.cat([part[near_count:], near])
            for near, part in zip(
                _select_near_starts(world, inference, batch, near_count),
                (states, actions, terminal, goals),
                strict=True,
            )
        )
    negatives = gather_rows(embeddings, batch.frame.flatten())
    preferences = Preferences(gather_rows(embeddings, goals), negatives, batch.frames, goals)
    curious_count = math.ceil(settings["curious_fraction"] * world.has_curiosity * len(states))
    return Starts(states, actions, terminal, preferences, curious_count)


@th.no_grad()
def _select_near_starts(world: WorldModel, inference: Inference, batch: Batch, count: int) -> tuple[th.Tensor, ...]:
    """The states nearest to their goals, each slowed by a random factor, with their actions, terminals and goals.

    Replay may hold only fast passes through the goal. The critic would then never learn what it is worth to stop there.
    """
    parts = (part[-len(inference.states) :].flatten(0, 1) for part in (batch.action, batch.terminal, batch.goal))
    states, (actions, terminal, goals) = inference.states.flatten(0, 1), parts
    distances = (world.embed_state(states) - gather_rows(inference.embeddings, goals)).square().sum(-1)
    indices = distances.topk(count, largest=False).indices
    slowed = world.scale_velocity(states[indices], sample_uniform((count, 1), states.device))
    return slowed, actions[indices], terminal[indices], goals[indices]


def imagine_trajectories(agent: Agent, starts: Starts, has_goal: th.Tensor | None, horizon: int) -> Trajectories:
    """Roll the prior forward under the actor."""
    world, actor_critic = agent.world, agent.actor_critic
    distribution, goals = actor_critic.distribution, starts.preferences.goals
    with th.no_grad():
        states, embeddings = [starts.states], [world.embed_state(starts.states)]
    outputs, actions = [], [starts.actions]
    for _ in range(horizon):
        inputs = world.build_policy_input(states[-1], embeddings[-1], goals, has_goal)
        outputs.append(
            actor_critic.actor.forward(inputs if world.differentiates_actor_input else inputs.detach()).float()
        )
        action = distribution.sample(outputs[-1])
        if agent.limits:  # with the gradient of the action that was asked for
            action = action + (agent.limits.apply(action, actions[-1]) - action).detach()
        actions.append(action)
        with th.set_grad_enabled(distribution.is_pathwise):
            states.append(world.imagine(states[-1], actions[-1]))
            embeddings.append(world.embed_state(states[-1]))
    return Trajectories(*(th.stack(column) for column in (states, embeddings, outputs, actions[1:])))


def score_states(
    agent: Agent, embeddings: th.Tensor, starts: Starts, settings: Settings, recorded_fraction: th.Tensor | None
) -> tuple[th.Tensor, Terms]:
    """The (H, N) utility of imagined states, and its terms.

    :param recorded_fraction: The share of the batch that came from a dataset. The agent cannot test what it imagines
        beyond such data, so to that extent it is penalised for leaving it.
    """
    world, count = agent.world, starts.curious_count
    terms = world.score(embeddings, starts.preferences)
    utility = world.sum_utility(terms, settings)
    if recorded_fraction is not None and agent.exemplars is not None and world.is_metric:
        excess = (agent.exemplars.measure_novelty(embeddings) - SUPPORT_MARGIN).clamp(0, 1)
        terms["novelty_penalty"] = -recorded_fraction * utility.detach().abs().mean() * excess
        utility = utility + terms["novelty_penalty"]
    if count:
        terms["curiosity"] = world.score_novelty(embeddings[:, :count], starts.preferences, settings)
        utility = th.cat([terms["curiosity"], utility[:, count:]], 1)
    return utility, terms


def compute_behaviour_losses(
    agent: Agent, starts: Starts, settings: Settings, recorded_fraction: th.Tensor | None = None
) -> tuple[th.Tensor, th.Tensor, Terms]:
    """Equation 10, or 4, by actor-critic learning. Returns the actor's loss, the critic's loss, and their terms."""
    world, actor_critic = agent.world, agent.actor_critic
    distribution, preferences, gamma = actor_critic.distribution, starts.preferences, settings["gamma"]
    has_goal = starts.get_has_goal()
    states, embeddings, outputs, actions = imagine_trajectories(agent, starts, has_goal, settings["horizon"])

    with th.set_grad_enabled(distribution.is_pathwise):
        inputs = world.build_policy_input(states, embeddings, preferences.goals, has_goal)
        utility, terms = score_states(agent, embeddings[1:], starts, settings, recorded_fraction)
        terminated = world.predict_termination(states[1:])
        bootstrap, terminal_value = (
            world.clip_values(actor_critic.target(inputs[1:])[..., 0].float()),
            world.score_terminal(utility, gamma),
        )
        if (motion := world.score_motion(states[1:], preferences.goals)) is not None:
            terms["motion"] = motion * (1 - terminated.detach()) * (1 if has_goal is None else has_goal[:, 0])
            utility = utility + world.sum_utility({"goal_match": terms["motion"]}, settings)
        returns = compute_lambda_returns(utility, bootstrap, terminated, terminal_value, gamma, settings["gae_lambda"])
    with th.no_grad():
        # How much each step counts: its discount, times the chance that the episode lasts until then.
        weights = th.cat([(~starts.terminal).float()[None], gamma * (1 - terminated[:-1])]).cumprod(0)
        return_range = actor_critic.compute_return_range(returns)

    values = actor_critic.critic(inputs[:-1].detach())[..., 0].float()
    critic_loss = (weights * (values - returns.detach()).square()).mean() / 2
    advantage = returns - values.detach()
    if settings["normalize_returns"]:
        advantage = advantage / return_range.clamp(min=MIN_RETURN_RANGE)
    entropy, ent_coef = distribution.compute_entropy(outputs), settings["ent_coef"]
    bonus = entropy * (ent_coef if has_goal is None else th.where(has_goal[:, 0], ent_coef, world.curious_ent_coef))
    objective = distribution.compute_objective(outputs, actions, advantage) + bonus
    if settings["neglect_weight"]:
        objective = objective - settings["neglect_weight"] * distribution.compute_rare_choice_penalty(outputs)
    actor_loss = -(weights * objective).mean()

    with th.no_grad():
        logged = {name: term.mean() for name, term in terms.items()}
        logged |= {"entropy": entropy.mean(), "expected_utility": returns.mean(), "return_range": return_range}
        logged["free_energy"] = -utility.mean() - bonus.mean()
    return actor_loss, critic_loss, logged | {"actor_loss": actor_loss, "utility_loss": critic_loss}


def compute_imitation_loss(agent: Agent, inference: Inference, batch: Batch) -> th.Tensor:
    """How far the actor is from each recorded action, given a goal that the recording then reached."""
    world, states = agent.world, inference.states.detach()[:-1]
    current, following = slice(-len(states) - 1, -1), slice(-len(states), None)
    takes_future = sample_uniform(states.shape[:2], states.device) < 0.5
    indices = th.where(takes_future & world.uses_future, batch.future[current], batch.goal[current])
    with th.no_grad():
        inputs = world.build_policy_input(states, world.embed_state(states), gather_rows(inference.embeddings, indices))
    errors = agent.actor_critic.distribution.compute_error(
        agent.actor_critic.actor(inputs).float(), batch.action[following]
    )
    return IMITATION_WEIGHT * (errors * batch.recorded[following] * ~batch.first[following]).mean()
