"""The whole update: against slow versions of the equations, and each fast path against the plain one."""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    IMAGE,
    VARIANTS,
    VECTOR,
    has_same_weights,
    make_goal_env,
    make_rssm_agent,
    make_small_agent,
    sample_batch,
)
from torch import distributions as D
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_caif import load_hyperparams
from sb3_caif.data.observations import select_rows
from sb3_caif.data.sampling import Sampling
from sb3_caif.models.base import Preferences
from sb3_caif.models.learner import Learner
from sb3_caif.networks.precision import uses_bfloat16

GRID = "caif/MiniGrid-Empty-6x6-v0"
CASES = [("default", "discrete"), ("default", "continuous"), ("paper", "continuous")]
needs_gpu = pytest.mark.skipif(not th.cuda.is_available(), reason="no GPU")


class HostReads(TorchDispatchMode):
    """Notes each operation that would make the host wait for a GPU: it reads a value, or its shape depends on one."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        by_position = operation is th.ops.aten.index.Tensor and all(index.dtype == th.int64 for index in args[1])
        if {th.Tag.data_dependent_output, th.Tag.dynamic_output_shape} & set(operation.tags) and not by_position:
            self.seen.append(operation)
        return operation(*args, **kwargs or {})


def make_model_and_batch(preset, actions, variant="caif_rssm", **sampling):
    """An agent after a few updates, its settings in float32, and a batch."""
    continuous = make_goal_env(spaces.Box(0, 255, (64, 64, 3), np.uint8), action_space=spaces.Box(-1, 1, (2,)))
    agent = VARIANTS[variant]
    keywords = load_hyperparams(agent.algorithm_name, GRID, preset) | {
        "gradient_steps": 0,
        "batch_size": 4,
        "horizon": 4,
    }
    if variant == "caif_rssm" and preset == "default":
        keywords["policy_kwargs"] = {"world_model": "rssm"}
    model = agent(env=gym.make(GRID) if actions == "discrete" else continuous, seed=0, **keywords).learn(200)
    model.world_head_start, model.precision, model.imagination_starts = 0, "float32", 16
    model.train(3)
    shape = Sampling(
        12,
        max(8, model.sequence_length * (variant == "caif")),
        0.25,
        7 * model.policy.agent.world.uses_future,
        **sampling,
    )
    return model, model._get_settings(), sample_batch(model, shape)


def compute_terms_and_gradients(model, batch, settings):
    th.manual_seed(0)
    learner = Learner(copy.deepcopy(model.policy.agent), None, settings)
    learner.optimizer.zero_grad()
    terms, groups = learner.compute_gradients(batch), learner.agent.get_parameter_groups().values()
    return terms, [th.cat([weight.grad.flatten() for weight in group if weight.grad is not None]) for group in groups]


def copy_each_frame(batch):
    """The same batch with a separate copy of the frame, of the future frame and of the goal for every step."""
    index = th.stack([batch.frame, batch.future, batch.goal])
    frame, future, goal = th.arange(index.numel()).view_as(index)
    return batch._replace(frames=select_rows(batch.frames, index.flatten()), frame=frame, future=future, goal=goal)


def test_equation_8_step_by_step():
    model, settings, batch = make_model_and_batch("paper", "continuous")
    world, dynamics = model.policy.agent.world, model.policy.agent.world.dynamics
    th.manual_seed(0)
    terms = world.compute_losses(batch, settings)[1]

    def normal(output):
        return D.Normal(output[:, :30], F.softplus(output[:, 30:]) + 0.1)

    th.manual_seed(0)
    recurrent, stochastic, states, frames, divergences = th.zeros(12, 200), th.zeros(12, 30), [], [], []
    for t in range(8):
        features = (
            world.encoder.parts[0].convolutions(batch.frames["observation"][batch.frame[t]] / 255 - 0.5).flatten(1)
        )
        recurrent, stochastic, action = (
            th.where(batch.first[t, :, None], 0, x) for x in (recurrent, stochastic, batch.action[t])
        )
        recurrent = dynamics.cell(dynamics.input(th.cat([stochastic, action], 1)), recurrent)
        prior = normal(dynamics.prior(recurrent))
        weight = th.cat([dynamics.correction.weight, dynamics.evidence.weight], 1)
        hidden = F.linear(th.cat([recurrent, prior.rsample(), features], 1), weight, dynamics.correction.bias)
        posterior = normal(dynamics.posterior(hidden))
        stochastic = posterior.rsample()
        divergences.append(D.kl_divergence(posterior, prior).sum(1))
        states.append(world.representation.state_head(th.cat([recurrent, stochastic], 1)))
        frames.append(world.representation.frame_head(features))
    contrast, kl = F.cross_entropy(th.cat(states) @ th.cat(frames).T, th.arange(96)), th.cat(divergences).mean()
    th.testing.assert_close(terms["complexity"], kl, rtol=1e-4, atol=1e-5)
    th.testing.assert_close(terms["free_energy"], contrast + max(kl, 3), rtol=1e-4, atol=1e-5)


def test_only_equation_8_trains_the_papers_dynamics():
    model, settings, batch = make_model_and_batch("paper", "continuous")
    world = model.policy.agent.world
    loss, terms, _ = world.compute_losses(batch, settings)
    shared = [*world.dynamics.parameters(), *world.encoder.parameters()]
    th.testing.assert_close(*(th.autograd.grad(one, shared, retain_graph=True) for one in (loss, terms["free_energy"])))


def test_equation_10_state_by_state():
    utility = make_small_agent(policy_kwargs={"utility": "paper", "contrast_size": 5}).policy.agent.world.utility
    states, goals, others = th.rand(2, 3, 5) * 2 - 1, th.rand(3, 5) * 2 - 1, th.rand(7, 5) * 2 - 1
    got = sum(utility.score(states, Preferences(goals, others, None, None)).values())
    for step, n in np.ndindex(2, 3):
        scores = [float(states[step, n] @ frame) / 5 for frame in (goals[n], *others)]
        assert got[step, n] == pytest.approx(scores[0] - math.log(np.mean(np.exp(scores))), abs=1e-5)


def test_foresight_sequence_by_sequence(monkeypatch):
    monkeypatch.setattr(th, "randn", lambda shape, **_: th.zeros(shape))  # every sample is then its mean
    model, settings, batch = make_model_and_batch("default", "continuous")
    world, errors = model.policy.agent.world, []
    _, terms, inference = world.compute_losses(batch, settings | {"foresight_weight": 10})
    embedded = world.utility.frame_head(world.encoder(batch.frames))
    for column, belief in enumerate(inference.states.view(8, 12, -1)[2]):
        state = world.dynamics.split(belief[None])
        for step in range(3, 8):
            if batch.first[step, column]:
                break
            state = world.dynamics.imagine(state, batch.action[step, column][None])
            errors.append(th.dist(world.utility.state_head(state.flatten())[0], embedded[batch.frame[step, column]]))
    assert 0 < len(errors) < 5 * 12
    th.testing.assert_close(terms["foresight"], 10 * sum(errors) / (5 * 12), rtol=1e-4, atol=0)


def test_the_temporal_losses_pair_by_pair():
    model, settings, batch = make_model_and_batch("default", "discrete")
    utility, states, frames = (
        model.policy.agent.world.utility,
        th.randn(8, 12, 144),
        th.randn(len(batch.frames["observation"]), 16),
    )
    got = utility.compute_losses(states, frames, batch, settings | {"continuity_weight": 2})
    anchors, futures = utility.state_head(states).flatten(0, 1), batch.future.flatten()
    classes, labels = futures.unique(return_inverse=True)
    scores = -(anchors[:, None] - frames[classes]).norm(dim=-1)
    both_ways = F.cross_entropy(scores, labels) + F.cross_entropy(scores[:, labels].T, th.arange(96))
    th.testing.assert_close(got["temporal_contrast"], both_ways / 2, rtol=1e-3, atol=0)
    errors = []
    for t, b in np.ndindex(2, 12):
        start, end = frames[batch.frame[t, b]], frames[batch.frame[t + 6, b]]
        error = (
            (utility.inverse_dynamics(th.cat([start, end - start])) - batch.action[t + 1 : t + 7, b].mean(0))
            .square()
            .sum()
        )
        errors.append(0 * error if batch.first[t + 1 : t + 7, b].any() else error)
    steps = [(frames[batch.frame[t + 1, b]] - frames[batch.frame[t, b]]).norm() for t, b in np.ndindex(7, 12)]
    leaps = [max(step - 0.5, 0) ** 2 * ~first for step, first in zip(steps, batch.first[1:].flatten(), strict=True)]
    th.testing.assert_close(got["continuity"], 2 * sum(leaps) / len(leaps))
    th.testing.assert_close(got["action_recall"], 30 * th.stack(errors).mean())


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_reconstruction_is_a_gaussian_log_likelihood(preset):
    model, settings, batch = make_model_and_batch(preset, "continuous", "dreamer")
    world = model.policy.agent.world
    _, terms, inference = world.compute_losses(batch, settings)
    frames = (batch.frames["observation"][batch.frame.flatten()] - world.encoder.parts[0].mean) * world.encoder.parts[
        0
    ].scale
    std = 1.0 if preset == "paper" else math.sqrt(3 * 64 * 64 / 100)
    likelihood = D.Normal(world.representation.decoders[0](inference.states.flatten(0, 1)), std)
    surprise = (likelihood.log_prob(likelihood.mean) - likelihood.log_prob(frames)).sum((1, 2, 3)).mean()
    th.testing.assert_close(terms["reconstruction"], surprise, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("preset", "scale"), [("default", lambda r: r / (7 / 8)), ("paper", th.sign)])
def test_the_reward_head_learns_the_reward_for_arriving_and_skips_first_frames(preset, scale):
    model, settings, batch = make_model_and_batch(preset, "continuous", "contrastive_dreamer")
    _, terms, inference = model.policy.agent.world.compute_losses(batch, settings)
    goals = Preferences(inference.embeddings[batch.goal.flatten()], None, None, None)
    predicted = model.policy.agent.world.score(inference.states.flatten(0, 1)[None], goals)["reward"][0]
    rewards = batch.reward.flatten()
    assert th.equal(batch.reward == 0, ~batch.has_action) and th.equal(batch.reward == 7 / 8, batch.terminal)
    errors = [(guess - scale(reward)) ** 2 / 2 for guess, reward in zip(predicted, rewards, strict=True) if reward]
    th.testing.assert_close(terms["reward"], settings["reward_weight"] * sum(errors) / len(rewards))


def test_imagination_trains_neither_the_world_model_nor_across_losses():
    model, settings, batch = make_model_and_batch("default", "continuous")
    first = compute_terms_and_gradients(model, batch, settings)[1]
    second = compute_terms_and_gradients(model, batch, settings | {"ent_coef": 5.0})[1]
    third = compute_terms_and_gradients(model, batch, settings | {"gamma": 0.5})[1]
    assert [th.equal(*pair) for pair in zip(first, second, strict=True)] == [True, False, True]
    assert [th.equal(*pair) for pair in zip(first, third, strict=True)] == [True, False, False]


def test_the_world_model_has_a_head_start():
    model = make_rssm_agent(world_head_start=3, gradient_steps=0).learn(16)
    agent, before = model.policy.agent, copy.deepcopy(model.policy.agent)
    model.train(3)
    assert has_same_weights(agent.actor_critic.state_dict(), before.actor_critic.state_dict())
    assert not th.equal(agent.world.dynamics.cell.weight_hh, before.world.dynamics.cell.weight_hh)
    model.train(1)
    assert not th.equal(agent.actor_critic.actor[0].weight, before.actor_critic.actor[0].weight)


def test_the_target_network_is_copied_on_its_interval():
    model = make_rssm_agent(tau=1, target_update_interval=3, gradient_steps=0).learn(16)
    behaviour, copied = model.policy.agent.actor_critic, []
    for _ in range(6):
        model.train(1)
        copied.append(th.equal(behaviour.target[0].weight, behaviour.critic[0].weight))
    assert copied == [False, False, True] * 2


@pytest.mark.parametrize(("preset", "actions"), CASES)
def test_an_update_never_reads_a_value_on_the_host(variant, preset, actions):
    model, _, batch = make_model_and_batch(preset, actions, variant, static_shapes=True)
    assert len(batch.frames["observation"]) == 3 * batch.frame.numel()
    with HostReads() as watch:
        terms = model._learner.update(batch)
        assert watch.seen == []
        terms["past/free_energy"].item()
        assert watch.seen  # the watch does notice one


def test_bfloat16_is_chosen_only_where_the_cpu_has_it(monkeypatch):
    for capabilities, expected in [({"avx2": True}, False), ({"avx512_bf16": True}, True), ({"amx_bf16": True}, True)]:
        monkeypatch.setattr(th.cpu, "get_capabilities", capabilities.copy)
        assert uses_bfloat16("auto", th.device("cpu")) == expected
        assert not uses_bfloat16("auto", th.device("cuda")) and not uses_bfloat16("float32", th.device("cpu"))


def test_equation_4_state_by_state():
    model, _, batch = make_model_and_batch("paper", "continuous", "likelihood_aif")
    world, states, goals = model.policy.agent.world, th.randn(2, 3, 230), batch.frame[0, :3]
    dynamics, utility = world.dynamics, world.utility
    utility.gain_std.zero_()
    terms, gains = utility.score(states, Preferences(None, None, batch.frames, goals)), th.zeros(2, 3)
    for step, n in np.ndindex(2, 3):
        state = states[step, n, None]
        decoded = world.representation.decoders[0](state)
        extrinsic = D.Laplace(batch.frames["observation"][goals[n]] / 255 - 0.5, 1).log_prob(decoded).mean()
        th.testing.assert_close(terms["goal_match"][step, n], extrinsic)
        hidden = dynamics.correction(state) + dynamics.evidence(world.encoder.parts[0].convolutions(decoded).flatten(1))
        posterior, prior = (
            D.Normal(output[:, :30], F.softplus(output[:, 30:]) + 0.1)
            for output in (dynamics.posterior(hidden), dynamics.prior(state[:, :200]))
        )
        gains[step, n] = D.kl_divergence(posterior, prior).mean()
    th.testing.assert_close(terms["information_gain"], 1e-3 * gains / gains.std(correction=0), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("preset", "actions"), CASES)
def test_shared_frames_padding_and_bfloat16_match_the_plain_update(variant, preset, actions):
    model, settings, batch = make_model_and_batch(preset, actions, variant)
    padded = sample_batch(
        model, Sampling(12, len(batch.frame), 0.25, 7 * model.policy.agent.world.uses_future, static_shapes=True)
    )
    expected_terms, expected_gradients = compute_terms_and_gradients(model, copy_each_frame(batch), settings)
    # In bfloat16 a near tie can flip a sampled discrete action, which changes that whole trajectory.
    reduced = [("bfloat16", batch, 0.03)] if variant != "caif" and preset == "default" else []
    for precision, one, tolerance in (("float32", batch, 1e-3), ("float32", padded, 1e-3), *reduced):
        terms, gradients = compute_terms_and_gradients(model, one, settings | {"precision": precision})
        th.testing.assert_close(terms, expected_terms, rtol=tolerance, atol=tolerance / 3)
        for actual, expected in zip(gradients, expected_gradients, strict=True):
            assert (actual - expected).norm() <= 5 * tolerance * expected.norm()


@needs_gpu
@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
def test_a_captured_update_matches_an_eager_one_and_loads_on_a_cpu(agent, make_agent, space, action_space, tmp_path):
    env, models = make_goal_env(space, action_space=action_space), []
    for is_captured in (False, True):
        models.append(make_agent(env, device="cuda", cuda_graph=is_captured, gradient_steps=0).learn(64))
        models[-1].train(10)
    assert models[1]._n_updates == 10
    eager, captured = (model.logger.name_to_value["past/free_energy"] for model in models)
    assert captured == pytest.approx(eager, rel=1e-2)
    models[1].save(tmp_path / "agent")
    loaded, observation = agent.load(tmp_path / "agent", env, device="cpu"), env.reset()[0]
    beliefs = [model.predict(observation, deterministic=True)[1][0] for model in (loaded, models[1])]
    np.testing.assert_allclose(*beliefs, atol=1e-2)
    loaded.learn(64).train(1)
    models[1].gradient_steps = 2
    assert models[1].learn(64)._n_updates == 18
