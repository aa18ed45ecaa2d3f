"""Real signals, real limits on the disk, and environments that misdescribe themselves."""

import os
import resource
import signal
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from gymnasium import spaces
from helpers import IMAGE, Noise, copy_weights, has_same_weights, make_goal_env, make_small_agent
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_caif import GoalImageWrapper
from sb3_caif.data import memory

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def run_in_child(action):
    if not (child := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_killed_save_leaves_the_old_file_and_the_next_save_tidies_up(agent, make_agent, tmp_path):
    model = make_agent().learn(32)
    model.save(path := tmp_path / "agent [1].zip")
    before = copy_weights(model)
    model.learn(16)

    def killed_half_way():
        write = th.save
        th.save = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))
        model.save(path)

    assert run_in_child(killed_half_way) == -signal.SIGKILL
    assert has_same_weights(before, copy_weights(agent.load(path))) and len(list(tmp_path.iterdir())) == 2
    model.save(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
def test_a_save_that_the_disk_refuses_says_so_and_leaves_the_old_file(make_agent, method, tmp_path):
    save = getattr(make_agent().learn(32), method)
    save(path := tmp_path / "file.zip")
    before = path.read_bytes()

    def out_of_space():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 4,) * 2)
        with pytest.raises(OSError, match="too large"):
            save(path)

    assert run_in_child(out_of_space) == 0
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_ctrl_c_at_any_moment_leaves_a_model_that_saves_and_resumes(agent, make_agent, tmp_path):
    model, handler = make_agent(buffer_size=40).learn(32), signal.signal(signal.SIGINT, signal.default_int_handler)
    for delay in np.random.default_rng(0).uniform(0.01, 0.06, 6):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            model.learn(20_000, reset_num_timesteps=False)
        assert th.is_grad_enabled() and not th.is_autocast_enabled("cpu")
        model.save(tmp_path / "agent")
        model.save_replay_buffer(tmp_path / "replay")
    signal.signal(signal.SIGINT, handler)
    loaded = agent.load(tmp_path / "agent", make_goal_env())
    loaded.load_replay_buffer(tmp_path / "replay")
    updates = loaded._n_updates
    assert loaded.learn(16)._n_updates == updates + 2


def test_replay_that_cannot_fit_in_the_machine_or_its_container_is_refused(make_agent, monkeypatch, tmp_path):
    with pytest.raises(ValueError, match=r"needs up to 12\d\d\.\d GB"):  # 64 * 64 * 3 bytes for each frame
        make_agent(make_goal_env(spaces.Box(0, 255, (256, 256, 3), np.uint8)), buffer_size=1e8).learn(1e8)
    monkeypatch.setattr(memory, "CGROUP_DIRECTORY", tmp_path)
    (limit := tmp_path / "memory.max").write_text("max\n")
    assert make_agent().learn(200_000, lambda *_: False).num_timesteps == 1
    limit.write_text(f"{psutil.Process().memory_info().rss + 500_000_000}\n")
    with pytest.raises(ValueError, match=r"200000 more frames, needs up to 0\.7 GB, and 0\.5 GB are available"):
        make_agent().learn(200_000)


class Dim(Noise):
    """Gives floats from 0 to 1, whatever its space says."""

    def observe(self):
        return self.np_random.random(self.observation_space.shape, np.float32)


@pytest.mark.parametrize(("dtype", "cause"), [(np.uint8, "disagrees with its space"), (np.float32, r"Box\(0, 1\)")])
def test_pixels_from_0_to_1_in_a_space_up_to_255_are_refused(make_agent, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        make_agent(GoalImageWrapper(Dim(spaces.Box(0, 255, IMAGE.shape, dtype)), IMAGE.sample())).learn(32)


def test_they_are_refused_without_a_goal_wrapper_too():
    with pytest.raises(ValueError, match="disagrees with its space"):
        make_small_agent(Dim(), variant="dreamer").learn(1)
    with pytest.raises(ValueError, match="disagrees with its space"):
        make_small_agent(DummyVecEnv([lambda: Dim(length=None)]), variant="dreamer").learn(32)


def test_normalised_observations_are_refused_inside_a_vector_environment():
    with pytest.raises(ValueError, match="NormalizeObservation"):
        make_small_agent(
            DummyVecEnv([lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))]), variant="dreamer"
        )


def test_a_stack_of_grey_frames_with_a_stacked_goal_trains(make_agent):
    env = gym.wrappers.FrameStackObservation(make_goal_env(spaces.Box(0, 255, (32, 32), np.uint8)), 3)
    model = make_agent(env).learn(32)
    assert model._n_updates == 4 and not model.replay_buffer.has_several_goals()


def test_a_non_finite_observation_or_action_is_named_and_the_weights_are_kept(make_agent):
    env = make_goal_env(spaces.Box(-1, 1, (3,), np.float32))
    model = make_agent(env).learn(32)
    before = copy_weights(model)
    env.unwrapped.observe = lambda: np.full(3, np.inf, np.float32)
    with pytest.raises(ValueError, match="'observation' holds a value that is not finite"):
        model.learn(32)
    state = tuple(part * np.nan for part in model.policy.initial_state(1))
    with pytest.raises(ValueError, match="action is not finite"):
        model.predict(env.observation_space.sample(), state)
    assert has_same_weights(before, copy_weights(model))
