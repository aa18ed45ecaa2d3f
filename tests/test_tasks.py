import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

from sb3_caif.envs.reacher import compute_fingertip_position

TASKS = [name for name in gym.registry if name.startswith("caif/")]
LEFT, RIGHT, FORWARD, PICK_UP, TOGGLE = 0, 1, 2, 3, 5


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped version")
@pytest.mark.parametrize("task", TASKS)
def test_tasks_pass_both_checkers(task, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with gym.make(task, render_mode="rgb_array") as env:
        gymnasium_check(env)
        sb3_check(env)
        observation, info = env.reset(seed=0)
        assert observation["observation"].shape == observation["desired_goal"].shape == (64, 64, 3)
        assert info["is_success"] is False
        assert env.render().ndim == 3


@pytest.mark.parametrize(
    ("task", "option"), [("MiniGrid-Empty-6x6", "either_heading"), ("Reacher-Easy", "either_elbow")]
)
def test_a_task_with_two_pictures_is_made_again_from_its_spec(task, option):
    with gym.make(f"caif/{task}-v0", **{option: True}) as first, first.spec.make() as env:
        observation = env.reset(seed=0)[0]
    assert not np.array_equal(observation["desired_goal"], observation["desired_goal_2"])


def test_walking_to_the_green_tile_shows_the_goal_picture():
    env = gym.make("caif/MiniGrid-Empty-6x6-v0")
    env.reset(seed=0)
    for action in [RIGHT, FORWARD, FORWARD, FORWARD, LEFT, FORWARD, FORWARD, FORWARD]:
        observation, reward, terminated, _, info = env.step(action)
        assert np.array_equal(observation["observation"], observation["desired_goal"]) == terminated
    assert terminated and info["is_success"] and reward == pytest.approx(0.95)


@pytest.mark.parametrize("either_heading", [False, True])
@pytest.mark.parametrize("name", ["LavaGapS5", "DoorKey-5x5"])
def test_the_goal_picture_can_be_reached_in_every_layout(name, either_heading):
    for seed in range(6):
        env = gym.make(f"caif/MiniGrid-{name}-v0", either_heading=either_heading)
        goals = {part.tobytes() for key, part in env.reset(seed=seed)[0].items() if key != "observation"}
        frontier, seen, success_frames = [env], set(), set()
        for before in frontier:
            for action in (LEFT, FORWARD, PICK_UP, TOGGLE):
                observation, _, terminated, _, info = (after := copy.deepcopy(before)).step(action)
                if info["is_success"]:
                    success_frames.add(observation["observation"].tobytes())
                elif not terminated and (state := after.unwrapped.hash()) not in seen:
                    seen.add(state)
                    frontier.append(after)
        assert len(goals) == 1 + either_heading and len(success_frames) == 1 and success_frames <= goals


def test_a_pose_succeeds_only_if_the_fingertip_is_held_to_the_end():
    with gym.make("caif/Reacher-Pose-v0") as env:
        arm, goals = env.unwrapped, [env.reset(seed=seed)[0]["desired_goal"] for seed in (0, 1, 0)]
        assert np.array_equal(goals[0], goals[2]) and not np.array_equal(goals[0], goals[1])
        for arrival in (80, 81):
            env.reset(seed=0)
            for step in range(100):
                arm.physics.data.qpos[:] = arm.pose + np.array([step < arrival, 0])
                observation, reward, _, truncated, info = env.step(np.zeros(2, np.float32))
                assert truncated == (step == 99) and reward == (step >= arrival)
            assert info["is_success"] == (arrival == 80)
        assert np.abs(observation["observation"].astype(int) - observation["desired_goal"]).mean() < 0.05
        np.testing.assert_allclose(
            compute_fingertip_position(arm.pose), arm.physics.named.data.geom_xpos["finger", :2], atol=1e-4
        )


def test_the_grid_view_is_minigrids_own_rendering():
    env, rng = gym.make("caif/MiniGrid-Empty-8x8-v0"), np.random.default_rng(0)
    env.reset(seed=0)
    for action in rng.integers(3, size=20):
        frame = env.step(action)[0]["observation"]
        np.testing.assert_array_equal(frame[:63, :63], env.unwrapped.get_frame(tile_size=9, agent_pov=True))


@pytest.mark.parametrize("level", ["Easy", "Hard"])
def test_holding_the_pictured_pose_earns_the_full_return(level):
    with gym.make(f"caif/Reacher-{level}-v0") as env:
        starts = [env.reset(seed=seed)[0]["observation"] for seed in (0, 1, 0)]
        assert np.array_equal(starts[0], starts[2]) and not np.array_equal(starts[0], starts[1])
        env.unwrapped.physics.data.qpos[:] = 2.0513, 1.2442
        env.unwrapped.physics.forward()
        steps = [env.step(np.zeros(2, np.float32)) for _ in range(500)]
    observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    assert sum(rewards) == 1000 and infos[-1]["is_success"]
    assert not any(terminated) and truncated.index(True) == 499
    assert np.abs(observations[-1]["observation"].astype(int) - observations[-1]["desired_goal"]).mean() < 0.05


def test_importing_the_package_loads_no_simulator():
    code = "import sys, sb3_caif; assert not {'minigrid', 'mujoco', 'triton', 'rl_zoo3', 'optuna'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
