"""Every agent learns from every kind of input that the manual accepts, on a task that takes a second."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import IMAGE, NARROW, VARIANTS, VECTOR
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_caif import GoalImageWrapper, GoalVectorWrapper

QUICK = {"learning_starts": 288, "batch_size": 8, "horizon": 2, "gamma": 0.5, "updates_per_step": 2}
QUICK_RSSM = {"imagination_starts": 32, "world_head_start": 60, "precision": "float32"}
QUICK_RSSM |= {"learning_rate": 5e-3, "behaviour_learning_rate": 3e-3}
STEPS = 368


class Gauge(gym.Env):
    """A bar that moves towards how right the action was, which is also the reward. The goal is a full bar."""

    def __init__(self, observation_space=VECTOR, action_space=None, best=1, length=12, fatal=False, band=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(3)
        self.best, self.length, self.fatal = np.array(best), length, fatal
        self.low, self.high = band or (observation_space.low, observation_space.high)

    def show(self, level):
        space = self.observation_space
        axis = np.argmax(space.shape)
        bar = np.clip(level * space.shape[axis] - np.arange(space.shape[axis]), 0, 1)
        bar = bar.reshape([-1 if i == axis else 1 for i in range(len(space.shape))])
        return np.broadcast_to(self.low + bar * (self.high - self.low), space.shape).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = 0.25, 0
        return self.show(self.level), {}

    def step(self, action):
        space = self.action_space
        assert space.contains(action) and np.asarray(action).dtype == space.dtype
        if isinstance(space, spaces.Box):
            rightness = 1 - np.mean(abs(action - self.best) / (space.high - space.low))
        else:
            rightness = np.mean(action == self.best)
        self.level += (rightness - self.level) * (1 if self.length == 1 else 0.5)
        self.time += 1
        fell = self.fatal and action == 0
        return self.show(self.level), float(self.level), bool(fell), self.time == self.length, {}


def make_gauge(**keywords):
    env = Gauge(**keywords)
    return (GoalVectorWrapper if env.observation_space is VECTOR else GoalImageWrapper)(env, env.show(1))


def measure_final_level(model, env):
    observation, state = env.reset(seed=0)[0], None
    for _ in range(min(6, env.unwrapped.length or 6)):
        action, state = model.predict(observation, state, [state is None], deterministic=True)
        observation, level, fell, _, _ = env.step(action)
        assert not fell
    return level


def describe_image(*shape):
    return {"observation_space": spaces.Box(0, 255, shape, np.uint8)}


CASES = {
    "32x32": {"observation_space": IMAGE},
    "256 wide, channel-first": describe_image(3, 32, 256),
    "grey, no channel axis": describe_image(33, 50),
    "grey, with one": describe_image(50, 33, 1),
    "float image": {"observation_space": spaces.Box(-1, 1, (32, 32, 3), np.float32)},
    "16-bit depth in a narrow band": {
        "observation_space": spaces.Box(0, 65535, (32, 32), np.uint16),
        "band": (1000, 1100),
    },
    "label map": {"observation_space": spaces.Box(0, 7, (32, 32), np.uint8)},
    "asymmetric float64 box": {
        "action_space": spaces.Box(np.array([[-2.0], [1]]), np.array([[0.1], [9]]), dtype=np.float64),
        "best": [[0.1], [1]],
    },
    "discrete with a start": {"action_space": spaces.Discrete(3, start=-1), "best": -1},
    "multi-discrete": {"action_space": spaces.MultiDiscrete([2, 3], start=[1, 0]), "best": [2, 1]},
    "multi-binary": {"action_space": spaces.MultiBinary(2), "best": [1, 0]},
    "one-step episodes": {"length": 1},
    "short episodes": {"length": 4},
    "one endless episode": {"length": None},
    "fatal ending": {"fatal": True},
}


def make_quick_agent(variant, env, **keywords):
    policy = "MlpPolicy" if env.observation_space["observation"] == VECTOR else "CnnPolicy"
    if variant == "caif":
        model = VARIANTS[variant](policy, env, seed=0, policy_kwargs={"width": 32}, **QUICK | keywords)
        model.world_head_start, model.imagination_starts = (
            QUICK_RSSM["world_head_start"],
            QUICK_RSSM["imagination_starts"],
        )
        return model
    narrow = NARROW | {"width": 32, "frame_head_width": 32, "reward_head_width": 32}
    return VARIANTS[variant](policy, env, seed=0, policy_kwargs=narrow, **QUICK | QUICK_RSSM | keywords)


RSSM_VARIANTS = itertools.cycle(name for name in VARIANTS if name != "caif")


@pytest.mark.parametrize(
    ("variant", "case"), [(name, case) for case in CASES for name in ("caif", next(RSSM_VARIANTS))]
)
def test_it_learns(variant, case):
    env = make_gauge(**CASES[case])
    assert measure_final_level(make_quick_agent(variant, env).learn(STEPS), env) > 0.9


def test_it_learns_from_subprocesses_and_keeps_its_return_on_resuming(agent, variant, tmp_path):
    envs = SubprocVecEnv([make_gauge] * 2, "fork")
    model = make_quick_agent(variant, envs, train_freq=8).learn(STEPS)
    envs.close()
    assert model._n_updates == (STEPS - 288 + 16) * 2 and measure_final_level(model, make_gauge()) > 0.9
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "replay")
    for with_replay in (True, False):
        loaded = agent.load(tmp_path / "agent", make_gauge())
        if with_replay:
            loaded.load_replay_buffer(tmp_path / "replay")
        loaded.learn(16 if with_replay else 296, reset_num_timesteps=False)
        assert loaded._n_updates == model._n_updates + 32 and measure_final_level(loaded, make_gauge()) > 0.9
