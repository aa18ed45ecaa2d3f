"""The agents that a task can be run with. Each takes the task, its environment and a seed."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_caif import ContrastiveAIF, ContrastiveDreamer, Dreamer, LikelihoodAIF, PixelAI, load_hyperparams
from sb3_caif.envs.push import choose_scripted_action

PLAY_STEPS, OFFLINE_UPDATES = 20_000, 3000
DEMONSTRATION_COUNT, DEMONSTRATION_NOISE = 50, 0.3


def use(algorithm, policy="MultiInputPolicy", **keywords):
    return lambda task, env, seed: algorithm(policy, env, seed=seed, **keywords)


def record_episodes(env, count, seed, choose_action):
    """Episodes as ``add_episodes`` takes them, without their goals. ``choose_action`` gets the previous action."""
    env.reset(seed=seed)
    for _ in range(count):
        observations, actions, is_done = [env.reset()[0]], [None], False
        while not is_done:
            actions.append(choose_action(actions[-1]))
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            is_done = terminated or truncated
        keys = [key for key in observations[0] if "goal" not in key]
        yield {
            "observations": {key: np.stack([one[key] for one in observations]) for key in keys},
            "actions": np.stack(actions[1:]),
        }


def make_offline_agent(task, env, seed):
    """Trained on random play, in which an action is held for four steps on average."""
    rng = np.random.default_rng(seed)

    def choose_action(previous):
        is_held = previous is not None and rng.random() < 0.75
        return previous if is_held else rng.uniform(-1, 1, env.action_space.shape).astype(np.float32)

    episodes = record_episodes(env, PLAY_STEPS // env.unwrapped.STEPS, seed, choose_action)
    return ContrastiveAIF.from_dataset("CnnPolicy", episodes, seed=seed)


def make_demonstrated_agent(task, env, seed):
    rng = np.random.default_rng(seed)

    def choose_action(_):
        return np.float32(choose_scripted_action(env.unwrapped) + rng.normal(0, DEMONSTRATION_NOISE, 2)).clip(-1, 1)

    episodes = list(record_episodes(env, DEMONSTRATION_COUNT, seed, choose_action))
    return ContrastiveAIF("MultiInputPolicy", env, seed=seed).add_episodes(episodes)


class WithoutGoal(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = env.observation_space["observation"]

    def observation(self, observation):
        return observation["observation"]


def make_ppo(task, env, seed):
    envs = make_vec_env(lambda: WithoutGoal(task.make_env()), 8)
    return PPO("CnnPolicy", envs, 2.5e-4, n_steps=128, seed=seed, device="cpu")


def make_sac_with_her(task, env, seed):
    """With RL Zoo's settings for FetchReach."""
    her = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"n_sampled_goal": 4}}
    sizes = {"policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 256, "learning_starts": 1000}
    return SAC("MultiInputPolicy", env, 1e-3, gamma=0.95, seed=seed, device="cpu", **her, **sizes)


AGENTS = {
    "caif": use(ContrastiveAIF),
    "caif-rssm": use(ContrastiveAIF, policy_kwargs={"world_model": "rssm"}),
    "caif-controllable": use(ContrastiveAIF, policy_kwargs={"encoder": "controllable"}),
    "caif-paper": lambda task, env, seed: ContrastiveAIF(
        env=env, seed=seed, **load_hyperparams("caif", env.spec.id, "paper")
    ),
    "caif-offline": make_offline_agent,
    "caif-demonstrations": make_demonstrated_agent,
    "likelihood-aif": use(LikelihoodAIF),
    "contrastive-dreamer": use(ContrastiveDreamer),
    "dreamer": use(Dreamer),
    "pixel-ai": use(PixelAI, "CnnPolicy"),
    "ppo": make_ppo,
    "sac-her": make_sac_with_her,
}
