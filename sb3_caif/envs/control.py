"""Any task of dm_control's suite as a pixel environment."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pydantic import Field

from sb3_caif.envs.opengl import OPENGL_ADVICE, prepare_rendering
from sb3_caif.envs.render_modes import check_render_mode
from sb3_caif.settings import Size, check_value

STEP_SECONDS = 0.08
VIDEO_SIDE = 256
ImageSide = Annotated[Size, Field(le=4096)]


@contextmanager
def explain_simulator_errors() -> Iterator[None]:
    """A context in which to import dm_control and first render. It names what is missing if either fails."""
    prepare_rendering()
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"MuJoCo tasks need the module {error.name}. On Python 3.14, in a clone of sb3_caif, run "
            '`pip install ".[dm-control]"` and then `pip install --no-deps dm-control` (with uv, `uv pip install`).'
        ) from error
    except Exception as error:  # each OpenGL backend fails with exceptions of its own
        raise RuntimeError(f"{OPENGL_ADVICE} (MUJOCO_GL={os.environ.get('MUJOCO_GL')}: {error})") from error


class CameraEnv(gym.Env):
    """An environment that observes a MuJoCo simulation through one of its cameras."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}

    def __init__(self, physics: Any, size: int, camera: int | str, render_mode: str | None) -> None:
        check_render_mode(render_mode, ["rgb_array"])
        self.physics, self.render_mode, self.size = physics, render_mode, check_value("size", size, ImageSide)
        self.observation_space = spaces.Box(0, 255, (self.size, self.size, 3), np.uint8)
        model = physics.model
        names = [model.id2name(index, "camera") for index in range(model.ncam)]
        if camera not in (*range(-1, model.ncam), *names):
            raise ValueError(f"camera must be -1 (the free camera), or an index or name in {names}, not {camera!r}.")
        self.camera_id = names.index(camera) if isinstance(camera, str) else camera
        # Shadows and reflections take nine tenths of a software renderer's time.
        model.light_castshadow[:] = 0
        model.mat_reflectance[:] = 0
        model.vis.global_.offwidth = max(model.vis.global_.offwidth, self.size)
        model.vis.global_.offheight = max(model.vis.global_.offheight, self.size)
        self.render_observation: Callable[[], np.ndarray] = self.render_camera  # a wrapper may replace it
        self._cameras: dict[tuple[int | str, int], Any] = {}
        self.get_camera(self.camera_id, self.size)  # fails now if OpenGL is missing

    def get_camera(self, camera_id: int | str, size: int) -> Any:
        """dm_control's camera. It holds OpenGL resources, so a copy of the environment creates its own."""
        if (camera_id, size) not in self._cameras:
            with explain_simulator_errors():
                from dm_control import mujoco

                self._cameras[camera_id, size] = mujoco.Camera(self.physics, size, size, camera_id)
        return self._cameras[camera_id, size]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cameras": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.physics.forward()  # dm_control restores the derived quantities with actuation disabled

    def picture_of(self, pose: Sequence[float] | np.ndarray) -> np.ndarray:
        """What the camera would see with the joints at ``pose``, MuJoCo's ``qpos``. The simulation is not changed."""
        positions = self.physics.data.qpos
        if np.shape(pose) != positions.shape:
            raise ValueError(
                f"A pose has {len(positions)} numbers, not {np.shape(pose)}:\n{self.physics.named.data.qpos}"
            )
        saved_positions = positions.copy()
        positions[:] = pose
        self.physics.forward()
        image = self.render_camera()
        positions[:] = saved_positions
        self.physics.forward()
        return image

    def render(self) -> Any:
        if not self.render_mode:
            return None
        self.physics.forward()  # the user may have moved something since the last step
        frame = self.render_observation()
        scale = max(1, VIDEO_SIDE // len(frame))
        return frame.repeat(scale, 0).repeat(scale, 1)

    def close(self) -> None:
        self._cameras.clear()
        self.physics.free()

    def render_camera(self) -> np.ndarray:
        """Render the current scene, without the sky."""
        return self.get_camera(self.camera_id, self.size).render(render_flag_overrides={"skybox": False}).copy()


class DmControlPixels(CameraEnv):
    """A task of dm_control's suite, seen as square RGB pictures without shadows, reflections or sky.

    :param domain: Such as ``"cartpole"``.
    :param task: Such as ``"swingup"``.
    :param size: The side of the pictures.
    :param action_repeat: Simulator steps per action, whose rewards are summed. The default makes an action
        last about 0.08 s, so that it changes the picture.
    :param camera: The camera's number or name.
    """

    def __init__(
        self,
        domain: str,
        task: str,
        size: int = 64,
        action_repeat: int | None = None,
        camera: int | str = 0,
        render_mode: str | None = None,
    ) -> None:
        with explain_simulator_errors():
            from dm_control import suite
        if (domain, task) not in suite.ALL_TASKS:
            choices = suite.TASKS_BY_DOMAIN.get(domain) or sorted(suite.TASKS_BY_DOMAIN)
            raise ValueError(f"dm_control has no task '{domain}', '{task}'. Choose from: {', '.join(choices)}.")
        self._simulation = simulation = suite.load(domain, task, {"random": 0})
        default_repeat = max(1, round(STEP_SECONDS / simulation.control_timestep()))
        self.action_repeat = check_value(
            "action_repeat", default_repeat if action_repeat is None else action_repeat, Size
        )
        bounds = simulation.action_spec()
        self.action_space = spaces.Box(np.float32(bounds.minimum), np.float32(bounds.maximum), bounds.shape)
        super().__init__(simulation.physics, size, camera, render_mode)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._simulation.task.random.seed(int(self.np_random.integers(2**32)))
        self._simulation.reset()
        self._initialize_scene()
        return self.render_observation(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total_reward = 0.0
        for _ in range(self.action_repeat):
            timestep = self._simulation.step(action)
            self._last_reward = float(timestep.reward or 0)
            total_reward += self._last_reward
            if timestep.last():
                break
        terminated = bool(timestep.last() and timestep.discount == 0)
        return self.render_observation(), total_reward, terminated, timestep.last() and not terminated, {}

    def _initialize_scene(self) -> None:
        """Change the scene after a reset, before it is first seen."""
