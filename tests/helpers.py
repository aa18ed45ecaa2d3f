"""A tiny environment and a tiny agent, for tests of everything but learning."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_caif import ContrastiveAIF, GoalImageWrapper, GoalVectorWrapper
from sb3_caif.agents.named import AGENTS
from sb3_caif.data.sampling import Sampler

IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
VARIANTS = {agent.algorithm_name: agent for agent in AGENTS} | {"caif_rssm": ContrastiveAIF}
SMALL = {"seed": 0, "learning_starts": 16, "batch_size": 4, "horizon": 3, "updates_per_step": 0.125}
NARROW = {"world_model": "rssm", "width": 16, "recurrent_size": 16, "stochastic_size": 4, "frame_head_width": 16}


class Noise(gym.Env):
    """Shows random observations, and fails on an action outside its space."""

    def __init__(self, observation_space=IMAGE, action_space=None, length=7, terminates=True):
        self.observation_space = observation_space
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.length, self.terminates = length, terminates

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert np.asarray(action).dtype == self.action_space.dtype
        self.time += 1
        over = self.time == self.length
        return self.observe(), self.time / 8, over and self.terminates, over and not self.terminates, {}


def make_goal_env(observation_space=IMAGE, **kwargs):
    wrapper = GoalVectorWrapper if len(observation_space.shape) == 1 else GoalImageWrapper
    return wrapper(Noise(observation_space, **kwargs), np.zeros(observation_space.shape, observation_space.dtype))


def make_goal_envs(n_envs, **kwargs):
    return DummyVecEnv([lambda: make_goal_env(**kwargs)] * n_envs)


def make_small_agent(env=None, policy=None, variant="caif", **kwargs):
    """Its actor trains from the first update, so that a few steps reach all of the code."""
    env = make_goal_env() if env is None else env
    if policy is None:
        space = getattr(env.observation_space, "spaces", {}).get("observation", env.observation_space)
        policy = (
            "MlpPolicy" if len(space.shape or ()) == 1 else "MultiInputPolicy" if space.shape is None else "CnnPolicy"
        )
    own = {"policy_kwargs": {"width": 16}} if variant == "caif" else {"policy_kwargs": NARROW, "sequence_length": 4}
    model = VARIANTS[variant](policy, env, **SMALL | own | kwargs)
    model.world_head_start = kwargs.get("world_head_start", 0)
    return model


def make_rssm_agent(env=None, **kwargs):
    return make_small_agent(env, variant="caif_rssm", **kwargs)


def sample_batch(model, sampling):
    return Sampler(model.replay_buffer, model._learner.sampler.reader, np.random.default_rng(0)).sample_batch(sampling)


def gather_frames(model, column="frame", key="observation"):
    """One key of every row in replay."""
    replay = model.replay_buffer
    return replay.pool.gather(replay.columns[column][replay.get_indices()])[key]


def play_episode(model, env, seed=0, max_steps=1000):
    """Returns the last observation and the last info."""
    observation, state = env.reset(seed=seed)[0], None
    for _ in range(max_steps):
        action, state = model.predict(observation, state, state is None, deterministic=True)
        observation, _, terminated, truncated, info = env.step(action[()])
        if terminated or truncated:
            break
    return observation, info


def copy_weights(model):
    return {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}


def has_same_weights(first, second):
    return first.keys() == second.keys() and all(th.equal(first[name], second[name]) for name in first)


def assert_same_weights(first, second):
    th.testing.assert_close(first, second, rtol=0, atol=0)
