"""Depth images, label maps, colour profiles and large numbers keep their values, from a file or a space to replay."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import IMAGE, Noise, gather_frames
from PIL import Image, ImageCms

from sb3_caif import GoalImageWrapper, GoalVectorWrapper, save_goal
from sb3_caif.data.images import resize_arrays


def read_goal(goal, space):
    return GoalImageWrapper(Noise(space), goal).reset(seed=0)[0]["desired_goal"]


def make_halves(left, right, dtype):
    return np.array([[left, right]], dtype).repeat(32, 0).repeat(16, 1)


class Depth(Noise):
    def observe(self):
        frame = make_halves(1100, 5000, self.observation_space.dtype)
        frame[self.time : self.time + 4, :4] = 1000
        return frame


@pytest.mark.parametrize("space", [spaces.Box(0, 65535, (32, 32), np.uint16), spaces.Box(0, np.inf, (32, 32))], ids=str)
def test_depth_frames_stay_distinct_in_replay_and_in_the_belief(make_agent, space):
    env = GoalImageWrapper(Depth(space), make_halves(1100, 5000, space.dtype))
    model = make_agent(env).learn(32)
    frames = np.unique(gather_frames(model), axis=0)
    assert len(frames) == 8 and set(np.unique(frames)) == {1000, 1100, 5000}
    beliefs = model.predict({"observation": frames[:, 0], "desired_goal": frames[:, 0]}, deterministic=True)[1][0]
    assert np.linalg.norm(np.diff(beliefs, axis=0), axis=1).min() > 1e-3


@pytest.mark.parametrize(
    ("values", "high", "dtype"),
    [
        ((2, 7), 7, np.uint8),
        ((0, 1), 1, np.uint8),
        ((100, 4095), 4095, np.uint16),
        ((3, 200), 65535, np.uint16),
        ((2, 300), 300, np.int32),
        ((0, 9), 9, np.int64),
    ],
)
@pytest.mark.parametrize("name", ["goal.png", "goal.npy"])
def test_a_saved_label_map_or_depth_image_reads_back_the_same(values, high, dtype, name, tmp_path):
    save_goal(tmp_path / name, frame := make_halves(*values, dtype))
    np.testing.assert_array_equal(read_goal(tmp_path / name, spaces.Box(0, high, (32, 32), dtype)), frame)


@pytest.mark.parametrize("name", ["goal.pgm", "goal.tiff", "goal.png"])
def test_a_16_bit_file_keeps_its_values(name, tmp_path):
    Image.fromarray(frame := make_halves(100, 4095, np.uint16)).save(tmp_path / name)
    np.testing.assert_array_equal(read_goal(tmp_path / name, spaces.Box(0, 4095, (32, 32), np.uint16)), frame)


@pytest.mark.parametrize(
    ("goal", "space", "cause"),
    [
        (make_halves(0.1, 1, np.float32), spaces.Box(0, 255, (32, 32)), "scale"),
        (make_halves(0, 200, np.uint8), spaces.Box(0, 7, (32, 32), np.uint8), "outside its space"),
        (Image.fromarray(make_halves(0, 200, np.uint8)), spaces.Box(0, 7, (32, 32), np.uint8), "scale"),
        (Image.fromarray(make_halves(0, 200, np.uint8)), spaces.Box(0, 4095, (32, 32), np.uint16), "16 bits"),
    ],
)
def test_a_goal_on_another_scale_is_refused(goal, space, cause):
    with pytest.raises(ValueError, match=cause):
        read_goal(goal, space)


def test_a_colour_profile_is_applied(tmp_path):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, green = profile.index(b"rXYZ"), profile.index(b"gXYZ")
    profile[red], profile[green] = profile[green], profile[red]  # a display whose red and green are exchanged
    Image.new("RGB", (32, 32), (255, 0, 0)).save(tmp_path / "goal.png", icc_profile=bytes(profile))
    np.testing.assert_allclose(read_goal(tmp_path / "goal.png", IMAGE)[0, 0], [0, 255, 0], atol=1)


def test_the_resize_is_the_mean_over_each_pixels_area():
    image = np.random.default_rng(0).integers(256, size=(84, 21), dtype=np.uint8)
    expected = image.repeat(16, 0).repeat(16, 1).reshape(64, 21, 16, 21).mean((1, 3))
    np.testing.assert_allclose(resize_arrays(image, (64, 16)), expected, atol=0.501)


def test_minigrid_codes_of_any_size_are_refused(make_agent):
    env = gym.wrappers.FilterObservation(gym.make("minigrid:MiniGrid-Empty-8x8-v0", agent_view_size=17), ["image"])
    with pytest.raises(ValueError, match="RGBImgPartialObsWrapper"):
        make_agent(GoalImageWrapper(env, env.reset()[0]["image"])).learn(32)


@pytest.mark.parametrize("vector_key", ["state", "observation"])
def test_the_one_image_is_chosen_beside_a_vector(vector_key):
    env = GoalImageWrapper(Noise(spaces.Dict({vector_key: spaces.Box(-1, 1, (4,)), "pixels": IMAGE})), IMAGE.sample())
    assert {key: part.shape for key, part in env.reset()[0].items()} == {
        "observation": IMAGE.shape,
        "desired_goal": IMAGE.shape,
        "state": (4,),
    }


class Surveyor(Noise):
    def observe(self):
        return np.array([5e6 + 0.01 * self.time])


def test_float64_vectors_keep_their_digits(make_agent):
    env = GoalVectorWrapper(Surveyor(spaces.Box(0, 1e7, (1,), np.float64)), [5e6])
    model = make_agent(env).learn(32)
    frames = np.unique(gather_frames(model), axis=0)
    beliefs = model.predict({"observation": frames, "desired_goal": frames}, deterministic=True)[1][0]
    assert len(frames) == 8 and np.linalg.norm(np.diff(beliefs, axis=0), axis=1).min() > 1e-3


def test_a_grid_of_features_is_a_vector(make_agent):
    space = spaces.Box(0, 1, (5, 5, 5))
    model = make_agent(GoalVectorWrapper(Noise(space), space.sample()), "MlpPolicy").learn(32)
    assert gather_frames(model).shape[1:] == (125,) and model._n_updates == 4
