"""Choosing an action by imagining variations of what the actor would do."""

import functools

import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_caif.models.base import Preferences, WorldModel
from sb3_caif.networks.actor_critic import ActorCritic

CANDIDATE_COUNT = 96
ELITE_COUNT = 6
PLAN_STEPS = 8
KNOT_COUNT = 3  # of each piecewise-linear perturbation
MAX_PERTURBATION = 1.2


@functools.cache
def _make_perturbations(action_size: int) -> np.ndarray:
    """(PLAN_STEPS, CANDIDATE_COUNT, A), from zero up. They are fixed, so that planned actions are deterministic."""
    knots = np.random.default_rng(0).normal(size=(CANDIDATE_COUNT // 2, action_size, KNOT_COUNT))
    knots *= np.linspace(0, MAX_PERTURBATION, len(knots))[:, None, None]
    shares = (1 - abs(np.linspace(0, KNOT_COUNT - 1, PLAN_STEPS)[:, None] - np.arange(KNOT_COUNT))).clip(0)
    return np.einsum("tk,cak->tca", shares, np.concatenate([knots, -knots])).astype(np.float32)


def plan_action(
    world: WorldModel, actor_critic: ActorCritic, beliefs: th.Tensor, goals: th.Tensor, gamma: float, action_size: int
) -> th.Tensor:
    """The first action of the best imagined trajectories from (N, S) beliefs towards (N, E) goals.

    Continuous candidates perturb the actor's actions, and the (N, A) result is their elite's mean. Discrete ones set
    one option of the first action, and the result is each option's advantage, which takes the place of its logit.
    """
    count, device, distribution = beliefs.shape[0], beliefs.device, actor_critic.distribution
    candidate_count = CANDIDATE_COUNT if distribution.is_pathwise else action_size
    states, goals = (part.repeat_interleave(candidate_count, 0) for part in (beliefs, goals))
    preferences, actions = Preferences(goals, goals[:1], {}, goals[:0]), []
    total, weight = th.zeros((), device=device), th.ones((), device=device)
    for step in range(PLAN_STEPS):
        output = actor_critic.actor(world.build_policy_input(states, world.embed_state(states), goals))
        if distribution.is_pathwise:
            perturbation = th.as_tensor(_make_perturbations(action_size)[step], device=device).repeat(count, 1)
            actions.append((distribution.get_mode(output) + perturbation).clamp(-1, 1))
        else:
            actions.append(
                distribution.get_mode(
                    output if step else output + 1e4 * th.eye(action_size, device=device).repeat(count, 1)
                )
            )
        states = world.imagine(states, actions[-1], sample=False)
        utility = world.sum_utility(world.score(world.embed_state(states)[None], preferences), {"gamma": gamma})[0]
        terminated = world.predict_termination(states)
        total = total + weight * (utility + gamma * terminated * world.score_terminal(utility, gamma))
        if (motion := world.score_motion(states, goals)) is not None:
            total = total + weight * (1 - terminated) * world.sum_utility({"goal_match": motion}, {"gamma": gamma})
        weight = weight * gamma * (1 - terminated)
    values = actor_critic.critic(world.build_policy_input(states, world.embed_state(states), goals))[:, 0]
    returns = (total + weight * values).view(-1, candidate_count)
    if not distribution.is_pathwise:
        return F.normalize(returns - returns.amax(1, keepdim=True), p=float("inf")) * 5
    elite = returns.topk(ELITE_COUNT).indices[..., None].expand(-1, -1, action_size)
    return actions[0].view(-1, candidate_count, action_size).gather(1, elite).mean(1)
