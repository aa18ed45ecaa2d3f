"""Cycles of deterministic actions, limits on actions, planning, and the choice of the best model."""

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch as th
from gymnasium import spaces
from helpers import VECTOR, make_goal_env, make_small_agent, play_episode
from rl_zoo3.callbacks import TrialEvalCallback
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from test_any_goal import Corridor

from sb3_caif import ContrastiveAIF, GoalVectorWrapper, PixelAI

QUICK = {"seed": 0, "learning_starts": 300, "updates_per_step": 1.25, "gamma": 0.8, "batch_size": 16}


def fix_logits(model, logits):
    with th.no_grad():
        model.policy.agent.actor_critic.actor[-1].weight.zero_()
        model.policy.agent.actor_critic.actor[-1].bias.copy_(th.tensor(logits))


def list_actions(model, frames, goal):
    state, actions = None, []
    for frame in frames:
        action, state = model.predict({"observation": frame, "desired_goal": goal}, state, state is None, True)
        actions.append(int(action))
    return actions


def test_a_deterministic_action_that_changes_nothing_gives_way(make_agent):
    model, (a, b, goal) = make_agent(make_goal_env(VECTOR)), np.eye(3, dtype=np.float32)
    fix_logits(model, [1.0, 0.5, 0.0])
    assert list_actions(model, [a] * 3, goal) == [0, 1, 2]
    assert list_actions(model, [a, b] * 2, goal) == [0, 0, 1, 1]
    assert list_actions(model, [goal] * 5, goal) == [0] * 5
    assert list_actions(model, np.linspace(a, b, 9), goal) == [0] * 9
    fix_logits(model, [5.0, 0.0, 0.0])  # a confident actor crosses a corridor that looks alike, but not for ever
    actions = list_actions(model, [a] * 40, goal)
    assert actions[:20] == [0] * 20 and any(actions)


class RecordActions(gym.Wrapper):
    def reset(self, **keywords):
        self.episodes = [*getattr(self, "episodes", []), [np.zeros(self.action_space.shape)]]
        return self.env.reset(**keywords)

    def step(self, action):
        self.episodes[-1].append(action)
        return self.env.step(action)

    def assert_limits(self, size, change):
        actions, changes = (
            np.concatenate([f(one) for one in self.episodes]) for f in (np.array, lambda one: np.diff(one, axis=0))
        )
        np.testing.assert_allclose(abs(actions).max(0), size, atol=1e-5)
        np.testing.assert_allclose(abs(changes).max(0), change, atol=1e-5)


def test_actions_obey_their_limits_in_training_and_after_loading(agent, make_agent, tmp_path):
    env = RecordActions(make_goal_env(VECTOR, action_space=spaces.Box(-2, 4, (2,)), length=40))
    make_agent(env, max_action=[0.5, 1], max_action_change=0.2, learning_starts=80).learn(160).save(tmp_path / "agent")
    play_episode(agent.load(tmp_path / "agent"), env)
    env.assert_limits([0.5, 1], 0.2)


def test_the_middle_of_the_space_is_not_taken_for_the_start_of_an_episode():
    env = RecordActions(make_goal_env(VECTOR, action_space=spaces.Box(0, 8, (1,)), length=100))
    make_small_agent(env, max_action=np.array([4.0]), max_action_change=0.5, gradient_steps=0).learn(400)
    env.assert_limits(4, 0.5)


@pytest.mark.parametrize("background_training", [False, True])
def test_a_changed_limit_holds_from_the_next_action(background_training):
    env = RecordActions(make_goal_env(VECTOR, action_space=spaces.Box(-2, 4, (2,)), length=1000))
    model = make_small_agent(env, max_action=np.array([2, 2]), background_training=background_training).learn(32)
    model.updates_per_step = 0
    model.learn(40, ConvertCallback(lambda *_: vars(model).update(max_action=0.01) is None))
    assert 0 < np.abs(env.episodes[-1][2:]).max() < 0.011
    model.max_action = 0.001
    assert abs(model.predict(env.reset()[0])[0]).max() < 0.0011


def test_pixel_ais_babbling_obeys_them_too():
    with RecordActions(gym.make("caif/Arm-Pose-v0")) as env:
        PixelAI(
            "CnnPolicy", env, seed=0, max_action=0.5, max_action_change=0.1, updates_per_step=0, learning_starts=0
        ).learn(300)
        env.assert_limits(0.5, 0.1)


class Slider(gym.Env):
    observation_space = action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.np_random.uniform(-1, 1, 2).astype(np.float32), 0
        return self.position, {}

    def step(self, action):
        self.position, self.time = (self.position + 0.15 * action).clip(-1, 1), self.time + 1
        return self.position, 0.0, False, self.time == 25, {}


@pytest.mark.parametrize(
    ("env", "goal"), [(Slider(), [0.5, -0.5]), (Corridor(), Corridor.cells[6])], ids=["box", "discrete"]
)
def test_planning_reaches_the_goal_with_an_actor_that_does_not(env, goal):
    env = GoalVectorWrapper(env, goal)
    model = ContrastiveAIF("MlpPolicy", env, planning=True, **QUICK).learn(600)
    fix_logits(model, [0.0] * 4 if isinstance(env.unwrapped, Slider) else [0.0, 9.0, 0.0])
    np.testing.assert_allclose(play_episode(model, env)[0]["observation"], goal, atol=0.1)


@pytest.mark.parametrize("reward", [0, 1])
def test_with_a_constant_reward_the_best_model_is_one_that_reaches_the_goal(reward, tmp_path):
    def make_env():
        return Monitor(gym.wrappers.TransformReward(GoalVectorWrapper(Corridor(), Corridor.cells[0]), lambda _: reward))

    callback = EvalCallback(make_env(), eval_freq=100, n_eval_episodes=1, best_model_save_path=tmp_path, verbose=0)
    model = ContrastiveAIF("MlpPolicy", make_env(), **QUICK)
    fix_logits(model, [0.0, 0.0, 9.0])
    model.learn(700, callback)
    best = ContrastiveAIF.load(tmp_path / "best_model")
    assert best._n_updates > 0 and play_episode(best, make_env())[0]["observation"][0] == 1
    assert callback.best_mean_reward == callback.last_mean_reward == 25 * reward


def test_a_reward_that_says_something_still_chooses_the_best_model(tmp_path):
    env = gym.wrappers.TransformReward(make_goal_env(VECTOR), lambda reward: reward - model.num_timesteps)
    model = make_small_agent(make_goal_env(VECTOR))
    model.learn(
        64, EvalCallback(Monitor(env), eval_freq=8, n_eval_episodes=1, best_model_save_path=tmp_path, verbose=0)
    )
    assert ContrastiveAIF.load(tmp_path / "best_model").num_timesteps == 8


def test_optuna_ranks_trials_without_rewards_by_their_goal():
    values = []
    for logits in ([9.0, 0.0, 0.0], [0.0, 0.0, 9.0]):
        envs = [DummyVecEnv([lambda: Monitor(GoalVectorWrapper(Corridor(), Corridor.cells[0]))]) for _ in range(2)]
        model = make_small_agent(envs[0], gradient_steps=0)
        fix_logits(model, logits)
        model.learn(8, callback := TrialEvalCallback(envs[1], optuna.create_study().ask(), 1, 8))
        values.append(callback.last_mean_reward)
    assert 1e-3 >= values[0] > values[1] > 0
