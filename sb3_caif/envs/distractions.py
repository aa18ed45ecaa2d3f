"""Moving backgrounds, camera and colours for a dm_control task.

The amounts are the "easy" setting of the Distracting Control Suite (Stone et al., 2021), in its moving form.
"""

import os
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_caif.envs.backgrounds import make_default_clips, read_clips
from sb3_caif.envs.control import DmControlPixels

MAX_ANGLE = np.radians(9)
ZOOM_RANGE = (0.95, 1.15)  # of the camera's distance
CAMERA_STD, CAMERA_SPEED = 0.01, 0.04  # in metres per simulator step
ROLL_STD, ROLL_SPEED = np.pi / 3000, np.pi / 500
MAX_COLOR_OFFSET, COLOR_STD = 0.1, 0.003


@dataclass
class RandomWalk:
    """Values within bounds whose velocity is a random walk."""

    value: np.ndarray
    velocity: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray]
    std: np.ndarray
    speed: np.ndarray

    def step(self, rng: np.random.Generator) -> None:
        self.velocity = np.clip(rng.normal(self.velocity, self.std), -self.speed, self.speed)
        self.value = np.clip(self.value + self.velocity, *self.bounds)


def _compute_rotation_matrix(angles: list[float]) -> np.ndarray:
    import mujoco  # only once a rendering backend has been chosen

    quaternion, matrix = np.zeros(4), np.zeros(9)
    mujoco.mju_euler2Quat(quaternion, np.array(angles), "xyz")
    mujoco.mju_quat2Mat(matrix, quaternion)
    return matrix.reshape(3, 3)


def _whiten_sky(physics: Any) -> None:
    """Make the skybox white. Undistracted frames omit it, so it can serve as the background's mask."""
    import mujoco

    model = physics.model
    skies = np.flatnonzero(model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX)
    if not len(skies):
        raise ValueError("This task has no sky, so a background cannot be put behind it.")
    sky = skies[0]
    model.tex_data[model.tex_adr[sky] :][: model.tex_height[sky] * model.tex_width[sky] * model.tex_nchannel[sky]] = 255
    with physics.contexts.gl.make_current() as context:
        context.call(mujoco.mjr_uploadTexture, model.ptr, physics.contexts.mujoco.ptr, sky)


class Distractions(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Changes what a ``DmControlPixels`` shows, and nothing that it does. Its ``picture_of`` stays plain.

    :param backgrounds: A directory of videos, or of directories of frames, such as DAVIS. One clip is drawn per
        episode and played forwards and backwards. The default is four moving views over photographs.
    :param floor: False hides the floor, for a camera that looks down on it.
    """

    def __init__(self, env: gym.Env, backgrounds: str | os.PathLike | None = None, floor: bool = True) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, backgrounds=backgrounds, floor=floor)
        gym.Wrapper.__init__(self, env)
        if not isinstance(scene := env.unwrapped, DmControlPixels):
            raise TypeError(f"Distractions wraps a DmControlPixels, not a {type(scene).__name__}.")
        self._scene, model = scene, scene.physics.model
        if scene.camera_id < 0:
            raise ValueError("Distractions needs one of the model's own cameras, not the free one.")
        size = scene.size
        self._clips = make_default_clips(size) if backgrounds is None else read_clips(backgrounds, size)
        self._hidden_geom_ids = [
            i for i in range(model.ngeom) if not floor and model.id2name(i, "geom") in ("ground", "floor")
        ]
        self._camera_walk: RandomWalk | None = None  # drawn at an episode's first view, once the simulation is seeded
        self._color_offset = np.zeros((model.nmat, 3))
        _whiten_sky(scene.physics)
        scene.render_observation = self._render_observation

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._camera_walk = None
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        if self._camera_walk is not None:
            for _ in range(self._scene.action_repeat):
                self._camera_walk.step(self._rng)
                self._color_offset = np.clip(
                    self._rng.normal(self._color_offset, COLOR_STD), -MAX_COLOR_OFFSET, MAX_COLOR_OFFSET
                )
                self._clip_step += 1
        return self.env.step(action)

    def _sample_distractions(self) -> RandomWalk:
        # A generator of its own, so that a seed gives the same episodes with and without distractions.
        self._rng = rng = self.np_random.spawn(1)[0]
        physics, camera = self._scene.physics, self._scene.camera_id
        self._clip = self._clips[rng.integers(len(self._clips))]
        self._clip_step = rng.integers(2 * len(self._clip))
        self._color_offset = rng.uniform(-MAX_COLOR_OFFSET, MAX_COLOR_OFFSET, (physics.model.nmat, 3))
        self._distance = np.linalg.norm(physics.data.cam_xpos[camera] - physics.data.subtree_com[0])
        # Pitch, yaw, roll, and the distance as a multiple.
        low, high = np.array([-MAX_ANGLE] * 3 + [ZOOM_RANGE[0]]), np.array([MAX_ANGLE] * 3 + [ZOOM_RANGE[1]])
        std, speed = (
            np.insert(np.full(3, metres / self._distance), 2, roll)
            for metres, roll in ((CAMERA_STD, ROLL_STD), (CAMERA_SPEED, ROLL_SPEED))
        )
        return RandomWalk(rng.uniform(low, high), rng.uniform(-speed, speed), (low, high), std, speed)

    def _render_observation(self) -> np.ndarray:
        self._camera_walk = self._camera_walk or self._sample_distractions()
        scene = self._scene
        model, data, camera = scene.physics.model, scene.physics.data, scene.camera_id
        changed = position, axes, colours, geoms = (
            data.cam_xpos[camera],
            data.cam_xmat[camera].reshape(3, 3),
            model.mat_rgba,
            model.geom_rgba,
        )
        saved = [part.copy() for part in changed]
        *angles, zoom = self._camera_walk.value
        centre = position - self._distance * axes[:, 2]  # a camera looks down its own z axis
        axes[:] = axes @ _compute_rotation_matrix(angles)
        position[:] = centre + zoom * self._distance * axes[:, 2]
        colours[:, :3] = np.clip(colours[:, :3] + self._color_offset, 0, 1)
        geoms[self._hidden_geom_ids] = 0
        try:
            on_black = scene.render_camera()
            on_white = scene.get_camera(camera, scene.size).render(render_flag_overrides={"haze": False})
        finally:
            for part, original in zip(changed, saved, strict=True):
                part[:] = original
        last_index = len(self._clip) - 1
        background = self._clip[abs(self._clip_step % max(1, 2 * last_index) - last_index)]
        background_alpha = (
            on_white.astype(np.float32) - on_black
        ) / 255  # a fraction at edges, so that none is outlined
        return np.rint(on_black + background_alpha * background).clip(0, 255).astype(np.uint8)
