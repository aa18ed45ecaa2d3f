"""The one table of tasks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from environments import (
    GreyClutterEnv,
    make_clutter,
    make_control_task,
    make_masked_push,
    make_noisy_clutter,
    make_pixel_fetch_reach,
    make_push,
    make_rendered_task,
    make_robotics_task,
)

from sb3_caif import GoalVectorWrapper


class Task(NamedTuple):
    """Rewards and ``info["is_success"]`` only score an agent."""

    title: str
    make_env: Callable[[], gym.Env]
    steps: int
    metric: str  # "return"; "success", at an episode's last step; or "arrival", at any step
    episode_count: int
    make_evaluation_env: Callable[[], gym.Env] | None = None
    solved_score: float | None = None  # for the tasks that are timed against a peer
    compares_planning: bool = False

    def get_interval(self):
        """The steps between evaluations."""
        return self.steps // 4 if self.solved_score is None else 250 if self.episode_count == 1 else 1000


def use_shipped(name):
    return partial(gym.make, f"caif/{name}-v0")


def use_control(domain, name, goal_pose):
    return partial(make_control_task, domain, name, goal_pose)


def use_rendered(env_id, repeat_count=1, **goal_attributes):
    return partial(make_rendered_task, env_id, goal_attributes, repeat_count)


def use_robotics(env_id):
    return partial(make_robotics_task, env_id)


def make_vector_cartpole():
    return GoalVectorWrapper(gym.make("CartPole-v1"), [0, 0, 0, 0])


PLANNED = {"compares_planning": True}
TASKS = {
    "pendulum": Task("Swing a pendulum up", use_control("pendulum", "swingup", [0]), 10_000, "return", 10, **PLANNED),
    "ball-in-cup": Task(
        "Catch a ball in a cup", use_control("ball_in_cup", "catch", [0, 0, 0, 0.35]), 15_000, "return", 5, **PLANNED
    ),
    "cartpole-swingup": Task(
        "Swing a cart's pole up", use_control("cartpole", "swingup", [0, 0]), 20_000, "return", 4, **PLANNED
    ),
    "walker-stand": Task("Stand a walker up", use_control("walker", "stand", [0] * 9), 20_000, "return", 4),
    "push": Task("Push a puck to a target", make_push, 15_000, "success", 30, **PLANNED),
    "clutter": Task("Move a dot past clutter", make_clutter, 5000, "success", 30),
    "clutter-grey": Task("Move a dot past grey clutter", partial(make_clutter, GreyClutterEnv), 5000, "success", 30),
    "clutter-noisy": Task("Move a dot past clutter, with sensor noise", make_noisy_clutter, 5000, "success", 30),
    "cartpole-pixels": Task(
        "CartPole from pixels", use_rendered("CartPole-v1", state=np.zeros(4)), 10_000, "return", 5, **PLANNED
    ),
    "pendulum-pixels": Task(
        "Pendulum-v1 from pixels", use_rendered("Pendulum-v1", state=np.zeros(2), last_u=None), 12_000, "return", 10
    ),
    "mountain-car-pixels": Task(
        "MountainCar from pixels",
        use_rendered("MountainCar-v0", 4, state=np.array([0.52, 0])),
        15_000,
        "return",
        10,
        **PLANNED,
    ),
    "frozen-lake-pixels": Task(
        "Slippery FrozenLake from pixels", use_rendered("FrozenLake-v1", s=15, lastaction=2), 20_000, "return", 50
    ),
    "reacher-easy": Task("Reacher-Easy", use_shipped("Reacher-Easy"), 8000, "return", 5),
    "reacher-hard": Task("Reacher-Hard", use_shipped("Reacher-Hard"), 8000, "return", 5),
    "reacher-poses": Task("Reacher, many poses", use_shipped("Reacher-Pose"), 20_000, "success", 30),
    "reacher-unseen-poses": Task(
        "New poses after one picture", use_shipped("Reacher-Easy"), 20_000, "success", 30, use_shipped("Reacher-Pose")
    ),
    "reacher-distracting": Task("Reacher with distractions", use_shipped("Reacher-Distracting"), 16_000, "return", 5),
    "empty-6x6": Task("Empty-6x6", use_shipped("MiniGrid-Empty-6x6"), 6000, "return", 1, solved_score=0.9),
    "empty-8x8": Task("Empty-8x8", use_shipped("MiniGrid-Empty-8x8"), 6000, "return", 1, solved_score=0.9),
    "empty-16x16": Task("Empty-16x16", use_shipped("MiniGrid-Empty-16x16"), 8000, "return", 1),
    "lava-gap": Task("LavaGapS5", use_shipped("MiniGrid-LavaGapS5"), 8000, "success", 30),
    "door-key": Task("Fetch a key and open a door", use_shipped("MiniGrid-DoorKey-5x5"), 10_000, "success", 30),
    "cartpole-vector": Task("CartPole from vectors", make_vector_cartpole, 10_000, "return", 5),
    "push-masked": Task("Push, with the finger masked out", make_masked_push, 15_000, "success", 30),
    "robot-push": Task("A robot arm pushes a block", use_shipped("Push"), 40_000, "success", 30),
    "point-maze": Task("PointMaze_UMaze", use_robotics("PointMaze_UMaze-v3"), 15_000, "arrival", 20),
    "fetch-reach": Task("FetchReach", use_robotics("FetchReach-v4"), 5000, "success", 20, solved_score=0.95),
    "fetch-reach-pixels": Task("FetchReach from pixels and joints", make_pixel_fetch_reach, 5000, "success", 20),
    "fetch-push": Task("FetchPush", use_robotics("FetchPush-v4"), 100_000, "success", 40),
    "arm-pose": Task("A four-joint arm takes a pictured pose", use_shipped("Arm-Pose"), 20_000, "success", 20),
}

QUICK_SUITE = [(name, "caif") for name in ("pendulum", "push", "clutter", "door-key", "empty-8x8", "fetch-reach")]
FULL_SUITE = [
    *((name, "caif") for name in TASKS if name != "arm-pose"),
    *((name, "ppo") for name in ("empty-6x6", "empty-8x8")),
    *((name, "sac-her") for name in ("fetch-reach", "fetch-push")),
    ("reacher-poses", "caif-offline"),
    ("robot-push", "caif-demonstrations"),
    ("reacher-distracting", "caif-controllable"),
    ("arm-pose", "pixel-ai"),
]
