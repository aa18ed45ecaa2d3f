"""Goals given after training, several goals, no goal, retargeting and curiosity."""

import math
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    IMAGE,
    NARROW,
    VECTOR,
    Noise,
    copy_weights,
    has_same_weights,
    make_goal_env,
    make_rssm_agent,
    make_small_agent,
    sample_batch,
)
from PIL import Image
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_caif import AnyOf, ContrastiveAIF, GoalImageWrapper, GoalVectorWrapper, PixelAI
from sb3_caif.agents.policy import MlpPolicy
from sb3_caif.analysis import record_episode
from sb3_caif.data.sampling import Sampling
from sb3_caif.models.imagination import sample_hindsight_goals
from sb3_caif.networks.losses import compute_information_gain
from sb3_caif.sb3.schedule import ExplorationSchedule, PracticeSchedule

DARK, GREY, LIGHT = (np.full(IMAGE.shape, level, np.uint8) for level in (10, 100, 200))
QUICK = {
    "learning_starts": 400,
    "batch_size": 16,
    "horizon": 3,
    "imagination_starts": 64,
    "gamma": 0.7,
    "future_steps": 1.5,
    "alignment_weight": 10,
    "learning_rate": 5e-3,
    "behaviour_learning_rate": 3e-3,
    "updates_per_step": 1,
    "precision": "float32",
    "policy_kwargs": {"world_model": "rssm", "width": 48, "recurrent_size": 32, "stochastic_size": 8},
    "seed": 0,
}


class Corridor(gym.Env):
    """Step left, stay, or step right, from the middle of seven cells. The observation is one-hot."""

    observation_space, action_space, cells = spaces.Box(0, 1, (7,)), spaces.Discrete(3), np.eye(7, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.time = (options or {}).get("at", 3), 0
        return self.cells[self.at], {}

    def step(self, action):
        self.at, self.time = int(np.clip(self.at + action - 1, 0, 6)), self.time + 1
        return self.cells[self.at], 0.0, False, self.time == 25, {}


def find_final_cell(model, *cells, start=3):
    env = GoalVectorWrapper(Corridor(), AnyOf(*Corridor.cells[list(cells)]))
    observation, state = env.reset(options={"at": start})[0], None
    for _ in range(8):
        action, state = model.predict(observation, state, deterministic=True)
        observation = env.step(action)[0]
    return env.unwrapped.at


def train_agent(goal, model_name="latent", **keywords):
    settings = (
        QUICK if model_name == "rssm" else {"seed": 0, "learning_starts": 400, "updates_per_step": 1.25, "gamma": 0.8}
    )
    return ContrastiveAIF("MlpPolicy", GoalVectorWrapper(Corridor(), goal), **settings | keywords).learn(800)


@pytest.mark.parametrize("model_name", ["latent", "rssm"])
def test_an_agent_that_had_no_goal_goes_to_any_and_to_the_nearer_of_two(model_name, tmp_path):
    train_agent(None, model_name).save(tmp_path / "agent")
    model = ContrastiveAIF.load(tmp_path / "agent")
    assert [find_final_cell(model, cell) for cell in range(7)] == list(range(7))
    assert [find_final_cell(model, 0, 6, start=start) for start in (1, 5)] == [0, 6]
    assert [find_final_cell(model, 6, 0, start=start) for start in (1, 5)] == [0, 6]


def test_hindsight_is_what_gives_an_agent_with_one_goal_the_others():
    model = train_agent(Corridor.cells[6], hindsight_fraction=0.7)
    assert [find_final_cell(model, cell) for cell in (0, 2, 6)] == [0, 2, 6]


def test_retargeting_teaches_a_new_goal_from_replay_and_changes_only_the_behaviour():
    model = train_agent(Corridor.cells[6], hindsight_fraction=0)
    assert (find_final_cell(model, 6), find_final_cell(model, 1) == 1) == (6, False)
    before, steps = copy_weights(model), (model.num_timesteps, model.replay_buffer.steps)
    model.retarget(Corridor.cells[1].tolist(), 400)
    assert find_final_cell(model, 1) == 1 and steps == (model.num_timesteps, model.replay_buffer.steps)
    assert all(th.equal(old, copy_weights(model)[name]) for name, old in before.items() if ".world." in name)


def test_retargeting_takes_a_picture_in_any_form_and_refuses_bad_input(tmp_path):
    model = make_small_agent()
    with pytest.raises(ValueError, match="trained world model"):
        model.retarget(GREY)
    model.learn(32).save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "replay")
    Image.fromarray(GREY).resize((64, 64)).save(tmp_path / "goal.png")
    results = []
    for goal in (GREY, tmp_path / "goal.png", [GREY], AnyOf(GREY), LIGHT):
        loaded = ContrastiveAIF.load(tmp_path / "agent")
        with pytest.raises(ValueError, match="load_replay_buffer"):
            loaded.retarget(goal)
        loaded.load_replay_buffer(tmp_path / "replay")
        results.append(copy_weights(loaded.retarget(goal, 2)))
    assert [has_same_weights(results[0], result) for result in results] == [True, True, True, True, False]
    for arguments, message in (((None,), "needs a goal"), ((GREY, 0), "updates"), ((GREY[:10],), "aspect ratio")):
        with pytest.raises(ValueError, match=message):
            model.retarget(*arguments)
    with pytest.raises(ValueError, match="goal_conditioned"):
        make_small_agent(policy_kwargs=NARROW | {"goal_conditioned": False}).learn(32).retarget(GREY)


@pytest.mark.parametrize("goal", [None, AnyOf(DARK, [GREY, LIGHT], lambda env: GREY)], ids=["none", "any of"])
def test_every_agent_trains_and_loads_with_several_goals_or_none(make_agent, agent, goal, tmp_path):
    check_env(GoalImageWrapper(Noise(), goal), warn=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = make_agent(DummyVecEnv([lambda: GoalImageWrapper(Noise(), goal)] * 2)).learn(64)
        model.save(tmp_path / "agent")
        assert agent.load(tmp_path / "agent", make_goal_env()).learn(32)._n_updates > model._n_updates > 0


def test_the_wrapper_shows_every_alternative_and_whether_there_is_a_goal():
    env = GoalImageWrapper(Noise(), AnyOf(DARK, GREY, LIGHT))

    def levels():
        return [part.flat[0] for key, part in env.reset()[0].items() if key != "observation"]

    assert list(env.reset()[0]) == ["observation", "desired_goal", "desired_goal_2", "desired_goal_3"]
    assert levels() == [10, 100, 200]
    env.set_goal(GREY)
    for unfit in (None, AnyOf(*[DARK] * 4)):
        with pytest.raises(ValueError, match="Build another"):
            env.set_goal(unfit)
    assert levels() == [100, 100, 100]
    env = GoalImageWrapper(Noise(), None)
    assert levels() == [0, 0]
    env.set_goal(LIGHT)
    assert levels() == [200, 1]
    for goals in ((), (None,), (AnyOf(DARK),), ([DARK, GREY],)):
        with pytest.raises(ValueError, match="AnyOf takes"):
            AnyOf(*goals)


def test_replay_gets_every_alternative_and_only_seen_frames_for_practice():
    def goals_and_frames(goal):
        replay = make_small_agent(GoalImageWrapper(Noise(), goal), gradient_steps=0).learn(320).replay_buffer
        return ({replay.pool[slot] for slot in replay.columns[name][: replay.size()]} for name in ("goal", "frame"))

    assert next(goals_and_frames(AnyOf(DARK, LIGHT))) == {DARK.tobytes(), LIGHT.tobytes()}
    goals, frames = goals_and_frames(None)
    assert len(goals) > 2 and goals < frames


@pytest.mark.parametrize(("variant", "keywords"), [("caif", {}), ("caif_rssm", {"curious_fraction": 0.2})])
def test_a_batch_acts_as_its_rows_do_whatever_their_goals(make_agent, keywords):
    model, rng = make_agent(make_goal_env(VECTOR, action_space=VECTOR), **keywords).learn(32), np.random.default_rng(0)
    batch = {key: rng.uniform(-1, 1, (8, 3)) for key in ("observation", "desired_goal", "desired_goal_2")}
    batch["has_goal"] = np.arange(8)[:, None] % 4 > 0
    batch["desired_goal"] *= batch["has_goal"]
    together = model.predict(batch, deterministic=True)[0]
    for row, action in enumerate(together):
        one = {key: part[row] for key, part in batch.items()}
        np.testing.assert_allclose(model.predict(one, None, [True], True)[0], action, atol=1e-5)
        singles = [{"observation": one["observation"], "desired_goal": one[key]} for key in list(batch)[1:3]]
        pursues_one = any(np.allclose(model.predict(obs, None, [True], True)[0], action, atol=1e-5) for obs in singles)
        assert pursues_one == one["has_goal"][0]


def test_an_agent_without_curiosity_refuses_to_act_on_no_goal():
    env = GoalImageWrapper(Noise(), None)
    with pytest.raises(ValueError, match="set a goal"):
        make_small_agent(env, variant="likelihood_aif").predict(env.reset()[0])


def test_information_gain_state_by_state():
    th.manual_seed(0)
    states, frames = th.randn(5, 3) * th.tensor([0.1, 1, 2, 4, 100])[:, None], th.randn(7, 3)
    expected = [-math.log(sum(math.exp(-math.dist(s, f)) for f in frames) / 7 + math.exp(-6)) for s in states]
    th.testing.assert_close(compute_information_gain(states, frames, 6), th.tensor(expected), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("world_model", "keywords"), [("latent", {}), ("rssm", {"curious_fraction": 0.5})])
def test_a_curious_agent_leaves_the_place_that_replay_is_full_of(world_model, keywords):
    model = train_agent(Corridor.cells[0], world_model, **keywords)
    env, state, visited = GoalVectorWrapper(Corridor(), None), None, []
    observation = env.reset(options={"at": 0})[0]
    for _ in range(10):
        action, state = model.predict(observation, state, deterministic=True)
        observation = env.step(action)[0]
        visited.append(env.unwrapped.at)
    assert find_final_cell(model, 0) == 0 and 0 not in visited[2:]


def test_hindsight_goals_are_replayed_frames_in_the_stated_shares():
    model = make_small_agent(make_goal_env(VECTOR, length=500), gradient_steps=0).learn(2000)
    batch = sample_batch(model, Sampling(500, 8, 0, 7))
    goals = sample_hindsight_goals(batch, 8, 0.5).view_as(batch.goal)
    kept, future = goals == batch.goal, goals == batch.future
    assert kept.float().mean() == pytest.approx(0.5, abs=0.03) and future.float().mean() == pytest.approx(
        0.15, abs=0.03
    )
    assert th.isin(goals[~kept & ~future], batch.frame).all()


def test_retargeting_trains_after_a_schedule_has_run_out():
    model = make_small_agent(behaviour_learning_rate=lambda progress: 1e-3 * progress).learn(32)
    first_layer = model.policy.agent.actor_critic.actor[0].weight
    before = first_layer.clone()
    model.retarget(GREY, 1)
    assert not th.equal(before, first_layer)


@pytest.mark.parametrize(("space", "wrapper"), [(IMAGE, GoalImageWrapper), (VECTOR, GoalVectorWrapper)])
def test_a_second_wrapper_replaces_the_goal(space, wrapper):
    goal = np.ones(space.shape, space.dtype)
    observation = wrapper(wrapper(Noise(space), None), goal).reset(seed=0)[0]
    np.testing.assert_equal(observation, wrapper(Noise(space), goal).reset(seed=0)[0])


def test_a_missing_goal_is_never_taken_for_a_picture_nor_the_reverse():
    env = GoalImageWrapper(Noise(), None)
    assert record_episode(make_small_agent(), env).goal is None
    for mistake, message in (
        (lambda: make_small_agent().predict(env.reset()[0] | {"desired_goal": GREY}), "'has_goal' is 0"),
        (lambda: make_rssm_agent().predict(env.reset()[0]), "set a goal"),
        (lambda: make_small_agent(DummyVecEnv([make_goal_env, lambda: env])), "different keys"),
        (lambda: make_small_agent(env, policy_kwargs=NARROW | {"goal_conditioned": False}), "goal_conditioned"),
        (lambda: PixelAI("CnnPolicy", env), "not with None"),
        (lambda: make_small_agent(make_goal_env(VECTOR)).learn(32).retarget([50, 0, 0]), "not a finite element"),
    ):
        with pytest.raises(ValueError, match=message):
            mistake()


def test_both_learning_rates_fall_along_half_a_cosine_and_stay_there():
    model, rates = make_rssm_agent(annealing_updates=4, learning_rate=1e-3, gradient_steps=0).learn(16), []
    for _ in range(6):
        model.train(1)
        rates.append([group["lr"] for group in model.policy.optimizer.param_groups])
    factors = 0.15 + 0.85 * (1 + np.cos(np.pi * np.array([0, 1, 2, 3, 4, 4]) / 4)) / 2
    np.testing.assert_allclose(rates, np.outer(factors, [1e-3] * 3))


@pytest.mark.parametrize("goal", [None, GREY], ids=["none", "given"])
@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))], ids=["discrete", "continuous"])
def test_the_rssms_curiosity_is_a_default_only_with_continuous_actions_and_no_goal(action_space, goal, tmp_path):
    model = ContrastiveAIF("CnnPolicy", GoalImageWrapper(Noise(action_space=action_space), goal), policy_kwargs=NARROW)
    model.save(tmp_path / "agent")
    model.policy.save(tmp_path / "policy")
    policies = model.policy, ContrastiveAIF.load(tmp_path / "agent").policy, model.policy.load(tmp_path / "policy")
    assert [policy.curious for policy in policies] == [goal is None and isinstance(action_space, spaces.Box)] * 3


def test_retargeting_anneals_its_rate():
    model, rates = make_rssm_agent(behaviour_learning_rate=1e-3).learn(32), []
    model.policy.optimizer.register_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[1]["lr"]))
    model.retarget(GREY, 4)
    np.testing.assert_allclose(rates, 1e-3 * (0.15 + 0.85 * (1 + np.cos(np.pi * np.arange(4) / 4)) / 2))


def test_curiosity_can_be_turned_on_later():
    model = make_rssm_agent(GoalVectorWrapper(Corridor(), None), curious_fraction=0).learn(32)
    model.curious_fraction = 0.2
    env = GoalVectorWrapper(Corridor(), None)
    assert model.learn(32, reset_num_timesteps=False).predict(env.reset()[0])[0] in env.action_space


@pytest.mark.parametrize(
    ("is_discrete", "is_curious", "episode_steps", "expected"),
    [(True, True, 500, [60, 0]), (True, False, 500, [0, 60]), (True, True, 50, [0, 0]), (False, True, 50, [30, 30])],
)
def test_exploration_phases_in_two_periods(is_discrete, is_curious, episode_steps, expected):
    schedule, counts = ExplorationSchedule(1, is_discrete, np.random.default_rng(0)), []
    for step in range(1, 201):
        schedule.start_periods(0.3)
        counts.append(np.concatenate(schedule.get_exploring(is_curious)))
        schedule.advance(*[np.array([step % episode_steps == 0])] * 2)
    assert np.sum(counts, 0).tolist() == expected


@pytest.mark.parametrize(("fraction", "practising", "whole"), [(0.3, 0.3, 0.5), (0, 0, 1)])
def test_practice_periods_have_the_stated_shares(fraction, practising, whole):
    schedule = PracticeSchedule(4000, False, np.random.default_rng(0))
    assert schedule.start_periods(fraction).all()
    assert schedule.is_practising.mean() == pytest.approx(practising, abs=0.03)
    assert (schedule.policy_steps == schedule.period_steps).mean() == pytest.approx(whole, abs=0.03)


def test_a_deterministic_action_aims_beyond_the_goal_by_the_running_gap_between_state_and_frame(tmp_path):
    env = make_goal_env(VECTOR, action_space=spaces.Box(-1, 1, (2,)))
    make_rssm_agent(env, offset_rate=0.25).learn(32).policy.save(tmp_path / "policy")
    policy, state, offset = MlpPolicy.load(tmp_path / "policy").requires_grad_(False), None, 0
    agent = policy.agent
    for seed in range(3):
        observation = env.reset(seed=seed)[0]
        action, state = policy.predict(observation, state, deterministic=True)
        both = th.tensor(np.stack([observation["observation"], observation["desired_goal"]]))
        frame, goal = agent.embed_frames({"observation": both})
        belief = th.tensor(state[0][0, : agent.world.state_size])
        embedding = agent.world.embed_state(belief)
        offset = 0.75 * offset + 0.25 * (embedding - frame)
        expected = agent.actor_critic.actor(th.cat([belief, goal + offset, goal + offset - embedding]))[:2].tanh()
        np.testing.assert_allclose(action, expected, atol=1e-5)
    assert not policy.predict(observation, state, [True], False)[1][0][0, agent.world.state_size :].any()
