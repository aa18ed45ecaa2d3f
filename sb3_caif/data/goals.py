"""How goals are represented in an observation: one, several that all count, or none."""

import re
from typing import Any

import numpy as np
from gymnasium import spaces

OBSERVATION = "observation"
ACHIEVED_GOAL = "achieved_goal"  # in a GoalEnv, the key that the goal is compared with
GOAL = "desired_goal"
GOAL_MASK = "goal_mask"
HAS_GOAL = "has_goal"  # present only where a goal can be absent
JOINTS = "joints"
_GOAL_KEY = re.compile(rf"{HAS_GOAL}|({GOAL}(_\d+)?|{GOAL_MASK})(/.*)?")


class AnyOf:
    """Several goals that all count as success. The agent heads for the one that it expects to reach best.

    :param goals: Each in any form that a single goal takes.
    """

    def __init__(self, *goals: Any) -> None:
        if not goals or any(goal is None or isinstance(goal, AnyOf) for goal in goals):
            raise ValueError('AnyOf takes one or more goals, such as AnyOf("left.png", "right.png").')
        if len(goals) == 1 and isinstance(goals[0], list | tuple):
            raise ValueError("AnyOf takes its goals one by one, not in a list: write AnyOf(*goals).")
        self.goals = goals

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyOf) and self.goals == other.goals


def get_alternatives(goal: Any) -> tuple[Any, ...]:
    """The goals that ``goal`` stands for: those of an ``AnyOf``, itself, or none for ``None``."""
    return goal.goals if isinstance(goal, AnyOf) else () if goal is None else (goal,)


def list_goals(goal: Any, vector_rank: int | None) -> list[Any]:
    """The members of a list of goals, or else ``goal`` alone.

    :param vector_rank: The number of axes of a vector goal, which may itself be written as a list. None for images.
    """
    if not isinstance(goal, list | tuple):
        return [goal]
    if not goal:
        raise ValueError("The list of goals is empty.")
    is_vector = vector_rank is not None and not isinstance(goal[0], dict) and np.ndim(goal) <= vector_rank
    return [goal] if is_vector else list(goal)


def make_blank_goal(space: spaces.Box) -> np.ndarray:
    """The value of a goal key while there is no goal."""
    return np.zeros(space.shape).clip(space.low, space.high).astype(space.dtype)


def format_goal_key(key: str, index: int = 0, prefix: str = GOAL) -> str:
    """The key that holds alternative number ``index`` of the goal for ``key``, or with ``GOAL_MASK`` its mask."""
    name = f"{prefix}_{index + 1}" if index else prefix
    return name if key in (OBSERVATION, ACHIEVED_GOAL) else f"{name}/{key}"


def is_goal_key(key: str) -> bool:
    """Whether ``key`` describes the goal, and is not a sensor."""
    return _GOAL_KEY.fullmatch(key) is not None


def find_covered_keys(space: spaces.Space) -> list[str]:
    """The keys that the goal in ``space`` is compared with, cameras first. Empty if it has no goal."""
    parts = getattr(space, "spaces", {})
    named = [key.partition("/")[2] for key in parts if key.startswith(f"{GOAL}/")]
    if GOAL in parts:
        is_goal_env = ACHIEVED_GOAL in parts and parts[ACHIEVED_GOAL].shape == parts[GOAL].shape
        named.insert(0, ACHIEVED_GOAL if is_goal_env else OBSERVATION)
    for key in named:
        if key not in parts:
            raise ValueError(f"The goal is for the key '{key}', which the observation lacks. It has {list(parts)}.")
        if parts[key].shape != parts[format_goal_key(key)].shape:
            raise ValueError(f"'{key}' and '{format_goal_key(key)}' must have one shape, but the space is {space}.")
    return sorted(named, key=lambda key: -len(parts[key].shape))


def require_goal(space: spaces.Space) -> None:
    """Unless observations carry a goal, raise a ``ValueError`` that shows how to attach one."""
    if not find_covered_keys(space):
        is_vector = len(space.shape or ()) == 1
        wrapper = "GoalVectorWrapper(env, goal_vector)" if is_vector else 'GoalImageWrapper(env, "goal.png")'
        raise ValueError(
            f"The environment has no goal: its observations need the keys '{OBSERVATION}' and '{GOAL}', "
            f"but its space is {space}. Attach one with `env = {wrapper}`, or pass None as the goal "
            "to learn by exploring."
        )
