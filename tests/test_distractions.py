"""Distractions change the pictures and nothing else, and backgrounds are read as people store them."""

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import pytest
from helpers import Noise
from PIL import Image

from sb3_caif import Distractions, DmControlPixels
from sb3_caif.envs.backgrounds import read_clips


def run_episode(env, seed, steps=30):
    rng, first = np.random.default_rng(0), env.reset(seed=seed)[0]
    results = [env.step(rng.uniform(-1, 1, env.action_space.shape).astype(np.float32)) for _ in range(steps)]
    return [first, *(result[0] for result in results)], env.unwrapped.physics.data.qpos.copy()


def write_frames(directory, levels, name="{}.png"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, level in enumerate(levels):
        Image.new("RGB", (48, 32), (0, level, 0)).save(directory / name.format(index))


def test_the_task_and_its_goal_picture_are_reacher_easys_and_a_seed_fixes_the_rest():
    with gym.make("caif/Reacher-Easy-v0") as plain, gym.make("caif/Reacher-Distracting-v0") as env:
        (easy, easy_pose), (first, pose), (again, _), (other, _) = map(
            run_episode, (plain, env, env, env), (0, 0, 0, 1)
        )
        plain.reset(seed=1), plain.reset(), env.reset()
        np.testing.assert_array_equal(plain.unwrapped.physics.data.qpos, env.unwrapped.physics.data.qpos)
    np.testing.assert_array_equal(pose, easy_pose)
    for step in (0, 30):
        np.testing.assert_array_equal(other[step]["desired_goal"], easy[step]["desired_goal"])
        np.testing.assert_array_equal(first[step]["observation"], again[step]["observation"])
        assert (first[step]["observation"] != easy[step]["observation"]).any(-1).mean() > 0.9


def test_a_clip_plays_forwards_and_backwards_behind_a_body_whose_position_and_colour_drift(tmp_path):
    write_frames(tmp_path, [50, 100, 150, 200])
    with Distractions(DmControlPixels("point_mass", "easy", action_repeat=1), tmp_path, floor=False) as env:
        frames = np.array(run_episode(env, 0, 200)[0])
    is_background = ~frames[..., [0, 2]].any(-1)
    levels = [int(np.median(frame[mask, 1])) for frame, mask in zip(frames, is_background, strict=True)]
    assert set(np.abs(np.diff(levels))) == {50} and set(levels) == {50, 100, 150, 200}
    assert 0.5 < is_background.mean() < 0.999 and (is_background[1:] != is_background[:-1]).any((1, 2)).mean() > 0.8


def test_videos_and_directories_of_frames_are_clips_in_order(tmp_path):
    write_frames(tmp_path / "my clips/é", range(0, 240, 20), "shot {}.PNG")
    (tmp_path / "my clips/é/._shot 0.PNG").write_bytes(b"left by macOS")
    (tmp_path / "notes.txt").write_text("not a clip")
    iio.imwrite(tmp_path / "a.mp4", [np.full((32, 48, 3), level, np.uint8) for level in (40, 120, 200)])
    video, frames = read_clips(tmp_path, 16)
    assert video.shape == (3, 16, 16, 3) and frames[:, 8, 8, 1].tolist() == list(range(0, 240, 20))
    np.testing.assert_allclose(video.mean((1, 2, 3)), [40, 120, 200], atol=4)


def test_davis_masks_are_not_backgrounds(tmp_path):
    for name in ("bear", "boat"):
        write_frames(tmp_path / "JPEGImages/480p" / name, [200, 200], "{:05}.jpg")
        write_frames(tmp_path / "Annotations/480p" / name, [0, 0], "{:05}.png")
    assert [clip[..., 1].min() > 190 for clip in read_clips(tmp_path, 16)] == [True, True]


def test_bad_input_is_named(tmp_path):
    with pytest.raises(TypeError, match="DmControlPixels"):
        Distractions(Noise())
    with pytest.raises(FileNotFoundError, match="absent"):
        read_clips(tmp_path / "absent", 16)
    with pytest.raises(ValueError, match="no video or frame"):
        read_clips(tmp_path, 16)
    for name in ("broken.jpg", "broken.mp4"):
        (tmp_path / name).write_bytes(b"nothing")
        with pytest.raises(ValueError, match=name):
            read_clips(tmp_path, 16)
