import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import IMAGE, VECTOR, Noise
from PIL import Image

from sb3_caif import GoalImageWrapper, GoalVectorWrapper

# Four grey quadrants: every format keeps them, and any rotation or flip shows.
GREY = np.array([[0, 80], [160, 240]], np.uint8).repeat(16, 0).repeat(16, 1)
RGB = np.stack([GREY] * 3, -1)


def read_goal(goal, space=IMAGE):
    return GoalImageWrapper(Noise(space), goal).reset(seed=0)[0]["desired_goal"]


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif, quality=100)


FILES = {
    "clean.png": lambda path: Image.fromarray(RGB).save(path),
    "mon but à moi.PNG": lambda path: Image.fromarray(RGB).save(path),
    "photo.jpg": lambda path: Image.fromarray(RGB).save(path, quality=100),
    "rotated.jpg": save_rotated,
    "paint.bmp": lambda path: Image.fromarray(RGB).save(path),
    "web.webp": lambda path: Image.fromarray(RGB).save(path, lossless=True),
    "alpha.png": lambda path: Image.fromarray(RGB).convert("RGBA").save(path),
    "palette.png": lambda path: Image.fromarray(RGB).quantize(4).save(path),
    "grey.png": lambda path: Image.fromarray(GREY).save(path),
    "deep.png": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "large.png": lambda path: Image.fromarray(RGB.repeat(5, 0).repeat(5, 1)).save(path),
    "array.npy": lambda path: np.save(path, RGB),
}


@pytest.mark.parametrize("name", FILES)
def test_files_give_the_same_goal(name, tmp_path):
    FILES[name](tmp_path / name)
    np.testing.assert_array_equal(read_goal(str(tmp_path / name)), RGB)


@pytest.mark.parametrize("goal", [Image.fromarray(RGB), RGB, RGB.transpose(2, 0, 1), GREY])
@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 255, (3, 32, 32), np.uint8), RGB.transpose(2, 0, 1)),
        (spaces.Box(0, 255, (32, 32), np.uint8), GREY),
        (spaces.Box(0, 255, (32, 32, 1), np.uint8), GREY[..., None]),
        (spaces.Box(-1, 1, (32, 32, 3), np.float32), RGB / 127.5 - 1),
        (spaces.Box(-1, 1, (32, 32), np.float32), GREY / 127.5 - 1),
    ],
)
def test_goals_take_the_form_of_observations(goal, space, expected):
    assert space.contains(read_goal(goal, space))
    np.testing.assert_allclose(read_goal(goal, space), expected, atol=1e-6)


def test_bad_goals_are_refused_by_cause(tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    Image.new("1", (8100, 8100)).save(tmp_path / "huge.png")
    for goal, cause in [
        (tmp_path / "missing.png", "does not exist"),
        (tmp_path / "notes.png", "Cannot use .*notes.png"),
        (tmp_path / "huge.png", "64 megapixels"),
        (RGB[:20], "aspect ratio"),
        (RGB / 255, "uint8 pixels"),
        ([], "empty"),
        (7, "not int"),
    ]:
        with pytest.raises((ValueError, TypeError, FileNotFoundError), match=cause):
            read_goal(goal)


@pytest.mark.parametrize("seed", range(5))
def test_a_list_draws_one_goal_per_episode_from_the_seed(seed):
    def goals_seen():
        env = GoalImageWrapper(Noise(), [np.full(IMAGE.shape, level, np.uint8) for level in range(3)])
        env.reset(seed=seed)
        seen = []
        for _ in range(30):
            seen.append(env.reset()[0]["desired_goal"].max())
            assert env.step(np.int64(0))[0]["desired_goal"].max() == seen[-1]
        return seen

    assert goals_seen() == goals_seen()
    assert set(goals_seen()) == {0, 1, 2}


def test_set_goal_applies_from_the_next_reset_and_a_bad_one_changes_nothing():
    env = GoalImageWrapper(Noise(), lambda env: np.full(IMAGE.shape, env.length, np.uint8))
    env.reset()[0]["desired_goal"][:] = 99  # the caller's copy
    env.set_goal(RGB)
    assert env.step(np.int64(0))[0]["desired_goal"].max() == 7
    with pytest.raises(ValueError, match="aspect"):
        env.set_goal(RGB[:20])
    np.testing.assert_array_equal(env.reset()[0]["desired_goal"], RGB)


def test_vector_goals():
    assert GoalVectorWrapper(Noise(VECTOR), [0, 1, 0]).reset()[0]["desired_goal"].tolist() == [0, 1, 0]
    assert GoalVectorWrapper(Noise(VECTOR), [[0, 1, 0]] * 2).reset()[0]["desired_goal"].tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="observation space"):
        GoalVectorWrapper(Noise(VECTOR), [0, 1])


def test_minigrid_codes_are_refused_and_its_extra_keys_are_named():
    from minigrid.wrappers import RGBImgPartialObsWrapper

    raw = gym.make("MiniGrid-Empty-5x5-v0")
    with pytest.raises(ValueError, match="RGBImgPartialObsWrapper"):
        GoalImageWrapper(raw, RGB)
    with pytest.warns(UserWarning, match=r"ignored: \['mission'\]"):
        env = GoalImageWrapper(RGBImgPartialObsWrapper(raw), RGB)
    assert env.observation_space.contains(env.reset()[0])


def test_an_observation_that_disagrees_with_its_space_is_refused():
    env = Noise()
    env.observe = lambda: RGB / 255
    with pytest.raises(ValueError, match="disagrees with its space"):
        GoalImageWrapper(env, RGB).reset()


def test_a_grey_goal_matches_gymnasiums_grey_observation():
    env = Noise()
    env.observe = lambda: np.tile(np.array([200, 30, 0], np.uint8), (32, 32, 1))
    both = GoalImageWrapper(gym.wrappers.GrayscaleObservation(env), env.observe()).reset()[0]
    np.testing.assert_allclose(both["desired_goal"], both["observation"].astype(int), atol=1)


def test_wrappers_that_would_distort_the_goal_are_refused():
    with pytest.raises(ValueError, match="Remove FrameStackObservation"):
        GoalImageWrapper(gym.wrappers.FrameStackObservation(gym.wrappers.GrayscaleObservation(Noise()), 3), RGB)
    with pytest.raises(ValueError, match="Remove NormalizeObservation"):
        GoalVectorWrapper(gym.wrappers.NormalizeObservation(Noise(VECTOR)), [0, 0, 0])


def test_a_frame_survives_an_environment_that_reuses_its_array():
    env, screen = Noise(), RGB.copy()
    env.observe = lambda: screen
    frame = GoalImageWrapper(env, RGB).reset()[0]["observation"]
    screen[:] = 0
    np.testing.assert_array_equal(frame, RGB)
