"""The commands that take recordings to a deployable agent: ``train``, ``evaluate`` and ``export``."""

import importlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import yaml
from stable_baselines3.common.evaluation import evaluate_policy
from tqdm.auto import tqdm

from sb3_caif.agents.named import ContrastiveAIF
from sb3_caif.analysis import imagine_pursuit, save_gif
from sb3_caif.analysis.episodes import get_latest_episode
from sb3_caif.data.goals import find_covered_keys
from sb3_caif.data.pictures import to_levels
from sb3_caif.data.sensors import ImageSensor
from sb3_caif.envs.goal import GoalImageWrapper, GoalVectorWrapper
from sb3_caif.settings import Size, check_value


def _parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    if invalid := [text for text in assignments if "=" not in text]:
        raise ValueError(f"--set takes NAME=VALUE, such as gamma=0.95, and not {invalid}.")
    return {name: yaml.safe_load(value) for name, _, value in (text.partition("=") for text in assignments)}


def _select_goal_camera(model: ContrastiveAIF, goal: Path, mask: Path | None) -> tuple[str, Any]:
    """The first key that goals cover, which is the one that the files on the command line are for."""
    codec, key = model.policy.observations, model.policy.observations.goal_keys[0]
    codec.read_user_goal({key: goal}, mask and {key: mask})  # fails now, and not after the training
    return key, codec.sensors[key]


def _save_imagination(model: ContrastiveAIF, goal: Path, mask: Path | None, path: Path) -> None:
    key, sensor = _select_goal_camera(model, goal, mask)
    if not isinstance(sensor, ImageSensor):
        raise ValueError(f"A GIF needs a camera, and the goal is for the vector '{key}'.")
    start = (get_latest_episode(model).observations or [])[0]
    frames = imagine_pursuit(model, start, {key: goal}, mask=mask and {key: mask})
    picture = sensor.read_goal(goal)[0][0].transpose(1, 2, 0)
    save_gif(path, [to_levels(picture, sensor.layout)], frames, fps=10)
    print(f"Saved {path}: the goal, beside what the agent imagines on the way to it.")


def train(
    dataset: str,
    output: Path,
    updates: int,
    goal: Path | None,
    mask: Path | None,
    goal_keys: list[str] | None,
    settings: Sequence[str],
    seed: int | None,
    device: str,
) -> None:
    """Learn from a dataset, and save the agent. With a goal, also save a GIF of what it imagines."""
    keywords: dict[str, Any] = {"goal_keys": goal_keys, "seed": seed, "device": device} | _parse_settings(settings)
    output.expanduser().parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=output.expanduser().parent).close()  # fails now, and not after the training
    model = ContrastiveAIF.from_dataset("MultiInputPolicy", dataset, progress_bar=True, **keywords)
    if goal:
        _select_goal_camera(model, goal, mask)
    model.learn_offline(updates, progress_bar=True).save(output)
    print(f"Saved {output}, after {updates} updates on {model.replay_buffer.steps} steps.")
    if goal:
        _save_imagination(model, goal, mask, output.with_suffix(".gif"))


def evaluate(
    agent: Path,
    env_id: str | None,
    dataset: str | None,
    goal: Path | None,
    mask: Path | None,
    episodes: int,
    gym_packages: Sequence[str],
    seed: int | None,
) -> None:
    """Play episodes in an environment, or with a dataset draw what the agent imagines for a goal."""
    if not (env_id or (dataset and goal)):
        raise ValueError("Give --env to play episodes, or --dataset and --goal for a GIF of what the agent imagines.")
    model = ContrastiveAIF.load(agent)
    if dataset and goal:
        _save_imagination(model.add_episodes(dataset, progress_bar=True), goal, mask, agent.with_suffix(".gif"))
    if not env_id:
        return
    for package in gym_packages:
        importlib.import_module(package)
    env = gym.make(env_id)
    if goal:
        key, sensor = _select_goal_camera(model, goal, mask)
        wrapper = GoalImageWrapper if isinstance(sensor, ImageSensor) else GoalVectorWrapper
        space = env.observation_space
        parts = {} if find_covered_keys(space) else getattr(space, "spaces", {})
        env = wrapper(env, goal, mask=mask, key=model.policy.observations.find_source_key(key, parts))
    model.set_env(env)
    model.set_random_seed(seed)
    arrivals = []
    with env, tqdm(total=check_value("--episodes", episodes, Size), unit="episode") as bar:

        def record_arrival(step: dict[str, Any], _: dict[str, Any]) -> None:
            if step["done"]:
                arrivals.append(model.is_goal_reached(step["info"]["terminal_observation"]))
                bar.update()

        assert model.env is not None
        mean_return, _ = evaluate_policy(model, model.env, episodes, callback=record_arrival)
    print(f"{np.sum(arrivals)} of {episodes} episodes ended at the goal. Mean return: {mean_return:.4g}")


def export(agent: Path, output: Path | None) -> None:
    """Write a saved agent as an ONNX graph."""
    output = output or agent.with_suffix(".onnx")
    ContrastiveAIF.load(agent).export(output)
    print(f"Saved {output}")
