"""Small environments for the benchmarks, and ways to build a task from public parts, as a user would."""

import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_caif import DmControlPixels, GoalImageWrapper, RenderedPixels
from sb3_caif.envs.opengl import prepare_rendering


def draw_disc(side, center, radius):
    """(side, side) coverage from 0 to 1, with a soft edge."""
    rows, columns = np.ogrid[:side, :side]
    return np.clip(radius - np.hypot(rows - center[0], columns - center[1]), 0, 1)


class PuckEnv(gym.Env):
    """A finger pushes a puck to the middle of a 64x64 image. Both start anywhere."""

    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    TARGET, CONTACT_DISTANCE, TOLERANCE, EPISODE_STEPS = np.array([32.0, 32.0]), 10, 4, 60

    @staticmethod
    def draw(finger, puck):
        frame = np.full((64, 64, 3), 30.0)
        frame[..., 0] += 220 * draw_disc(64, puck, 6)
        frame[..., 2] += 220 * draw_disc(64, finger, 4)
        return frame.astype(np.uint8)

    def _sample_position(self, margin, avoided, clearance):
        while np.linalg.norm((position := self.np_random.uniform(margin, 64 - margin, 2)) - avoided) < clearance:
            pass
        return position

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.puck = self._sample_position(16, self.TARGET, 8)
        self.finger, self.step_count = self._sample_position(4, self.puck, 11), 0
        return self.draw(self.finger, self.puck), {}

    def step(self, action):
        for _ in range(3):
            self.finger = (self.finger + np.clip(action, -1, 1)).clip(2, 62)
            gap = max(np.linalg.norm(self.puck - self.finger), 1e-6)
            if gap < self.CONTACT_DISTANCE:
                self.puck = (self.finger + (self.puck - self.finger) * self.CONTACT_DISTANCE / gap).clip(13, 51)
        self.step_count += 1
        is_success = bool(np.linalg.norm(self.puck - self.TARGET) < self.TOLERANCE)
        frame, truncated = self.draw(self.finger, self.puck), self.step_count == self.EPISODE_STEPS
        return frame, float(is_success), False, truncated, {"is_success": is_success}


class ClutterEnv(gym.Env):
    """A dot moves to a corner. A square that it cannot move lies elsewhere in each episode, and in the goal."""

    observation_space = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    TARGET, TOLERANCE, EPISODE_STEPS = np.array([24.0, 8.0]), 2.5, 50

    @staticmethod
    def draw(dot, corner):
        frame = np.full((32, 32, 3), 30.0)
        frame[..., 0] += 220 * draw_disc(32, dot, 3)
        frame[corner[0] : corner[0] + 7, corner[1] : corner[1] + 7, 1] = 230
        return frame.astype(np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dot, self.corner, self.step_count = self.np_random.uniform(2, 30, 2), self.np_random.integers(0, 25, 2), 0
        return self.draw(self.dot, self.corner), {}

    def step(self, action):
        self.dot = (self.dot + 1.5 * np.clip(action, -1, 1)).clip(2, 30)
        self.step_count += 1
        is_success = bool(np.linalg.norm(self.dot - self.TARGET) < self.TOLERANCE)
        frame, truncated = self.draw(self.dot, self.corner), self.step_count == self.EPISODE_STEPS
        return frame, float(is_success), False, truncated, {"is_success": is_success}


class GreyClutterEnv(ClutterEnv):
    """The square shares a colour channel with the dot, as a grey object does with any other."""

    @staticmethod
    def draw(dot, corner):
        frame = np.full((32, 32, 3), 30.0)
        frame[corner[0] : corner[0] + 7, corner[1] : corner[1] + 7] = 150
        coverage = draw_disc(32, dot, 3)[..., None]
        return (frame * (1 - coverage) + coverage * (250, 30, 30)).astype(np.uint8)


class RepeatAction(gym.Wrapper):
    """Applies each action several times, and sums the rewards."""

    def __init__(self, env, count):
        super().__init__(env)
        self.count = count

    def step(self, action):
        rewards = []
        while True:
            observation, reward, terminated, truncated, info = self.env.step(action)
            rewards.append(float(reward))
            if terminated or truncated or len(rewards) == self.count:
                return observation, sum(rewards), terminated, truncated, info


def make_push():
    return GoalImageWrapper(PuckEnv(), PuckEnv.draw(np.add(PuckEnv.TARGET, (0, 12)), PuckEnv.TARGET))


def make_masked_push():
    """The goal shows the finger parked in a corner, and the mask keeps only the area around the target."""
    mask = draw_disc(64, PuckEnv.TARGET, 10) > 0
    return GoalImageWrapper(PuckEnv(), PuckEnv.draw((5, 5), PuckEnv.TARGET), mask=mask)


def make_clutter(env_class=ClutterEnv):
    return GoalImageWrapper(env_class(), env_class.draw(env_class.TARGET, (5, 18)))


def make_noisy_clutter():
    """Each pixel has Gaussian noise of 4 levels, as from a camera."""
    env = ClutterEnv()

    def add_noise(frame):
        return env.np_random.normal(frame, 4).round().clip(0, 255).astype(np.uint8)

    noisy_env = gym.wrappers.TransformObservation(env, add_noise, env.observation_space)
    return GoalImageWrapper(noisy_env, ClutterEnv.draw(ClutterEnv.TARGET, (5, 18)))


def make_control_task(domain, task, goal_pose):
    env = DmControlPixels(domain, task)
    return GoalImageWrapper(env, env.picture_of(goal_pose))


def make_rendered_task(env_id, goal_attributes, repeat_count=1):
    """The goal is what the environment renders with ``goal_attributes`` set."""
    env = RenderedPixels(RepeatAction(gym.make(env_id, render_mode="rgb_array"), repeat_count))
    env.reset(seed=0)
    for name, value in goal_attributes.items():
        setattr(env.unwrapped, name, value)
    return GoalImageWrapper(env, env.observation(None))


def make_robotics_task(env_id, **env_kwargs):
    prepare_rendering()
    import gymnasium_robotics

    # gymnasium-robotics 1.4.2 compares MuJoCo 4's joint enums with NumPy integers, which are never equal to them.
    import mujoco
    from gymnasium_robotics.utils import mujoco_utils

    joint_types = SimpleNamespace(**{name: int(value) for name, value in mujoco.mjtJoint.__members__.items()})
    mujoco_utils.mujoco = SimpleNamespace(**vars(mujoco) | {"mjtJoint": joint_types})
    gym.register_envs(gymnasium_robotics)
    return gym.make(env_id, **env_kwargs)


class PixelFetch(gym.ObservationWrapper):
    """A camera, and the arm's joint angles. The marker of the target is hidden, so that only the goal shows it."""

    def __init__(self, env):
        super().__init__(env)
        robot = env.unwrapped
        robot.model.site_rgba[:] = robot.model.light_castshadow[:] = robot.model.mat_reflectance[:] = 0
        joints = spaces.Box(-np.inf, np.inf, robot.data.qpos.shape, np.float64)
        self.observation_space = spaces.Dict(camera=spaces.Box(0, 255, (64, 64, 3), np.uint8), joints=joints)

    def observation(self, observation):
        return {"camera": self.env.render(), "joints": self.unwrapped.data.qpos.copy()}

    def draw_goal(self):
        """Drives the gripper to the target, takes the picture, and restores the simulation."""
        import mujoco

        robot, saved = self.unwrapped, copy.copy(self.unwrapped.data)
        for _ in range(12):
            robot.step(np.append(20 * (robot.goal - robot._get_obs()["achieved_goal"]), 0).clip(-1, 1))
        picture = self.env.render()
        mujoco.mj_copyData(robot.data, robot.model, saved)
        return picture


def make_pixel_fetch_reach():
    env = make_robotics_task("FetchReach-v4", render_mode="rgb_array", width=64, height=64)
    env.unwrapped.mujoco_renderer.default_cam_config.update(distance=0.9, lookat=np.array([1.34, 0.75, 0.6]))
    return GoalImageWrapper(PixelFetch(env), PixelFetch.draw_goal)
