"""The free energy of the future for discrete actions, by imagining every option and not one sample."""

import torch as th

from sb3_caif.models.agent import Agent
from sb3_caif.models.config import Settings
from sb3_caif.models.imagination import Starts, score_states
from sb3_caif.networks.distributions import MultiCategorical
from sb3_caif.networks.losses import Terms
from sb3_caif.networks.noise import sample_uniform

SHARPNESS = 2.0  # on the logits of the policy that the critic evaluates, which is nearer the deterministic one


def compute_expansion_losses(
    agent: Agent, starts: Starts, settings: Settings, recorded_fraction: th.Tensor | None = None
) -> tuple[th.Tensor, th.Tensor, Terms]:
    """Equation 10, for the same arguments and results as ``compute_behaviour_losses``.

    The actor is fitted to the softmax of the options' values at the temperature ``ent_coef``, which is the policy of
    least free energy. With several choices, each option is tried beside one sample of the other choices.
    Its value is averaged over the model's outcomes: the softmax of one sampled outcome would favour gambles.
    """
    world, actor_critic, gamma = agent.world, agent.actor_critic, settings["gamma"]
    distribution, goals, state = actor_critic.distribution, starts.preferences.goals, starts.states
    assert isinstance(distribution, MultiCategorical)
    steps, has_goal = [], starts.get_has_goal()
    with th.no_grad():
        for _ in range(settings["horizon"]):
            inputs = world.build_policy_input(state, world.embed_state(state), goals, has_goal)
            output = actor_critic.actor.forward(inputs)
            action = distribution.sample(output)
            options = distribution.vary_options(action)
            following, chances = world.imagine_outcomes(state.expand(len(options), -1, -1), options)
            following = following.flatten(0, 1)  # (M A, N, S)
            embeddings = world.embed_state(following)
            utility, terms = score_states(agent, embeddings, starts, settings, recorded_fraction)
            terminated = world.predict_termination(following)
            values = world.clip_values(
                actor_critic.target(world.build_policy_input(following, embeddings, goals, has_goal))[..., 0]
            )
            outcome_values = utility + gamma * th.lerp(values, world.score_terminal(utility, gamma), terminated)
            option_values = (chances * outcome_values.view_as(chances)).sum(0)
            policy = distribution.to_logits(SHARPNESS * output).softmax(-1).flatten(-2)
            taken = action.argmax(1)[None]  # an option of the first choice that leaves the sample as it is
            cumulative = chances.take_along_dim(taken[None], 1)[:-1, 0].cumsum(0)
            outcome = (cumulative < sample_uniform(taken.shape, taken.device)).sum(0) * len(options) + taken
            state = following.take_along_dim(outcome[..., None], 0)[0]
            carry, value = (part.gather(0, outcome)[0] for part in (gamma * (1 - terminated), values))
            probability = policy.T.gather(0, taken)[0]
            expected = (policy * option_values.T).sum(1) / len(distribution.padding)
            steps.append((inputs, option_values.T, expected, carry, probability.sqrt(), value))
        inputs, option_values, expected, carry, trace, value = (th.stack(column) for column in zip(*steps, strict=True))
        # Tree backup: the next step's correction counts as far as its action was likely.
        returns, factors = [expected[-1]], settings["gae_lambda"] * carry * trace
        for step in reversed(range(len(steps) - 1)):
            returns.append(expected[step] + factors[step] * (returns[-1] - value[step]))
        targets, weights = th.stack(returns[::-1]), th.cat([(~starts.terminal).float()[None], carry[:-1]]).cumprod(0)
        best_policy = distribution.to_logits(option_values / max(settings["ent_coef"], 1e-6)).softmax(-1).flatten(-2)

    outputs = actor_critic.actor(inputs)
    actor_loss = (weights * distribution.compute_error(outputs, best_policy)).mean()
    critic_loss = (weights * (actor_critic.critic(inputs)[..., 0] - targets).square()).mean() / 2
    with th.no_grad():
        entropy = distribution.compute_entropy(outputs).mean()
        logged = {name: term.mean() for name, term in terms.items()}
        logged |= {"entropy": entropy, "expected_utility": targets.mean()}
        logged |= {
            "return_range": actor_critic.compute_return_range(targets),
            "free_energy": -utility.mean() - settings["ent_coef"] * entropy,
        }
    return actor_loss, critic_loss, logged | {"actor_loss": actor_loss, "utility_loss": critic_loss}
