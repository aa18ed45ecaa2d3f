"""Replay holds what really happened, whatever else uses the environment."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import VECTOR, Noise, gather_frames, make_goal_env, make_goal_envs, make_small_agent
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper

from sb3_caif import ContrastiveAIF, GoalVectorWrapper

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:.*Monitor", "ignore:Training and eval env")


class Clock(Noise):
    """Shows the time, in one array that it reuses if asked to."""

    def __init__(self, reuses_buffer=False, **keywords):
        super().__init__(VECTOR, **keywords)
        self.buffer = np.zeros(3, np.float32) if reuses_buffer else None

    def draw(self, time):
        frame = np.empty(3, np.float32) if self.buffer is None else self.buffer
        frame[:] = time / 100
        return frame

    def observe(self):
        return self.draw(self.time)


def assert_true_transitions(model):
    times, replay = gather_frames(model)[:, 0] * 100, model.replay_buffer
    first, previous = (replay.columns[name][: replay.size()] for name in ("first", "previous"))
    np.testing.assert_allclose(times[~first] - times[previous[~first]], 1, atol=1e-3)
    assert not times[first].any()


def test_a_reused_buffer_gives_the_same_replay():
    assert_true_transitions(make_small_agent(GoalVectorWrapper(Clock(True), lambda env: env.draw(50))).learn(32))
    envs = DummyVecEnv([lambda: Clock(True)] * 2)
    assert_true_transitions(make_small_agent(envs, variant="dreamer").learn(64))
    assert type(envs.envs[0]) is Clock


def test_a_reused_buffer_in_a_subprocess_is_refused_and_never_stored():
    model = make_small_agent(SubprocVecEnv([lambda: Clock(True)], "fork"), variant="dreamer")
    with pytest.raises(ValueError, match="reuses its observation buffer"):
        model.learn(64)
    model.env.close()
    assert_true_transitions(model)


@pytest.mark.parametrize("kind", ["own", "dummy", "subprocess", "without a goal"])
def test_evaluating_on_the_training_environment_begins_a_new_sequence(kind):
    def make_env():
        return GoalVectorWrapper(Clock(), [0, 0, 0])

    makers = {
        "own": make_env,
        "dummy": lambda: DummyVecEnv([make_env]),
        "subprocess": lambda: SubprocVecEnv([make_env], "fork"),
    }
    env = makers.get(kind, lambda: gym.wrappers.TimeLimit(Clock(length=None), 7))()
    model = make_small_agent(env, variant="caif" if kind in makers else "dreamer")
    model.learn(40, EvalCallback(env, eval_freq=10, n_eval_episodes=1, verbose=0)).learn(3, reset_num_timesteps=False)
    evaluate_policy(model, env, 1)
    assert_true_transitions(model.learn(10, reset_num_timesteps=False))
    env.close()


class DropLastFrame(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return *self.venv.step_wait()[:3], [{}]


def make_env_that_shows(value, space=VECTOR):
    env = Noise(space)
    env.observe = lambda: value if env.time else space.sample()
    return env


PAIR = spaces.Dict(a=VECTOR, b=VECTOR)


@pytest.mark.parametrize(
    ("make_env", "cause"),
    [
        (lambda: DropLastFrame(make_goal_envs(1, observation_space=VECTOR)), "terminal_observation"),
        (lambda: make_env_that_shows([[0], [1, 2], 3]), "ragged"),
        (lambda: gym.make_vec("CartPole-v1", 2), "make_vec_env"),
        (lambda: DummyVecEnv([lambda: make_env_that_shows([0.9, 7.9], spaces.Box(0, 9, (2,), np.uint8))]), "disagrees"),
        (lambda: GoalVectorWrapper(gym.wrappers.Autoreset(Noise(VECTOR)), [0, 0, 0]), "Remove Autoreset"),
        (lambda: make_env_that_shows({"a": VECTOR.sample()}, PAIR), r"lacks the keys \['b'\]"),
        (
            lambda: GoalVectorWrapper(make_env_that_shows(PAIR.sample() | {"c": 1}, PAIR), {"a": [0, 0, 0]}),
            r"extra keys \['c'\]",
        ),
    ],
)
def test_a_faulty_environment_is_refused_by_cause(make_env, cause):
    with pytest.raises(ValueError, match=cause):
        make_small_agent(make_env(), "MlpPolicy", "dreamer").learn(16)


def test_an_environment_with_text_can_be_evaluated():
    env = Noise(spaces.Dict({"observation": VECTOR, "desired_goal": VECTOR, "mission": spaces.Text(5)}))
    with pytest.warns(UserWarning, match="mission"):
        model = make_small_agent(env).learn(16)
    assert evaluate_policy(model, env, 2, return_episode_rewards=True)[1] == [7, 7]


def test_resuming_plays_new_episodes_and_leaves_the_global_generators_alone(tmp_path):
    first = make_small_agent(make_goal_env(VECTOR)).learn(32)
    first.save(tmp_path / "agent")
    np.random.seed(5)
    resumed = [ContrastiveAIF.load(tmp_path / "agent", make_goal_env(VECTOR)).learn(32) for _ in range(2)]
    assert np.random.random() == np.random.RandomState(5).random()
    assert not np.isin(gather_frames(resumed[0]), gather_frames(first)).any()
    np.testing.assert_array_equal(*map(gather_frames, resumed))


def test_the_manuals_loop_is_right_for_a_gymnasium_vector_environment():
    def make_env():
        return make_goal_env(VECTOR, action_space=spaces.Box(-1, 1, (2,)), length=3)

    model, envs = make_small_agent(make_env()).learn(32), gym.vector.SyncVectorEnv([make_env] * 2)
    observation, state = envs.reset(seed=0)[0], None
    starts = dones = np.zeros(2, bool)
    for step in range(9):
        actions, state = model.predict(observation, state, starts, deterministic=True)
        assert np.allclose(actions, model.predict(observation, None, True, True)[0]) == (step % 4 == 0)
        observation, _, terminated, truncated, _ = envs.step(actions)
        starts, dones = dones, terminated | truncated
