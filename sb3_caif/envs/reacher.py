"""dm_control's Reacher from pixels, from a random start: to a fixed target, or to a new pose in each episode."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_caif.data.goals import AnyOf
from sb3_caif.envs.control import DmControlPixels
from sb3_caif.envs.distractions import Distractions
from sb3_caif.envs.goal import GoalImageWrapper
from sb3_caif.envs.render_modes import make_with_render_mode

TARGET = (-0.174, 0.088)
FIXED_START = (1.745, -1.466)  # shoulder and elbow, where the authors' released task begins
LINK_LENGTH = 0.12  # length of both links, in metres
ELBOW_LIMIT = np.radians(160)


class Reacher(DmControlPixels):
    """Two torques, 500 steps, and a return of up to 1000 for keeping the fingertip in the target."""

    def __init__(self, level: str, render_mode: str | None = None, fixed_start: bool = False) -> None:
        super().__init__("reacher", level, action_repeat=2, render_mode=render_mode)
        self.fixed_start = fixed_start

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return super().reset(seed=seed)[0], {"is_success": False}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        frame, reward, terminated, truncated, _ = super().step(action)
        return frame, reward, terminated, truncated, {"is_success": bool(self._last_reward > 0)}

    def render_goal(self, other_elbow: bool = False) -> np.ndarray:
        """The arm with its fingertip on the centre of the target.

        The elbow is bent anticlockwise, except that the authors' fixed-start task bends it clockwise, as it starts.
        """
        elbow = 2 * np.arccos(np.hypot(*TARGET) / (2 * LINK_LENGTH)) * (-1 if self.fixed_start != other_elbow else 1)
        return self.picture_of([np.arctan2(TARGET[1], TARGET[0]) - elbow / 2, elbow])

    def _initialize_scene(self) -> None:
        self.physics.named.model.geom_pos["target", :2] = TARGET
        if self.fixed_start:
            self.physics.data.qpos[:] = FIXED_START
        self.physics.forward()


class ReacherPose(Reacher):
    """A new pose to take in each episode, in Reacher-Easy's scene, whose red ball now means nothing.

    A step is worth 1 if the fingertip is within 3 cm of where the pose has it. Success is 20 such steps in a row.
    """

    EPISODE_STEPS, HOLD_STEPS, TOLERANCE = 100, 20, 0.03

    def __init__(self, render_mode: str | None = None, pose: Sequence[float] | None = None) -> None:
        if pose is not None and (np.shape(pose) != (2,) or not abs(pose[1]) <= ELBOW_LIMIT):
            raise ValueError(f"pose is two angles in radians, the elbow's within {ELBOW_LIMIT:.2f} of 0, not {pose}.")
        super().__init__("easy", render_mode)
        self.fixed_pose = pose

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed=seed)
        sampled_pose = self.np_random.uniform([-np.pi, -ELBOW_LIMIT], [np.pi, ELBOW_LIMIT])
        self.pose = sampled_pose if self.fixed_pose is None else np.array(self.fixed_pose)
        self._step_count = self._hold_count = 0
        return result

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        frame = super().step(action)[0]
        offset = compute_fingertip_position(self.physics.data.qpos) - compute_fingertip_position(self.pose)
        is_near = bool(np.linalg.norm(offset) <= self.TOLERANCE)
        self._step_count, self._hold_count = self._step_count + 1, (self._hold_count + 1) * is_near
        return (
            frame,
            float(is_near),
            False,
            self._step_count >= self.EPISODE_STEPS,
            {"is_success": self._hold_count >= self.HOLD_STEPS},
        )

    def render_goal_pose(self) -> np.ndarray:
        """The arm in this episode's pose."""
        return self.picture_of(self.pose)


def compute_fingertip_position(pose: np.ndarray) -> np.ndarray:
    """Where the fingertip is, in metres, given the shoulder and elbow angles."""
    angles = np.cumsum(pose)
    return LINK_LENGTH * np.array([np.cos(angles).sum(), np.sin(angles).sum()])


# Named functions, because Gymnasium compares a wrapper's arguments when it makes an environment from a spec.
def _render_other_elbow(env: Reacher) -> np.ndarray:
    return env.render_goal(other_elbow=True)


def _render_undistracted_goal(env: Any) -> np.ndarray:
    return env.unwrapped.render_goal()


def _make_goal_env(make_env: Callable[[str | None], gym.Env], goal: Any, render_mode: str | None) -> gym.Env:
    return make_with_render_mode(lambda mode: GoalImageWrapper(make_env(mode), goal), render_mode)


def make_reacher(
    level: str, render_mode: str | None = None, fixed_start: bool = False, either_elbow: bool = False
) -> gym.Env:
    """Reacher ``"easy"`` or ``"hard"`` with its goal picture attached, or with one picture for each way to bend."""
    alternatives = AnyOf(Reacher.render_goal, _render_other_elbow)
    goal = alternatives if either_elbow else Reacher.render_goal
    return _make_goal_env(partial(Reacher, level, fixed_start=fixed_start), goal, render_mode)


def make_pose(render_mode: str | None = None, pose: Sequence[float] | None = None) -> gym.Env:
    """Reacher with a new goal pose in each episode, or always ``pose``: shoulder and elbow, in radians."""
    return _make_goal_env(partial(ReacherPose, pose=pose), ReacherPose.render_goal_pose, render_mode)


def make_distracting(render_mode: str | None = None, backgrounds: str | os.PathLike | None = None) -> gym.Env:
    """Reacher-Easy under moving backgrounds, camera and colours. Its goal picture has none of them."""

    def make_env(mode: str | None) -> gym.Env:
        return Distractions(Reacher("easy", mode), backgrounds, floor=False)

    return _make_goal_env(make_env, _render_undistracted_goal, render_mode)
