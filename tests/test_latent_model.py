"""The latent model, Muon and the expansion of discrete options, against slow and obvious versions."""

import itertools
import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import IMAGE, VECTOR, make_goal_env, make_small_agent, sample_batch
from scipy.fft import dctn

from sb3_caif import ContrastiveAIF
from sb3_caif.data.sampling import Sampling
from sb3_caif.models.base import Preferences
from sb3_caif.models.expansion import compute_expansion_losses
from sb3_caif.models.imagination import compute_behaviour_losses, sample_starts
from sb3_caif.models.latent import world as latent
from sb3_caif.models.latent.dynamics import Dynamics, Outcome
from sb3_caif.models.latent.encoder import ImageFeatures
from sb3_caif.models.latent.metric import compute_metric, compute_slowness_metric
from sb3_caif.networks.distributions import MultiCategorical
from sb3_caif.networks.layers import Layers
from sb3_caif.networks.muon import orthogonalise


def make_model_and_batch(action_space, space=VECTOR):
    model = make_small_agent(make_goal_env(space, action_space=action_space, length=12)).learn(96)
    return model, sample_batch(model, Sampling(6, 10, 0, 4))


def test_features_are_the_lowest_dct_coefficients_in_either_memory_layout():
    images = th.randint(256, (2, 20, 28, 3), dtype=th.uint8).permute(0, 3, 1, 2)
    expected = dctn(images.numpy().astype(float), axes=(2, 3), norm="ortho")[..., :14, :14].reshape(2, -1) / (
        2 * math.sqrt(20 * 28)
    )
    for layout in (images, images.contiguous()):
        np.testing.assert_allclose(ImageFeatures((3, 20, 28), True).extract(layout), expected, atol=1e-3)


@pytest.mark.parametrize("removes_static", [True, False])
def test_the_filter_removes_what_never_changes_within_an_episode_from_goal_keys_only(removes_static):
    part, weight = ImageFeatures((1, 16, 16), removes_static), th.randn(5, 196)
    moving, still = th.linalg.qr(th.randn(196, 20))[0].T.split(10)
    part.update_filter(th.zeros(500, 196), th.randn(500, 10) @ moving)
    th.testing.assert_close(part.project(moving, weight)[:1], part.project(moving[:1], weight), atol=1e-3, rtol=1e-3)
    assert (part.project(still, weight).norm() < 0.01 * part.project(moving, weight).norm()) == removes_static


def test_sensor_noise_does_not_hide_that_clutter_is_static():
    th.manual_seed(0)
    part, images = ImageFeatures((3, 32, 32), True), 4 * th.randn(1001, 3, 32, 32)
    images[range(1001), 0, th.randint(32, (1001,)), th.randint(32, (1001,))] += 2000  # a small object that moves
    features, clutter = part.extract(images), th.zeros(1, 3, 32, 32)
    clutter[0, 1, 5:12, 5:12] = 200
    part.update_filter(features[:-1], features[1:])
    assert (part.extract(clutter) @ part.filter).norm() < 0.2 * (features.diff(dim=0) @ part.filter).norm(dim=1).mean()


def test_the_filter_equalises_strong_and_weak_changes():
    part, changes = ImageFeatures((1, 16, 16), True), th.zeros(4000, 196)
    changes[:, [1, 14]] = th.randn(4000, 2) * th.tensor([1, 0.1])  # two coefficients of the same frequency
    part.update_filter(th.zeros_like(changes), changes)
    filtered = changes @ part.filter
    assert filtered[:, 1].std().item() == pytest.approx(filtered[:, 14].std().item(), rel=0.1)
    assert filtered.std().item() == pytest.approx(0.5, rel=0.01)


def test_the_filter_keeps_a_frame_that_replay_holds_once():
    rng, frames = np.random.default_rng(0), np.zeros((6001, 16, 16, 1), np.uint8)
    frames[np.arange(6001), 15, rng.integers(16, size=6001)] = frames[5990, 0, 0] = 255
    episode = {"observations": frames, "actions": np.zeros((6000, 3))}
    for seed in range(4):  # a random sample of the rows would miss it in half of them
        model = ContrastiveAIF.from_dataset("CnnPolicy", [episode], action_space=VECTOR, seed=seed)
        model.learn_offline(1)
        part = model.policy.agent.world.blocks[0].parts[0]
        difference = part.extract(th.from_numpy(frames[5989:5991]).permute(0, 3, 1, 2)).diff(dim=0)
        part.removes_static, filtered = False, difference @ part.filter
        part.update_filter(difference, difference, refresh_count=10)
        assert (difference @ part.filter - filtered).norm() < 0.1 * filtered.norm()


def test_the_metric_scales_each_direction_by_its_rate_and_leaves_a_weak_fast_one_weak():
    th.manual_seed(0)
    amplitudes, rates = th.tensor([1, 1, 0.2]), th.tensor([0.01, 1, 1])
    rotation, earlier = th.linalg.qr(th.randn(3, 3))[0], th.randn(50_000, 3) * amplitudes
    later = earlier + th.randn(50_000, 3) * amplitudes * rates.sqrt()
    metric = compute_slowness_metric(earlier @ rotation, later @ rotation, 1)
    th.testing.assert_close((rotation @ metric).norm(dim=1), (rates / rates.mean() + 0.05) ** -0.5, rtol=0.03, atol=0)
    assert compute_slowness_metric(th.zeros(9, 3), th.zeros(9, 3), 1).isfinite().all()


def test_the_metric_equalises_strong_directions_and_leaves_noise_weak():
    th.manual_seed(0)
    earlier, later = th.randn(2, 50_000, 3) * th.tensor([8, 3, 0.08])
    spreads = (earlier @ compute_metric(earlier, later, 0)).std(0)
    assert (spreads / spreads[0]).tolist() == pytest.approx([1, 0.8, 0.033], rel=0.03)
    assert compute_metric(th.zeros(9, 1), th.zeros(9, 1), 1).isfinite().all()


def test_the_distance_to_a_goal_includes_the_velocity():
    model, batch = make_model_and_batch(VECTOR)
    world = model.policy.agent.world
    states = world.infer_states(batch, {}).states[0]
    goals = states[:, :12].roll(1, 0)
    match = world.score(states[None, :, :12], Preferences(goals, None, None, None))["goal_match"][0]
    distances = th.cat([(states[:, :12] - goals) @ world.metric, states[:, 12:24] @ world.metric], 1).norm(dim=1)
    th.testing.assert_close(match + world.score_motion(states, goals), -(1 + distances).log() / 2, atol=1e-3, rtol=0)


def test_a_diverged_critic_does_not_reach_the_returns():
    model, batch = make_model_and_batch(VECTOR)
    agent, settings = model.policy.agent, model._get_settings()
    agent.actor_critic.target[-1].bias.data.fill_(-100)
    starts = sample_starts(agent.world, agent.world.infer_states(batch, {}), batch, settings)
    assert -1.5 < compute_behaviour_losses(agent, starts, settings)[2]["expected_utility"] < -1


def test_only_an_identical_frame_is_explained_as_no_change():
    dynamics, inputs = Dynamics(1, 1, 1, 4, Layers(16, "silu", False)), (th.ones(2, 1), th.ones(2, 1))
    predicted = dynamics(*inputs, False, Outcome(th.full((2, 1), 1e-6), th.tensor([True, False])))[0]
    assert (predicted[:, 0] == 0).tolist() == [True, False]


def test_a_discrete_action_that_acts_with_a_delay_reaches_the_networks():
    model, batch = make_model_and_batch(spaces.Discrete(3))
    world = model.policy.agent.world
    state = world.infer_states(batch, {}).states[0, :1]
    states = th.cat([world.observe(state, action[None], state[:, :12], False) for action in th.eye(3)])
    inputs = world.build_policy_input(states, states[:, :12], states[:, :12])
    assert th.pdist(inputs).min() > 0.1


@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_training_infers_the_states_that_acting_does(space):
    model, batch = make_model_and_batch(VECTOR, space)
    world = model.policy.agent.world
    encoded, state, states = world.encode(batch.frames), world.initial_state(6, model.device), []
    for frame, action, is_first in zip(batch.frame, batch.action, batch.first, strict=True):
        states.append(state := world.observe(state * ~is_first[:, None], action, encoded[frame], False))
    assert batch.first[2:].any()
    th.testing.assert_close(world.infer_states(batch, {}).states, th.stack(states[2:]))


def test_the_prediction_and_contrast_terms_step_by_step():
    model, batch = make_model_and_batch(VECTOR)
    world = model.policy.agent.world
    _, terms, inference = world.compute_losses(batch, {})
    states, actions, first = inference.states, batch.action[2:], batch.first[2:]

    def predict(start, column, step_count):
        state = states[start, column]
        for step in range(start + 1, start + step_count + 1):
            state = world.imagine(state, actions[step, column])
        return state[:12], states[step, column, :12], not first[start + 1 : step + 1, column].any()

    def measure_distance(left, right):
        return math.sqrt((left - right).square().sum().item() + 1e-3)

    def compute_error(starts, step_counts):
        cases = [predict(*case) for case in itertools.product(starts, range(6), step_counts)]
        return np.mean([measure_distance(predicted, observed) * is_valid for predicted, observed, is_valid in cases])

    def compute_contrast(starts, step_counts):
        cases, losses = [predict(*case) for case in itertools.product(starts, range(6), step_counts)], []
        for predicted, observed, is_valid in cases:
            total = sum(math.exp(-measure_distance(predicted, other)) for _, other, _ in cases)
            losses.append((measure_distance(predicted, observed) + math.log(total)) * is_valid)
        return np.mean(losses)

    error = compute_error(range(7), [1]) + compute_error([0, 2], [2, 3, 4, 5])
    contrast = compute_contrast([0, 2, 4, 6], [1]) + compute_contrast([0, 2], [2, 5])
    assert terms["prediction"].item() == pytest.approx(latent.PREDICTION_WEIGHT * error, rel=1e-3)
    assert terms["contrast"].item() == pytest.approx(contrast / 2, rel=1e-3)


def test_the_modes_learn_two_outcomes_and_their_probabilities():
    th.manual_seed(0)
    dynamics, inputs = Dynamics(1, 1, 1, 4, Layers(16, "silu", False)), (th.ones(1000, 1), th.ones(1000, 1))
    optimizer = th.optim.Adam(dynamics.parameters(), 1e-2)
    for _ in range(300):
        outcomes = th.where(th.rand(1000, 1) < 0.7, 1.0, -1.0)
        predicted, loss = dynamics(*inputs, False, Outcome(outcomes, th.zeros(1000, dtype=th.bool)))
        optimizer.zero_grad()
        ((predicted - outcomes).abs().mean() + loss.mean()).backward()
        optimizer.step()
    samples = dynamics(*inputs, True)[0]
    assert [((samples - value).abs() < 0.2).float().mean().item() for value in (1, -1)] == pytest.approx(
        [0.7, 0.3], abs=0.06
    )


def test_each_option_replaces_only_its_own_choice():
    varied = MultiCategorical((2, 2)).vary_options(th.tensor([[1.0, 0, 0, 1]]))
    assert varied[:, 0].tolist() == [[1, 0, 0, 1], [0, 1, 0, 1], [1, 0, 1, 0], [1, 0, 0, 1]]


def test_the_expansion_option_by_option():
    model, batch = make_model_and_batch(spaces.Discrete(3))
    agent, changes = model.policy.agent, {"horizon": 1, "imagination_starts": 0, "curious_fraction": 0}
    settings = model._get_settings() | changes
    world, networks, gamma = agent.world, agent.actor_critic, settings["gamma"]
    starts, actor_losses, critic_losses = sample_starts(world, world.infer_states(batch, {}), batch, settings), [], []

    def compute_value(following, goal):
        match = 1 / (1 + ((following[:12] - goal) @ world.metric).square().sum() + 1e-4) - 1
        value = networks.target(world.build_policy_input(following, following[:12], goal))[0].clamp(latent.MIN_VALUE, 0)
        terminated = world.predict_termination(following)
        return (1 - gamma) * match + gamma * ((1 - terminated) * value + terminated * 1.2 * match)

    for state, goal, is_terminal in zip(starts.states, starts.preferences.goals, starts.terminal, strict=True):
        values = []
        for action in th.eye(3):
            outcomes, chances = world.imagine_outcomes(state, action)
            assert th.equal(outcomes[0, :12], state[:12])  # the first outcome is that nothing changes
            th.testing.assert_close(outcomes[chances.argmax()], world.imagine(state, action, sample=False))
            values.append(chances @ th.stack([compute_value(following, goal) for following in outcomes]))
        inputs, values = world.build_policy_input(state, state[:12], goal), th.stack(values)
        logits = networks.actor(inputs)
        actor_losses.append(-(values / settings["ent_coef"]).softmax(0) @ logits.log_softmax(0) * ~is_terminal)
        critic_losses.append((networks.critic(inputs)[0] - (2 * logits).softmax(0) @ values) ** 2 / 2 * ~is_terminal)
    expected = th.stack(actor_losses).mean(), th.stack(critic_losses).mean()
    th.testing.assert_close(compute_expansion_losses(agent, starts, settings)[:2], expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(shape):
    left, _, right = th.linalg.svd(matrix := th.randn(shape), full_matrices=False)
    core = left.T @ orthogonalise(matrix) @ right.T
    assert ((core.diagonal() - 1).abs() < 0.35).all() and (core - core.diagonal().diag()).abs().max() < 1e-3
