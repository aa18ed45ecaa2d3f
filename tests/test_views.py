"""Pixel environments in one call, and goals saved from what they show."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from helpers import Noise

from sb3_caif import DmControlPixels, GoalImageWrapper, RenderedPixels, save_goal


@pytest.mark.parametrize(
    ("domain", "task", "repeat"), [("cartpole", "swingup", 8), ("point_mass", "easy", 4), ("walker", "stand", 3)]
)
def test_a_dm_control_task_is_one_call(domain, task, repeat):
    with DmControlPixels(domain, task, size=48) as env:
        check_env(env, skip_render_check=True, skip_close_check=True)
        first, start = env.reset(seed=0)[0], env.physics.data.qpos.copy()
        assert first.shape == (48, 48, 3) and env.action_repeat == repeat
        assert (env.step(env.action_space.high)[0] != first).any()
        moved = env.physics.get_state().copy()
        np.testing.assert_array_equal(env.picture_of(start), first)
        np.testing.assert_array_equal(env.physics.get_state(), moved)


def test_an_episode_ends_at_the_simulators_time_limit_whatever_the_repeat():
    with DmControlPixels("cartpole", "balance", action_repeat=600) as env:
        env.reset(seed=0)
        assert [env.step(np.zeros(1))[2:4] for _ in range(2)] == [(False, False), (False, True)]
        assert env.physics.time() == pytest.approx(10)
        with pytest.raises(ValueError, match="2 numbers"):
            env.picture_of([0])


def test_a_saved_view_shows_the_simulation_as_it_is_now(tmp_path):
    with DmControlPixels("cartpole", "swingup", render_mode="rgb_array") as env:
        env.reset(seed=0)
        env.physics.data.qpos[:] = 0
        save_goal(tmp_path / "goal.png", env)
        goal = GoalImageWrapper(env, tmp_path / "goal.png").reset()[0]["desired_goal"]
        np.testing.assert_array_equal(goal, env.picture_of([0, 0]))


@pytest.mark.parametrize(("rendered", "observed"), [((480, 640), (64, 85)), ((1920, 1080), (114, 64))])
def test_a_render_whose_sides_do_not_divide_is_resized(rendered, observed):
    env = Noise()
    env.render_mode, env.render = "rgb_array", lambda: np.zeros((*rendered, 3), np.uint8)
    assert RenderedPixels(env).reset()[0].shape == (*observed, 3)


def test_a_wrong_task_is_refused_with_the_choices():
    for names, choice in ((("cartpole", "swing"), "swingup"), (("cup", "catch"), "ball_in_cup")):
        with pytest.raises(ValueError, match=choice):
            DmControlPixels(*names)


def test_a_screenshot_of_a_rendered_environment_is_exactly_its_observation(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = RenderedPixels(gym.make("CartPole-v1", render_mode="rgb_array"))
    save_goal(tmp_path / "goal.png", (env.reset(seed=0), env)[1])
    observation, _ = GoalImageWrapper(env, tmp_path / "goal.png").reset(seed=0)
    assert observation["observation"].shape == (64, 96, 3)
    np.testing.assert_array_equal(observation["observation"], observation["desired_goal"])
    with pytest.raises(ValueError, match="rgb_array"):
        RenderedPixels(gym.make("CartPole-v1"))


@pytest.mark.parametrize(
    ("space", "name"),
    [
        *(
            (spaces.Box(0, 255, shape, np.uint8), "g.PNG")
            for shape in [(20, 30), (1, 20, 30), (3, 20, 30), (20, 30, 3)]
        ),
        (spaces.Box(-1, 1, (20, 30, 3), np.float32), "g.NPY"),
    ],
    ids=str,
)
def test_a_saved_observation_comes_back_as_the_goal(space, name, tmp_path):
    save_goal(tmp_path / name, {"camera": (frame := space.sample()), "joints": np.zeros(2)})
    np.testing.assert_array_equal(GoalImageWrapper(Noise(space), tmp_path / name).reset()[0]["desired_goal"], frame)


def test_what_cannot_be_saved_exactly_is_refused(tmp_path):
    frame = np.zeros((20, 20, 3), np.uint8)
    for name, view, cause in [
        ("g.jpg", frame, "keep every pixel"),
        ("g.png", frame / 255, "Use .npy"),
        ("g.png", (frame, {}), "one image"),
        ("g.png", Noise(), "rgb_array"),
        ("g.png", gym.make("caif/MiniGrid-Empty-6x6-v0", render_mode="rgb_array"), "not be what the agent sees"),
    ]:
        with pytest.raises(ValueError, match=cause):
            save_goal(tmp_path / name, view)
    assert not list(tmp_path.iterdir())
