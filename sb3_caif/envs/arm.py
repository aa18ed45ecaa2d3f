"""A four-joint arm, seen from a head camera and driven by joint velocities."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_caif.data.goals import JOINTS
from sb3_caif.envs.control import CameraEnv, explain_simulator_errors
from sb3_caif.envs.goal import GoalImageWrapper
from sb3_caif.envs.render_modes import make_with_render_mode

LIMITS = np.radians([[-30, -35, -90, 2], [40, 30, 90, 88]])  # shoulder pitch and roll, elbow yaw and bend
ARM_LENGTH = 0.42  # from the shoulder to the middle of the hand, in metres
TOLERANCE = 0.03 * ARM_LENGTH
EPISODE_STEPS = 200
SUBSTEPS, TIMESTEP = 5, 0.01
MAX_SPEED = np.radians(2) / (SUBSTEPS * TIMESTEP)
GAIN_ERROR = 0.2  # each motor is this much too fast or slow at most, anew in each episode
START_OFFSET_RANGE = np.radians([5, 10])  # how far a joint starts from its goal at levels 1 and 2
FIELD_OF_VIEW = 62  # degrees
RANGES = [f"{low} {high}" for low, high in LIMITS.T]

MODEL = f"""
<mujoco>
  <compiler angle="radian"/>
  <option timestep="{TIMESTEP}" gravity="0 0 0" integrator="implicitfast"><flag contact="disable"/></option>
  <visual>
    <headlight ambient=".35 .35 .35" diffuse=".3 .3 .3" specular="0 0 0"/>
    <quality numslices="12" numstacks="8" numquads="1"/>
  </visual>
  <default>
    <joint armature="0.1"/>
    <geom rgba=".85 .85 .85 1" density="300"/>
    <velocity kv="20"/>
  </default>
  <worldbody>
    <light directional="true" dir=".3 -.3 -1" diffuse=".5 .5 .5" specular="0 0 0"/>
    <camera pos="-.04 -.17 .2" xyaxes=".3 -1 0 .5 .15 .85" fovy="{FIELD_OF_VIEW}"/>
    <geom type="plane" size="4 4 1" pos="0 0 -.7" rgba=".2 .25 .3 1"/>
    <geom type="box" size=".3 .5 .01" pos=".65 0 -.45" rgba=".45 .33 .22 1"/>
    <geom type="box" size=".05 .05 .05" pos=".8 -.1 -.39" rgba=".2 .5 .3 1"/>
    <body>
      <joint name="pitch" axis="0 1 0" range="{RANGES[0]}"/>
      <joint name="roll" axis="0 0 1" range="{RANGES[1]}"/>
      <geom type="capsule" fromto="0 0 0 .2 0 0" size=".02"/>
      <body name="elbow" pos=".2 0 0">
        <joint name="yaw" axis="1 0 0" range="{RANGES[2]}"/>
        <joint name="bend" axis="0 0 -1" range="{RANGES[3]}"/>
        <geom type="sphere" size=".028" rgba=".2 .4 .8 1"/>
        <geom type="capsule" fromto="0 0 0 .18 0 0" size=".017"/>
        <body name="hand" pos=".22 0 0">
          <geom type="ellipsoid" size=".045 .03 .014" rgba=".9 .45 .1 1"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <velocity joint="pitch"/><velocity joint="roll"/><velocity joint="yaw"/><velocity joint="bend"/>
  </actuator>
</mujoco>
"""


class Arm(CameraEnv):
    """An action of 1 turns a joint by about 2 degrees. The reward is 1 while the hand is near its goal position.

    :param level: 1 starts with one joint 5 to 10 degrees from the goal, 2 with every joint that far, 3 anywhere.
    """

    def __init__(self, level: int = 3, render_mode: str | None = None) -> None:
        if level not in (1, 2, 3):
            raise ValueError(f"level must be 1, 2 or 3, but it is {level!r}.")
        with explain_simulator_errors():
            from dm_control import mujoco
        super().__init__(mujoco.Physics.from_xml_string(MODEL), 64, 0, render_mode)
        self.level = level
        self._joint_space = spaces.Box(*LIMITS.astype(np.float32))
        self.observation_space = spaces.Dict({"camera": self.observation_space, JOINTS: self._joint_space})
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.physics.reset()
        while True:
            self.goal_pose = self.np_random.uniform(LIMITS[0], LIMITS[1])
            is_visible, self._goal_position = self._set_pose(self.goal_pose), self._get_hand_position()
            if is_visible and self._set_pose(self._sample_start_pose()):
                break
        self._gains = MAX_SPEED * (1 + self.np_random.uniform(-GAIN_ERROR, GAIN_ERROR, 4))
        self._step_count = 0
        return self._read_sensors()

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.physics.data.ctrl[:] = self._gains * np.clip(action, -1, 1)
        self.physics.step(SUBSTEPS)
        self._step_count += 1
        observation, info = self._read_sensors()
        return observation, float(info["is_success"]), False, self._step_count >= EPISODE_STEPS, info

    def render_goal(self) -> np.ndarray:
        """The arm in this episode's goal pose."""
        return self.picture_of(self.goal_pose)

    def _sample_start_pose(self) -> np.ndarray:
        rng = self.np_random
        if self.level == 3:
            return rng.uniform(LIMITS[0], LIMITS[1])
        joint_mask = np.ones(4) if self.level == 2 else np.eye(4)[rng.integers(4)]
        return self.goal_pose + joint_mask * rng.choice([-1, 1], 4) * rng.uniform(
            START_OFFSET_RANGE[0], START_OFFSET_RANGE[1], 4
        )

    def _set_pose(self, pose: np.ndarray) -> bool:
        """Put the arm in ``pose``. Returns whether that is within the limits, with the elbow and the hand in view."""
        data = self.physics.data
        data.qpos[:] = pose
        self.physics.forward()
        points = (self.physics.named.data.xpos[["elbow", "hand"]] - data.cam_xpos[0]) @ data.cam_xmat[0].reshape(3, 3)
        in_view = np.abs(points[:, :2]) < -0.9 * points[:, 2:] * np.tan(np.radians(FIELD_OF_VIEW / 2))
        return bool(in_view.all() and (pose >= LIMITS[0]).all() and (pose <= LIMITS[1]).all())

    def _get_hand_position(self) -> np.ndarray:
        return self.physics.named.data.xpos["hand"].copy()

    def _read_sensors(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        joints = np.clip(self.physics.data.qpos.astype(np.float32), self._joint_space.low, self._joint_space.high)
        distance = float(np.linalg.norm(self._get_hand_position() - self._goal_position))
        return {"camera": self.render_camera(), JOINTS: joints}, {
            "is_success": distance <= TOLERANCE,
            "distance": distance,
        }


def make_arm(level: int = 3, render_mode: str | None = None) -> gym.Env:
    """The arm with a new goal picture in each episode."""
    return make_with_render_mode(
        lambda mode: GoalImageWrapper(Arm(level, mode), Arm.render_goal, keep=[JOINTS]), render_mode
    )
