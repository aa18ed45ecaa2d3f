"""A two-joint arm that pushes a block across a table, seen by a scene camera and a wrist camera."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_caif.data.goals import JOINTS
from sb3_caif.envs.control import CameraEnv, explain_simulator_errors
from sb3_caif.envs.goal import GoalImageWrapper
from sb3_caif.envs.render_modes import make_with_render_mode

BASE, LINK_LENGTH = np.array([0.0, 0.34]), 0.3  # metres; the target is the origin
HAND_RANGE, BLOCK_RANGE, START_RANGE = 0.2, 0.125, 0.1  # half the sides of the squares that they stay in
BLOCK_HALF_SIDE, HAND_RADIUS = 0.03, 0.02
TOLERANCE = 0.03
MAX_HAND_STEP = 0.025
PARKED_HAND = np.array([-0.19, 0.19])
EPISODE_STEPS = 60
SUBSTEP_COUNT = 20
SCENE_SIZE, WRIST_SIZE = 64, 32
MASK_RADIUS = 9  # pixels around the target

MODEL = f"""
<mujoco>
  <compiler angle="radian"/>
  <option timestep=".005" gravity="0 0 0" integrator="implicitfast"/>
  <visual>
    <headlight ambient=".6 .6 .6" diffuse=".3 .3 .3" specular="0 0 0"/>
    <quality numslices="10" numstacks="4" numquads="1"/>
  </visual>
  <default>
    <geom contype="0" conaffinity="0" rgba=".5 .5 .55 1" density="100"/>
    <position kp="150" dampratio="1"/>
  </default>
  <worldbody>
    <camera name="scene" pos="0 -.25 .75" xyaxes="1 0 0 0 3 1" fovy="33"/>
    <geom name="table" type="plane" size="1 1 1" rgba=".42 .38 .32 1"/>
    <geom type="cylinder" size=".03 .06" pos="{BASE[0]} {BASE[1]} .06"/>
    <body pos="{BASE[0]} {BASE[1]} .1">
      <joint name="shoulder" axis="0 0 1" armature=".01"/>
      <geom type="capsule" fromto="0 0 0 {LINK_LENGTH} 0 0" size=".008"/>
      <body pos="{LINK_LENGTH} 0 0">
        <joint name="elbow" axis="0 0 1" armature=".01"/>
        <geom type="capsule" fromto="0 0 0 {LINK_LENGTH} 0 0" size=".008"/>
        <body name="hand" pos="{LINK_LENGTH} 0 -.07">
          <geom type="cylinder" size="{HAND_RADIUS} .025" rgba=".1 .4 1 1" contype="1" condim="1"/>
          <geom type="capsule" fromto="0 0 0 0 0 .07" size=".006"/>
          <camera name="wrist" pos=".015 0 .13" xyaxes="0 -1 0 1 0 0" fovy="90"/>
        </body>
      </body>
    </body>
    <body name="block" pos="0 0 .02">
      <joint type="slide" axis="1 0 0" damping="5" range="-{BLOCK_RANGE} {BLOCK_RANGE}"/>
      <joint type="slide" axis="0 1 0" damping="5" range="-{BLOCK_RANGE} {BLOCK_RANGE}"/>
      <joint axis="0 0 1" damping=".01"/>
      <geom type="box" size="{BLOCK_HALF_SIDE} {BLOCK_HALF_SIDE} .02" rgba="1 .15 .1 1" conaffinity="1" condim="1"
        density="1000"/>
    </body>
  </worldbody>
  <actuator><position joint="shoulder"/><position joint="elbow"/></actuator>
</mujoco>
"""


def compute_joint_angles(hand: np.ndarray) -> np.ndarray:
    """The shoulder and elbow angles that put the hand at a point of the table."""
    offset = hand - BASE
    elbow = 2 * np.arccos(np.linalg.norm(offset) / (2 * LINK_LENGTH))
    return np.array([np.arctan2(offset[1], offset[0]) - elbow / 2, elbow])


class Push(CameraEnv):
    """An action moves the hand by up to 2.5 cm along each side. The reward is 1 with the block in the middle."""

    def __init__(self, render_mode: str | None = None) -> None:
        with explain_simulator_errors():
            from dm_control import mujoco
        super().__init__(mujoco.Physics.from_xml_string(MODEL), SCENE_SIZE, "scene", render_mode)
        wrist, joints = spaces.Box(0, 255, (WRIST_SIZE, WRIST_SIZE, 3), np.uint8), spaces.Box(-np.pi - 1, np.pi, (2,))
        self.observation_space = spaces.Dict({"scene": self.observation_space, "wrist": wrist, JOINTS: joints})
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    @property
    def block_position(self) -> np.ndarray:
        """In metres from the target."""
        return self.physics.data.qpos[2:4].copy()

    @property
    def hand_position(self) -> np.ndarray:
        """In metres from the target."""
        return self.physics.named.data.xpos["hand", :2].copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        block = hand = np.zeros(2)
        while np.linalg.norm(block) < 2 * TOLERANCE or np.linalg.norm(hand - block) < 2 * BLOCK_HALF_SIDE + HAND_RADIUS:
            block, hand = (self.np_random.uniform(-limit, limit, 2) for limit in (START_RANGE, HAND_RANGE))
        with self.physics.reset_context():
            self.physics.data.qpos[:] = [*compute_joint_angles(hand), *block, self.np_random.uniform(0, np.pi / 2)]
        self._step_count = 0
        return self._observe()

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        hand = np.clip(self.hand_position + MAX_HAND_STEP * np.clip(action, -1, 1), -HAND_RANGE, HAND_RANGE)
        self.physics.data.ctrl[:] = compute_joint_angles(hand)
        self.physics.step(SUBSTEP_COUNT)
        self._step_count += 1
        observation, info = self._observe()
        return observation, float(info["is_success"]), False, self._step_count >= EPISODE_STEPS, info

    def render_goal(self) -> np.ndarray:
        """The block on the target, and the hand parked in a corner."""
        return self.picture_of([*compute_joint_angles(PARKED_HAND), 0, 0, 0])

    def make_goal_mask(self) -> np.ndarray:
        """True around the target, so that it does not matter where the arm is."""
        rows, columns = np.ogrid[:SCENE_SIZE, :SCENE_SIZE]
        return np.hypot(rows - 30.5, columns - 31.5) <= MASK_RADIUS

    def _observe(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        joints, distance = self.physics.data.qpos[:2].astype(np.float32), float(np.linalg.norm(self.block_position))
        wrist = self.get_camera("wrist", WRIST_SIZE).render().copy()
        observation = {"scene": self.render_camera(), "wrist": wrist, JOINTS: joints}
        return observation, {"is_success": distance <= TOLERANCE, "distance": distance}


def choose_scripted_action(env: Push) -> np.ndarray:
    """What a demonstrator who knows the simulator's state does: go round the block, then push it to the target."""
    block, hand = env.block_position, env.hand_position
    if np.linalg.norm(block) < TOLERANCE / 3:
        return np.zeros(2, np.float32)
    outward, offset, clearance = block / np.linalg.norm(block), hand - block, 2 * BLOCK_HALF_SIDE + HAND_RADIUS
    angle = np.arctan2(offset[0] * outward[1] - offset[1] * outward[0], offset @ outward)
    if abs(angle) < 0.4:
        destination = block + outward * (BLOCK_HALF_SIDE + HAND_RADIUS - min(0.02, float(np.linalg.norm(block))))
    else:
        bearing = np.arctan2(offset[1], offset[0]) + np.clip(angle, -0.5, 0.5)
        destination = block + clearance * np.array([np.cos(bearing), np.sin(bearing)])
    step = (destination - hand) / MAX_HAND_STEP
    return (step / max(1, abs(step).max())).astype(np.float32)


def make_push(render_mode: str | None = None) -> gym.Env:
    """The arm, with a goal for the scene camera whose mask leaves only the block."""

    def make_env(mode: str | None) -> gym.Env:
        # Functions, because Gymnasium compares a wrapper's arguments when it makes an environment from a spec.
        return GoalImageWrapper(Push(mode), Push.render_goal, key="scene", mask=Push.make_goal_mask)

    return make_with_render_mode(make_env, render_mode)
