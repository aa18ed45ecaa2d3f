"""Recordings in, replay out, learning offline, and the command line."""

import functools
import json
import shutil
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import IMAGE, VECTOR, Noise, gather_frames, make_goal_env, make_small_agent, play_episode
from minari.data_collector import EpisodeBuffer
from PIL import Image
from test_acting import Slider

from sb3_caif import ContrastiveAIF, Dreamer, GoalImageWrapper, GoalVectorWrapper
from sb3_caif.__main__ import main

# Written by LeRobot 0.7.1. In step t of episode e, the state is (e, t), the action (10 e, -t), the wrist camera
# shows 10 e + t, and the top camera's red and green are 20 + 80 e and 20 + 25 t.
LEROBOT = Path(__file__).parent / "data/lerobot"
TOP, WRIST, STATE = "observation.images.top", "observation.images.wrist", "observation.state"
CAMERA = spaces.Box(0, 255, (60, 80, 3), np.uint8)
pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:env_spec is None")


@pytest.fixture(autouse=True)
def use_own_minari_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def record_episodes(env, count, choose_action=None):
    episodes = []
    env.action_space.seed(0)
    for seed in range(count):
        observations, actions, is_done = [env.reset(seed=seed)[0]], [], False
        while not is_done:
            actions.append(choose_action(observations[-1]) if choose_action else env.action_space.sample())
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            is_done = terminated or truncated
        terminations = (np.arange(len(actions)) == len(actions) - 1) & terminated
        observations = observations if isinstance(observation, dict) else np.stack(observations)
        episodes.append({"observations": observations, "actions": np.stack(actions), "terminations": terminations})
    return episodes


def test_random_play_teaches_goals_that_come_later_and_continues_online(tmp_path):
    model = ContrastiveAIF.from_dataset("MlpPolicy", record_episodes(Slider(), 40), seed=0, gamma=0.8, batch_size=16)
    model.learn_offline(500).save(tmp_path / "agent")
    model = ContrastiveAIF.load(tmp_path / "agent")
    for goal in ([0.5, -0.5], [-0.6, 0.1]):
        np.testing.assert_allclose(
            play_episode(model, GoalVectorWrapper(Slider(), goal))[0]["observation"], goal, atol=0.15
        )
    with pytest.warns(UserWarning, match="outside the recordings"):
        model.predict({"observation": np.zeros(2), "desired_goal": np.full(2, 4.0)})
    model.set_env(GoalVectorWrapper(Slider(), goal))
    assert model.learn(32).replay_buffer.steps == 32


def test_demonstrations_end_the_warm_up():
    env, goal = Slider(), np.float32([0.5, -0.5])
    demonstrations = record_episodes(
        env, 20, lambda position: (4 * (goal - position) + env.action_space.sample() / 2).clip(-1, 1)
    )
    model = ContrastiveAIF("MlpPolicy", GoalVectorWrapper(env, goal), seed=0, batch_size=16, detour_fraction=0)
    model.add_episodes(iter(demonstrations)).learn(25)
    np.testing.assert_allclose(gather_frames(model)[-5:].mean(0), goal, atol=0.2)


def test_both_image_layouts_and_both_episode_forms_give_the_same_replay():
    episodes = record_episodes(Noise(), 2)
    transposed = [one | {"observations": {"camera": one["observations"].transpose(0, 3, 1, 2)}} for one in episodes]
    tables = [{"observation": one["observations"], "action": np.append(one["actions"], 0)} for one in episodes]
    for data in (episodes, transposed, tables):
        model = make_small_agent().add_episodes(data)
        np.testing.assert_array_equal(
            gather_frames(model), np.concatenate([one["observations"] for one in episodes]).transpose(0, 3, 1, 2)
        )
        assert (
            model.policy.actions.decode(model.replay_buffer.columns["action"][1:8]).tolist()
            == episodes[0]["actions"].tolist()
        )
    with pytest.raises(TypeError, match="add_episodes"):
        model.replay_buffer.add(0, IMAGE.sample(), IMAGE.sample())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda one: {"actions": one["actions"][:-2]}, "'observations?' has length 8"),
        (lambda one: {"observations": one["observations"][:-1]}, "'observations?' has length 7"),
        (lambda one: {"actions": 3 * one["actions"]}, "'actions'.*out of the bounds"),
        (lambda one: {"actions": np.nan * one["actions"]}, "'actions'.*not finite"),
        (lambda one: {"actions": one["actions"][:, :2]}, "'actions' has shape"),
        (lambda one: {"observations": np.nan * one["observations"]}, "'observation'.*not finite"),
        (lambda one: {"observations": one["observations"][:, :2]}, "'observation' has shape"),
        (lambda one: {"terminations": ~one["terminations"]}, "'terminations'"),
    ],
)
def test_an_invalid_episode_is_named_and_replay_is_left_as_it_was(change, cause):
    episodes, model = (
        record_episodes(Noise(VECTOR, VECTOR), 3),
        make_small_agent(make_goal_env(VECTOR, action_space=VECTOR)),
    )
    episodes[1] |= change(episodes[1])
    with pytest.raises(ValueError, match=f"Episode 1: {cause}"):
        model.add_episodes(episodes)
    assert model.replay_buffer.size() == len(model.replay_buffer.pool) == 0


def test_a_minari_dataset_is_read_by_object_or_id():
    episodes = record_episodes(Noise(), 2)
    buffers = [EpisodeBuffer(**one, rewards=np.arange(7.0), truncations=np.zeros(7, bool)) for one in episodes]
    dataset = minari.create_dataset_from_buffers(
        "test/noise-v0", buffers, observation_space=IMAGE, action_space=spaces.Discrete(3), jpeg_encoding=False
    )
    for agent, data in ((ContrastiveAIF, dataset), (Dreamer, "test/noise-v0")):
        model = agent.from_dataset("CnnPolicy", data).learn_offline(2)
        np.testing.assert_array_equal(gather_frames(model)[8:], episodes[1]["observations"].transpose(0, 3, 1, 2))
        assert model.replay_buffer.terminal_rows == [7, 15]
    assert model.replay_buffer.columns["reward"].sum() == 42


def test_replay_exports_to_minari_and_comes_back_the_same():
    model = make_small_agent(
        GoalImageWrapper(Noise(spaces.Dict(camera=IMAGE, joints=VECTOR), VECTOR), IMAGE.sample())
    ).learn(24)
    assert model.export_replay("test/replay-v0").total_steps == 24
    copy = ContrastiveAIF.from_dataset("MultiInputPolicy", "test/replay-v0")
    for column, key in (("frame", "observation"), ("frame", "joints"), ("goal", "observation")):
        np.testing.assert_array_equal(gather_frames(copy, column, key), gather_frames(model, column, key))
    for column in ("action", "first", "terminal"):
        np.testing.assert_allclose(
            copy.replay_buffer.columns[column][:28], model.replay_buffer.columns[column][:28], atol=1e-6
        )


def test_replay_with_goals_for_named_keys_can_be_read_back():
    episodes = record_episodes(Noise(spaces.Dict(scene=IMAGE, wrist=IMAGE), VECTOR), 2)
    model = ContrastiveAIF.from_dataset("MultiInputPolicy", episodes)
    model.export_replay("test/named-v0")
    copy = ContrastiveAIF.from_dataset("MultiInputPolicy", "test/named-v0")
    for column in ("frame", "goal"):
        np.testing.assert_array_equal(gather_frames(copy, column, "wrist"), gather_frames(model, column, "wrist"))


def test_recordings_masks_and_the_command_line_get_the_wrappers_crop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    robot, goal = Noise(spaces.Dict(scene=CAMERA, wrist=IMAGE), VECTOR), CAMERA.sample()
    mask = np.broadcast_to(np.arange(80) < 40, (60, 80))
    wrap = functools.partial(GoalImageWrapper, robot, goal, key="scene", mask=mask, size=32)
    keywords = {"env": wrap(crop=(0, 0, 60, 60)), "seed": 0, "policy_kwargs": {"width": 16}}
    model = ContrastiveAIF.from_dataset("MultiInputPolicy", record_episodes(robot, 3), **keywords).learn_offline(2)
    model.num_timesteps = 1
    for left in (0, 20):
        model.set_env(env := wrap(crop=(left, 0, left + 60, 60)))
        reduced, raw = env.reset(seed=0)[0], robot.reset(seed=0)[0] | {"desired_goal": goal, "goal_mask": mask}
        np.testing.assert_allclose(*(model.predict(one, None, True, True)[0] for one in (reduced, raw)), atol=1e-5)
    model.export("agent.onnx")
    feed = raw | {"observation": raw.pop("scene"), "goal_mask": mask.astype(np.int8)}
    feed = {key: feed[key] for key in reduced} | {"state": np.zeros(sum(model.policy.get_state_sizes()), np.float32)}
    action = onnxruntime.InferenceSession("agent.onnx").run(None, feed)[0]
    np.testing.assert_allclose(action, model.predict(reduced, None, True, True)[0], atol=1e-4)

    model.save("agent.zip")
    Image.fromarray(goal).save("goal.png"), Image.fromarray(mask).save("mask.png")
    gym.register("TestRobot-v0", lambda: Noise(robot.observation_space, VECTOR))
    files = ["--goal", "goal.png", "--mask", "mask.png"]
    assert main(["evaluate", "agent.zip", "--env", "TestRobot-v0", "--episodes", "1", *files]) == 0


def test_the_first_updates_on_recordings_come_before_the_reset(monkeypatch):
    monkeypatch.setattr("sb3_caif.agents.offline.INITIAL_UPDATE_RANGE", (3, 3))
    model = make_small_agent(env := make_goal_env(VECTOR)).add_episodes(record_episodes(Noise(VECTOR), 2))
    update_counts, reset = [], env.reset
    env.reset = lambda **keywords: update_counts.append(model._n_updates) or reset(**keywords)
    model.learn(1)
    assert update_counts == [3]


def test_dones_are_refused_as_ambiguous():
    with pytest.raises(ValueError, match="Episode 0: 'dones' is ambiguous"):
        ContrastiveAIF.from_dataset("MlpPolicy", [record_episodes(Noise(VECTOR), 1)[0] | {"dones": [0] * 8}])


def test_a_lerobot_directory_is_read_with_its_videos_in_step():
    model = ContrastiveAIF.from_dataset("MultiInputPolicy", LEROBOT).learn_offline(1)
    episode, step = gather_frames(model, key=STATE).T
    assert np.bincount(episode.astype(int)).tolist() == [6, 9, 5] and gather_frames(model, key=TOP).shape[1:] == (
        3,
        55,
        73,
    )
    np.testing.assert_allclose(
        gather_frames(model, key=TOP)[:, :2, 10, 10].T, [20 + 80 * episode, 20 + 25 * step], atol=6
    )
    np.testing.assert_array_equal(gather_frames(model, key=WRIST)[:, 0, 0, 0], 10 * episode + step)
    actions = model.policy.actions.decode(model.replay_buffer.columns["action"][:20])
    np.testing.assert_allclose(actions[step > 0], np.stack([10 * episode, 1 - step], 1)[step > 0], atol=1e-5)
    robot = Noise(
        spaces.Dict({key: model.observation_space[key] for key in (TOP, WRIST, STATE)}), spaces.Box(-50, 50, (2,))
    )
    model.set_env(GoalImageWrapper(robot, {TOP: robot.observation_space[TOP].sample()}))
    assert model.learn(16).replay_buffer.steps == 17 + 16


def test_a_faulty_lerobot_directory_is_refused_by_cause(tmp_path):
    directory = shutil.copytree(LEROBOT, tmp_path / "données du robot")
    video = next(directory.rglob("*.mp4"))
    for damage, cause in [
        (lambda: video.write_bytes(b"no video"), f"Episode 0: the video of '{TOP}' cannot be decoded"),
        (video.unlink, f"Episode 0: the video of '{TOP}' is missing"),
        (
            lambda: (directory / "meta/info.json").write_text(json.dumps({"codebase_version": "v4.0"})),
            "codebase_version v4.0",
        ),
    ]:
        damage()
        with pytest.raises(ValueError, match=cause):
            ContrastiveAIF.from_dataset("MultiInputPolicy", directory)


def test_the_command_line_trains_evaluates_and_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_small_agent(make_goal_env(action_space=VECTOR)).learn(24).export_replay("test/play-v0")
    Image.fromarray(IMAGE.sample()).save("goal.png")
    gym.register("TestNoise-v0", lambda: Noise(IMAGE, VECTOR))
    train = ["train", "--dataset", "test/play-v0", "--updates", "3", "--goal", "goal.png"]
    assert main([*train, "--mask", "absent.png"]) == main([*train, "-o", "goal.png/agent.zip"]) == 1
    assert "Saved" not in capsys.readouterr().out
    assert main([*train, "--set", "gamma=0.5", "--set", "horizon=2"]) == 0
    assert main(["evaluate", "agent.zip", "--env", "TestNoise-v0", "--goal", "goal.png", "--episodes", "2"]) == 0
    assert main(["export", "agent.zip"]) == 0
    assert "of 2 episodes ended at the goal. Mean return: 3.5" in capsys.readouterr().out
    assert ContrastiveAIF.load("agent.zip").gamma == 0.5 and Image.open("agent.gif").size == (200, 100)
    assert [one.name for one in onnxruntime.InferenceSession("agent.onnx").get_inputs()] == [
        "observation",
        "desired_goal",
        "state",
    ]
    assert main(["train", "--dataset", str(tmp_path)]) == 1 and "meta/info.json" in capsys.readouterr().err
