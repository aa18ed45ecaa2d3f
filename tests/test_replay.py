"""Seeded property tests: whatever is sampled really happened."""

import io
import itertools
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_caif.data import memory
from sb3_caif.data.frames import FeatureReader, FramePool
from sb3_caif.data.observations import ObservationCodec
from sb3_caif.data.replay import SequenceReplay
from sb3_caif.data.sampling import Sampler, Sampling
from sb3_caif.storage.replay_file import load_replay, save_replay

CPU = th.device("cpu")
FLOAT = np.dtype(np.float32)
Step = namedtuple("Step", "episode time terminal")


def make_replay(capacity, size):
    return SequenceReplay(capacity, {"observation": ((size,), FLOAT)}, 1)


def add_row(replay, env_index, frame, goal, *arguments, **keywords):
    replay.add(env_index, frame.tobytes(), goal.tobytes(), *arguments, **keywords)


def sample(replay, sampling, rng):
    batch = Sampler(replay, FeatureReader(replay.pool, dict, CPU, uses_cache=True), rng).sample_batch(sampling)
    return batch._replace(frames=batch.frames["observation"])


def copy_through_file(replay):
    (size,) = replay.pool.record["observation"].shape
    file, loaded = io.BytesIO(), make_replay(replay.capacity, size)
    save_replay(replay, file, {})
    load_replay(loaded, file, {}, ObservationCodec(spaces.Box(-np.inf, np.inf, (size,))))
    return loaded


def fill(replay, rng, n_envs, count):
    """A frame is (serial number, episode, time); its goal is the episode and its action the serial number."""
    log, current = [], [None] * n_envs
    for serial in range(count):
        env = int(rng.integers(n_envs))
        episode, time = current[env] or (serial, 0)
        ending = rng.choice(["none", "terminal", "cut"], p=[0.8, 0.1, 0.1]) if time else "none"
        action = np.array([serial]) if time else None
        frame, goal = np.array([serial, episode, time], FLOAT), np.array([-1, episode, 0], FLOAT)
        add_row(replay, env, frame, goal, action, ending == "terminal")
        log.append(Step(episode, time, ending == "terminal"))
        current[env] = (episode, time + 1) if ending == "none" else None
    return log


def check_batch(batch, log, capacity):
    serials = batch.frames[batch.frame][..., 0].long().numpy()
    futures = batch.frames[batch.future][..., 0].long().numpy()
    assert min(serials.min(), futures.min()) >= len(log) - capacity
    assert batch.first[0].all()
    for (t, b), serial in np.ndenumerate(serials):
        step, future = log[serial], log[futures[t, b]]
        assert batch.terminal[t, b] == step.terminal
        assert batch.frames[batch.goal[t, b]].tolist() == [-1, step.episode, 0]
        assert batch.frame_copies[t, b] == (serials == serial).sum()
        assert batch.future_copies[t, b] == (futures == futures[t, b]).sum()
        assert future.episode == step.episode
        is_last = not any(later.episode == step.episode for later in log[serial + 1 :])
        assert future.time == step.time if is_last else future.time > step.time
        if not batch.first[t, b]:
            assert log[serials[t - 1, b]][:2] == (step.episode, step.time - 1)
            assert batch.action[t, b, 0] == serial


@pytest.mark.parametrize("seed", range(25))
def test_samples_are_true_before_and_after_saving(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.integers(2, 120))
    replay = make_replay(capacity, 3)
    log = fill(replay, rng, int(rng.integers(1, 17)), int(rng.integers(1, 300)))
    loaded = copy_through_file(replay)

    held = log[-capacity:]
    for one in (replay, loaded):
        check_batch(sample(one, Sampling(8, 6, 0.25, 3), rng), log, capacity)
        assert one.steps == sum(step.time > 0 for step in held)
        assert one.episodes == sum(step.time == 0 for step in held)
        assert len(one.pool) == len(held) + len({step.episode for step in held})  # nothing leaks, goals are shared


def test_futures_are_geometric_and_terminals_are_favoured():
    replay, rng = make_replay(5000, 1), np.random.default_rng(0)
    for time in range(5000):
        add_row(replay, 0, np.array([time], FLOAT), np.zeros(1, FLOAT), np.zeros(1) if time else None, time == 4999)
    batch = sample(replay, Sampling(2000, 2, 0.25, 7), rng)
    assert batch.terminal.any(0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert (batch.frames[batch.future] - batch.frames[batch.frame])[:, 500:].mean() == pytest.approx(7, abs=0.5)


def test_equal_frames_are_stored_and_sampled_once():
    replay = make_replay(100, 1)
    for time in range(500):
        add_row(replay, 0, np.array([time % 5], FLOAT), np.zeros(1, FLOAT), np.zeros(1) if time else None)
    assert len(replay.pool) == 5
    assert sample(replay, Sampling(16, 8), np.random.default_rng(0)).frame.max() == 4


def test_ctrl_c_on_any_line_leaves_every_row_whole():
    def add(replay, value):
        add_row(replay, 0, np.array([value], FLOAT), np.array([-value], FLOAT), np.array([value]), terminal=True)

    for stop_at in itertools.count():
        replay, lines = make_replay(3, 1), itertools.count()
        for value in (1, 2, 3):
            add(replay, value)

        def interrupt(frame, event, argument, lines=lines, stop_at=stop_at):
            if event == "line" and next(lines) == stop_at:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            add(replay, 4)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        for value in (4, 5, 6, 7):
            loaded = copy_through_file(replay)
            for one in (replay, loaded):
                batch = sample(one, Sampling(20, 2, 0.5, 2), np.random.default_rng(0))
                assert th.equal(batch.frames[batch.frame], batch.action)
                assert th.equal(batch.frames[batch.goal], -batch.action)
            add(replay, value)
    assert stop_at > 30


def test_rare_steps_are_drawn_about_as_often_as_common_ones():
    replay, goal = make_replay(2000, 1), np.zeros(1, FLOAT)
    add_row(replay, 0, goal, goal)
    for step in range(1, 1000):
        add_row(replay, 0, goal, goal, np.array([step % 50 == 0]))

    def share(rare_fraction):
        batch = sample(replay, Sampling(1000, 2, rare_fraction=rare_fraction), np.random.default_rng(0))
        return batch.action[-1].mean().item()

    assert share(0) < 0.05 and 0.3 < share(1) < 0.6


def test_the_feature_cache_follows_slots_that_are_reused_and_added():
    pool, rng, held = FramePool({"x": ((1,), FLOAT), "y": ((3,), np.dtype(np.uint8))}), np.random.default_rng(0), []
    reader = FeatureReader(pool, lambda frames: {"sum": frames["x"][:, 0] + frames["y"].sum(1)}, CPU, uses_cache=True)
    for value in range(3000):
        frames = {"x": np.array([[value]], FLOAT), "y": np.full((1, 3), value % 7, np.uint8)}
        held.append((pool.acquire(pool.pack(frames, 0)), value + 3 * (value % 7)))
        if value % 2:
            pool.release(held.pop(rng.integers(len(held)))[0])
        if value % 97 == 0:
            slots, expected = zip(*held, strict=True)
            assert reader.gather(np.array(slots))["sum"].tolist() == list(expected)


def test_surprising_steps_are_drawn_more_often():
    replay = make_replay(1000, 1)
    for time in range(1000):
        add_row(replay, 0, np.array([time], FLOAT), np.zeros(1, FLOAT), np.zeros(1) if time else None)
    replay.columns["priority"][:] = np.where(np.arange(1000) % 100 == 50, 1000, 1)
    batch = sample(replay, Sampling(1000, 8, priority_fraction=0.5), np.random.default_rng(0))
    assert (batch.row % 100 == 50).any(0).float().mean() == pytest.approx(0.5 + 0.5 * 0.08, abs=0.03)


def test_the_memory_estimate_covers_episodes_of_one_step_with_a_new_goal_each(monkeypatch):
    replay = SequenceReplay(10**6, {"observation": ((100_000,), FLOAT)}, 1)
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**9)
    replay.check_memory(1000)
    for episode in range(20):
        first, last, goal = (np.full(100_000, 3 * episode + offset, FLOAT) for offset in range(3))
        add_row(replay, 0, first, goal)
        add_row(replay, 0, last, goal, np.zeros(1))
    with pytest.raises(ValueError, match=r"3000 more frames, needs up to 1\.2 GB.*buffer_size"):
        replay.check_memory(1000)
