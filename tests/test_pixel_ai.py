"""Pixel-AI: its mathematics, its perception, its SB3 behaviour, and the arm."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from helpers import copy_weights, has_same_weights, make_goal_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_caif import GoalImageWrapper, Perception, PixelAI, load_hyperparams
from sb3_caif.pixel_ai import free_energy, published
from sb3_caif.pixel_ai.body import Body
from sb3_caif.pixel_ai.policy import PixelPolicy

ARM = "caif/Arm-Pose-v0"
TINY = {"learning_starts": 64, "batch_size": 4, "updates_per_step": 0.125, "seed": 0}


def spot(places):
    """A user's decoder: a spot at (row, column) of a 24x32 grey picture. A third number has no effect."""
    rows, columns = th.meshgrid(th.arange(24.0), th.arange(32.0), indexing="ij")
    return (-((rows - places[:, 0, None, None]) ** 2 + (columns - places[:, 1, None, None]) ** 2) / 8).exp()[:, None]


@pytest.fixture(scope="module")
def trained():
    with gym.make(ARM) as env:
        return PixelAI("CnnPolicy", env, seed=0).learn(5000)


def test_the_fit_is_the_gradient_and_gauss_newton_matrix_of_the_energy():
    perception = Perception(spot, [4, 4], [20, 28])
    pose, picture = th.tensor([[0.1, -0.2]]), spot(th.tensor([[12.0, 14.5]]))
    fit, limit = free_energy.fit(perception.decode, pose, picture, th.zeros(1), 0.15), 0.15**2

    def energy(one):
        squares = (picture - perception.decode(one)).square()
        return (limit * squares / (limit + squares)).sum() / 2

    jacobian = th.autograd.functional.jacobian(perception.decode, pose).reshape(-1, 2)
    weights = (limit / (limit + (picture - perception.decode(pose)).square())).square().flatten()
    th.testing.assert_close(fit.energy[0], energy(pose))
    th.testing.assert_close(fit.pull, -th.autograd.functional.jacobian(energy, pose), rtol=0.05, atol=0.02)
    th.testing.assert_close(fit.curvature[0], jacobian.T @ th.diag(weights) @ jacobian, rtol=0.05, atol=0.3)


def test_the_published_rule_step_by_step():
    perception, body = Perception(spot, [4, 4], [20, 28]), Body(2, 2)
    body.inverse.copy_(th.eye(2))
    pose, velocity = th.tensor([[0.1, -0.2]]), th.tensor([[0.01, 0.6]])
    seen, goal = ((spot(th.tensor([place])) * 255).round().byte() for place in ([12.0, 14.5], [14.0, 12]))
    jacobian = th.autograd.functional.jacobian(perception.decode, pose).reshape(-1, 2)
    error, attraction = ((picture / 255 - perception.decode(pose)).flatten() @ jacobian for picture in (seen, goal))
    reach = th.tensor([8, 12])
    th.testing.assert_close(next(published.perceive(perception, seen / 255, pose, 2)), pose + 0.1 * error / 2e4 / reach)
    action, memory = published.PublishedController(perception, body, 2).step(seen, goal, [pose, velocity], None)
    expected = (velocity - 0.065**2 * error / 200).clamp(max=np.radians(2) / 0.065)
    th.testing.assert_close(
        memory[0] - pose, 0.065 * (1e-3 * error / 200 + 5e-5 * attraction)[None] / reach, atol=1e-7, rtol=0
    )
    th.testing.assert_close([memory[1], action], [expected, 0.065 * expected / reach])


def test_perception_works_on_a_users_decoder_and_its_uncertainty_is_calibrated():
    rng, perception = np.random.default_rng(0), Perception(spot, [4, 4, -1], [20, 28, 1])
    truth = rng.uniform([4, 4], [20, 28], (60, 2))
    images = spot(th.tensor(truth, dtype=th.float32))[:, 0].numpy() + rng.normal(0, 0.05, (60, 24, 32))
    belief = perception(images)
    errors = belief.mean[:, :2] - truth
    assert np.abs(errors).max() < 0.3 and 0.5 < (errors / belief.std[:, :2]).std() < 1.5
    assert (belief.std[:, 2] > 0.5).all()  # the picture cannot tell


def test_a_search_finds_what_descent_cannot_and_two_explanations_widen_the_belief():
    perception, image = Perception(spot, [4, 4], [20, 28]), spot(th.tensor([[18.0, 26.0]])).numpy()
    stuck, found = (perception(image, start=[5, 5], search=search) for search in (False, True))
    assert np.abs(stuck.mean - [18, 26]).max() > 10 and np.abs(found.mean - [18, 26]).max() < 0.01
    np.testing.assert_allclose(stuck.path[0], [[5, 5]])
    mirrored = Perception(lambda places: spot(places.abs()), [4, -28], [20, 28])
    assert mirrored(image).std[0, 1] > 10 > found.std.max() * 100


def test_perception_names_bad_input():
    perception, image = Perception(spot, [4, 4], [20, 28]), np.zeros((1, 24, 32))
    for call, cause in [
        (lambda: Perception(spot, [0, 0], [1, np.inf]), "finite limits"),
        (lambda: perception(image[0]), "single image in a list"),
        (lambda: perception(image + 255), "from 0 to 1"),
        (lambda: perception(image * np.nan), "from 0 to 1"),
        (lambda: perception(image, start=[1, 2, 3]), "start must"),
        (lambda: perception(image, search=False), "`start`"),
        (lambda: Perception(lambda places: spot(places)[:, 0], [0, 0], [1, 1])(image), "decoder must return"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def test_it_learns_to_perceive_and_to_reach(trained):
    with gym.make(ARM) as env:
        observations = [env.reset(seed=seed)[0] for seed in range(10)]
    belief = trained.perception([one["observation"] for one in observations])
    assert np.degrees(np.median(abs(belief.mean - [one["joints"] for one in observations]))) < 1.5
    env = make_vec_env(ARM, 4, seed=0)
    assert np.median(evaluate_policy(trained, env, 4, return_episode_rewards=True)[0]) > 100
    env.close()


def test_joint_readings_after_the_first_step_do_not_affect_the_actions(trained):
    def actions(readings):
        with gym.make(ARM) as env:
            observation, state, taken = env.reset(seed=1)[0], None, []
            for _ in range(15):
                action, state = trained.predict(observation, state)
                observation = readings(env.step(action)[0])
                taken.append(action)
        return taken

    np.testing.assert_array_equal(actions(dict), actions(lambda seen: seen | {"joints": np.full(4, np.nan)}))


def test_it_finds_its_arm_after_a_shove_and_follows_a_new_goal(trained):
    with gym.make(ARM) as env:
        arm, state = env.unwrapped, None
        other = env.reset(seed=3)[0]
        observation = env.reset(seed=2)[0]
        for step in range(100):
            if step == 5:
                arm.physics.data.qpos[:] = arm.goal_pose
            action, state = trained.predict(
                observation | ({"desired_goal": other["observation"]} if step > 9 else {}), state
            )
            observation = env.step(action)[0]
    assert np.degrees(abs(observation["joints"] - other["joints"])).mean() < 3


def test_a_joint_that_rests_at_its_limit_does_not_stop_the_others():
    body, actions = Body(1, 2), th.linspace(-1, 1, 20)[:, None]
    body.observe(actions, before := th.tensor([[0.0, -1]]).expand(20, 2), before + actions * th.tensor([0.1, 0]))
    th.testing.assert_close(body.effect, th.tensor([[0.1, 0]]))


def test_actions_need_no_particular_unit_or_order():
    mixing, body = th.tensor([[0, -0.02], [0.05, 0.01], [0, 0]]), Body(3, 2)
    actions = th.rand(50, 3, generator=th.Generator().manual_seed(0)) * 2 - 1
    body.observe(actions, th.zeros(50, 2), actions @ mixing)
    body.observe(th.ones(1, 3), th.ones(1, 2), th.ones(1, 2))  # against a limit
    near, far = body.command(th.tensor([[0.01, 0.01], [1, -1]])) @ mixing
    th.testing.assert_close(near, th.tensor([0.01, 0.01]))
    th.testing.assert_close(far[0], -far[1])


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_files_round_trip_and_resume_with_more_environments(preset, tmp_path):
    keywords = load_hyperparams("pixel_ai", ARM, preset) | TINY
    model, again = (PixelAI(env=ARM, **keywords).learn(96) for _ in range(2))
    assert has_same_weights(copy_weights(model), copy_weights(again))
    model.save(tmp_path / "agent")
    model.policy.save(tmp_path / "policy")
    model.save_replay_buffer(tmp_path / "replay")
    loaded, observation = PixelAI.load(tmp_path / "agent", make_vec_env(ARM, 2)), model.env.reset()
    for other in (loaded, PixelPolicy.load(tmp_path / "policy")):
        np.testing.assert_equal(model.predict(observation), other.predict(observation))
    loaded.load_replay_buffer(tmp_path / "replay")
    assert loaded.learn(32, reset_num_timesteps=False)._n_updates == model._n_updates + 4 == 10
    for one in (model, again, loaded):
        one.env.close()


def test_bad_set_ups_are_refused_by_cause():
    with gym.make(ARM) as env:
        unbounded = gym.Wrapper(env)
        unbounded.observation_space = spaces.Dict(
            {**env.observation_space, "joints": spaces.Box(-np.inf, np.inf, (4,))}
        )
        for bad, keywords, cause in [
            (make_goal_env(), {}, "needs the key 'joints'"),
            (env.unwrapped, {}, "has no goal"),
            (unbounded, {}, "joints' limits"),
            (gym.wrappers.RescaleAction(env, np.float32(0), np.float32(1)), {}, "symmetric"),
            (env, {"batchsize": 2}, "Did you mean 'batch_size'"),
            (env, {"policy_kwargs": {"rule": "best"}}, "rule must be"),
        ]:
            with pytest.raises(ValueError, match=cause):
                PixelAI("CnnPolicy", bad, **keywords)
        with pytest.raises(ValueError, match="far outside"):
            PixelAI("CnnPolicy", env).predict(env.reset()[0] | {"joints": np.full(4, 45.0)})
        with pytest.raises(ValueError, match=r"lacks the keys \[.angles.\]"):
            GoalImageWrapper(env.unwrapped, env.unwrapped.render_goal(), keep=["angles"])


@pytest.mark.parametrize("level", [1, 2, 3])
def test_the_arms_levels_limits_and_success(level):
    with gym.make(ARM, level=level) as env:
        check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)
        gaps = np.degrees([abs(env.reset(seed=seed)[0]["joints"] - env.unwrapped.goal_pose) for seed in range(20)])
        if level < 3:
            assert (((gaps > 4.99) & (gaps < 10.01)).sum(1) == (1, 4)[level - 1]).all() and gaps.max() < 10.01
        else:
            assert np.median(gaps) > 15
        observation = env.reset(seed=0)[0]
        for steps in itertools.count(1):  # noqa: B007
            wanted = (env.unwrapped.goal_pose - observation["joints"]) / np.radians(4)
            observation, reward, _, truncated, info = env.step(wanted.clip(-1, 1))
            if truncated:
                break
        assert (steps, reward, info["is_success"]) == (200, 1, True)
        assert np.abs(observation["observation"] - observation["desired_goal"].astype(int)).mean() < 0.01
        for _ in range(120):
            env.step(np.ones(4))
        np.testing.assert_allclose(env.unwrapped.physics.data.qpos, env.observation_space["joints"].high, atol=0.01)
