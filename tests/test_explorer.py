"""Random exploration with discrete actions."""

import numpy as np
from gymnasium import spaces

from sb3_caif.data.actions import make_action_codec
from sb3_caif.sb3.explorer import VariedExplorer

FORWARD, BACK = 0, 1  # the other actions do nothing


def explore_row(frames, seed, step_count=300):
    """The positions visited along a row of cells that show ``frames``."""
    explorer = VariedExplorer(make_action_codec(spaces.Discrete(4)), 4, True, np.random.default_rng(seed))
    positions, actions = [0], np.zeros((1, 4), np.float32)
    for step in range(step_count):
        position = positions[-1]
        actions = explorer.choose_actions([frames[position]], actions, np.array([step == 0]))
        positions.append(np.clip(position + {FORWARD: 1, BACK: -1}.get(actions.argmax(), 0), 0, len(frames) - 1))
        explorer.record_outcome(0, frames[position], actions[0], frames[positions[-1]])
    return np.array(positions)


def test_the_explorer_crosses_a_corridor_whose_frames_look_alike():
    frames = [b"a", b"b", b"c", *[b"corridor"] * 10, b"x", b"y", b"z"]
    assert all(explore_row(frames, seed).max() == len(frames) - 1 for seed in range(10))


def test_the_explorer_stops_repeating_actions_that_are_blocked():
    positions = explore_row([bytes([index]) for index in range(6)], 0, 3000)
    is_unchanged = np.diff(positions) == 0
    is_repetition = np.lib.stride_tricks.sliding_window_view(is_unchanged, VariedExplorer.MAX_REPEATS + 1).all(1)
    assert 0 < is_repetition.sum() < 100


def test_a_repetition_ends_with_its_episode():
    explorer = VariedExplorer(make_action_codec(spaces.Discrete(2)), 4, True, np.random.default_rng(0))
    actions = np.eye(2, dtype=np.float32)[:1]
    for _ in range(3):  # which shows that the environment is deterministic
        explorer.record_outcome(0, b"a", actions[0], b"b")
    explorer.record_outcome(0, b"b", actions[0], b"b")
    assert explorer.choose_actions([b"a"], actions, np.array([False])).argmax() == 0
    assert explorer.choose_actions([b"a"], actions, np.array([True])).argmax() == 1  # the untried action
    assert explorer.choose_actions([b"a"], actions, np.array([False])).argmax() == 1
