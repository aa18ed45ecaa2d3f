"""MuJoCo renderers that share a process with each other and with PyTorch."""

import copy
import ctypes.util
import gc
import itertools
import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from sb3_caif import DmControlPixels, RenderedPixels


def make_gymnasium_env(env_id="Reacher-v5", render_mode="rgb_array"):
    return gym.make(env_id, render_mode=render_mode, width=96, height=96)


def make_shimmy_env():
    env = gym.make("shimmy:dm_control/cartpole-swingup-v0", render_mode="rgb_array", render_kwargs={"height": 32})
    return RenderedPixels(env, 32)


ENV_FACTORIES = {
    "RenderedPixels": lambda: RenderedPixels(make_gymnasium_env()),
    "AddRenderObservation": lambda: gym.wrappers.AddRenderObservation(make_gymnasium_env("InvertedPendulum-v5")),
    "task": lambda: gym.make("caif/Reacher-Distracting-v0"),
    "shimmy": make_shimmy_env,
}


def render_first_frame(env):
    observation = env.reset(seed=0)[0]
    return observation["observation"] if isinstance(observation, dict) else observation


def run_headless(code, **variables):
    environ = {
        key: value for key, value in os.environ.items() if key not in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    }
    code = f"import gymnasium as gym\n{code}"
    result = subprocess.run([sys.executable, "-c", code], env=environ | variables, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


@pytest.mark.parametrize(("name", "other_name"), list(itertools.product(ENV_FACTORIES, repeat=2)))
def test_frames_are_unchanged_when_another_renderer_is_used_closed_or_collected(name, other_name):
    with ENV_FACTORIES[name]() as env:
        expected = render_first_frame(env)
        assert expected.std() > 5
        for is_closed in (True, False):
            other = ENV_FACTORIES[other_name]()
            render_first_frame(other)
            np.testing.assert_array_equal(render_first_frame(env), expected)
            if is_closed:
                other.close()
            del other
            gc.collect()
            np.testing.assert_array_equal(render_first_frame(env), expected)


@pytest.mark.parametrize("backend", ["", "osmesa"])
def test_rendering_then_training_needs_no_display_and_exits_cleanly(backend):
    if backend and not ctypes.util.find_library("OSMesa"):
        pytest.skip("OSMesa is not installed")
    code = """
from sb3_caif import ContrastiveAIF, GoalImageWrapper, RenderedPixels
task = gym.make("caif/Reacher-Easy-v0")
expected = task.reset(seed=0)[0]["observation"]
env = RenderedPixels(gym.make("Reacher-v5", render_mode="rgb_array"))
ContrastiveAIF("CnnPolicy", GoalImageWrapper(env, env.reset()[0]), learning_starts=16).learn(16)
assert (task.reset(seed=0)[0]["observation"] == expected).all()
"""
    assert "DeprecationWarning" not in run_headless(code, **({"MUJOCO_GL": backend} if backend else {}))


def test_an_environment_that_rendered_before_the_import_trains():
    code = """
env = gym.wrappers.AddRenderObservation(gym.make("Reacher-v5", render_mode="rgb_array", width=64, height=64))
expected = env.reset(seed=0)[0]
from sb3_caif import ContrastiveAIF, GoalImageWrapper
gym.make("caif/Reacher-Easy-v0").reset()
ContrastiveAIF("CnnPolicy", GoalImageWrapper(env, expected), learning_starts=16).learn(16)
assert (env.reset(seed=0)[0] == expected).all()
"""
    assert "DeprecationWarning" not in run_headless(code, MUJOCO_GL="egl")


@pytest.mark.parametrize("imports", ["shimmy, sb3_caif", "sb3_caif, shimmy"])
def test_tasks_render_without_warnings_in_any_import_order(imports):
    code = f"""
import {imports}
env = gym.make("caif/Reacher-Easy-v0")
env.reset()
assert env.step(env.action_space.sample())[0]["observation"].std() > 5
"""
    assert "Setting the shape" not in run_headless(code)


def test_frames_can_exceed_the_models_framebuffer():
    with DmControlPixels("cartpole", "swingup", size=704) as large, DmControlPixels("cartpole", "swingup") as small:
        downsampled = render_first_frame(large).reshape(64, 11, 64, 11, 3).mean((1, 3))
        assert np.abs(downsampled - render_first_frame(small)).mean() < 3


@pytest.mark.parametrize("task", ["Reacher-Easy", "Reacher-Pose", "Reacher-Distracting", "Arm-Pose", "Push"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))], ids=["copy", "pickle"])
def test_a_copy_continues_the_episode_and_outlives_the_original(task, clone):
    def run_steps(env):
        return [*(env.step(np.ones(env.action_space.shape, np.float32)) for _ in range(3)), env.reset()]

    with gym.make(f"caif/{task}-v0") as original:
        original.reset(seed=0)
        original.step(original.action_space.sample())
        duplicate = clone(original)
        expected = run_steps(original)
    with duplicate:
        np.testing.assert_equal(run_steps(duplicate), expected)


@pytest.mark.parametrize("task", ["Reacher-Easy", "Reacher-Distracting", "Arm-Pose", "Push", "MiniGrid-Empty-6x6"])
def test_tasks_refuse_an_unsupported_render_mode(task):
    with pytest.raises(ValueError, match=r"render_mode must .* 'depth_array'"):
        gym.make(f"caif/{task}-v0", render_mode="depth_array")


@pytest.mark.parametrize(
    ("name", "value"),
    [("render_mode", "depth_array"), ("render_mode", "human"), ("size", 10**5), ("camera", 7), ("camera", "side")],
)
def test_invalid_camera_settings_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must"):
        DmControlPixels("cartpole", "swingup", **{name: value})


def test_a_missing_simulator_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    with pytest.raises(ModuleNotFoundError, match="pip install --no-deps dm-control"):
        gym.make("caif/Reacher-Easy-v0")
