"""Checkpoints, policy files and replay files."""

import base64
import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import VECTOR, copy_weights, has_same_weights, make_goal_env, make_goal_envs
from stable_baselines3 import PPO
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_caif import PixelAI
from sb3_caif.agents.named import AGENTS
from sb3_caif.agents.policy import CnnPolicy
from sb3_caif.storage.archive import FORMAT_VERSION


@pytest.fixture
def saved(make_agent, tmp_path):
    model = make_agent(gamma=0.8, train_freq=(8, "step"), learning_rate=lambda left: 1e-3 * left + 1e-4).learn(48)
    model.save(tmp_path / "agent")
    return model, tmp_path / "agent.zip"


def rewrite_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)


def test_a_checkpoint_loads_whole_without_an_environment(agent, saved):
    model, path = saved
    loaded = agent.load(path.with_suffix(""))
    assert has_same_weights(copy_weights(model), copy_weights(loaded))
    th.testing.assert_close(*(one.policy.optimizer.state_dict()["state"] for one in (model, loaded)), rtol=0, atol=0)
    for name in ("gamma", "train_freq", "num_timesteps", "_n_updates", "observation_space", "action_space", "seed"):
        assert getattr(loaded, name) == getattr(model, name)
    assert loaded.lr_schedule(0.3333) == pytest.approx(model.lr_schedule(0.3333))
    observation = make_goal_env().reset(seed=0)[0]
    np.testing.assert_equal(*(one.predict(observation, deterministic=True) for one in (model, loaded)))
    with pytest.raises(ValueError, match="set_env"):
        loaded.learn(1)


def test_nothing_of_ours_is_pickled(saved, tmp_path):
    model, path = saved
    model.save_replay_buffer(tmp_path / "replay")
    for file in (path, tmp_path / "replay.pkl"):
        with zipfile.ZipFile(file) as archive:
            assert json.loads(archive.read("sb3_caif.json"))["format_version"] == FORMAT_VERSION
            assert not any(b"sb3_caif" in archive.read(member) for member in archive.namelist())


@pytest.mark.parametrize("with_replay", [True, False])
def test_resuming_with_more_environments_keeps_the_schedule(agent, saved, tmp_path, with_replay):
    model, path = saved
    model.save_replay_buffer(tmp_path / "replay")
    loaded = agent.load(path, make_goal_envs(2), learning_starts=48, learning_rate=5e-3)
    loaded.annealing_updates = 0
    if with_replay:
        loaded.load_replay_buffer(tmp_path / "replay")
    loaded.learn(64, reset_num_timesteps=False)
    assert loaded.num_timesteps == 112
    assert loaded._n_updates - model._n_updates == (8 if with_replay else 4)
    assert loaded.policy.optimizer.param_groups[0]["lr"] == 5e-3
    means = [[part for name, part in copy_weights(one).items() if name.endswith(".mean")] for one in (model, loaded)]
    assert means[0] and all(map(th.equal, *means))


def test_loading_takes_overrides_and_checks_them(agent, saved):
    _, path = saved
    loaded = agent.load(path, custom_objects={"learning_rate": 0.0, "clip_range": 1}, horizon=2)
    assert (loaded.lr_schedule(1), loaded.horizon) == (0, 2)
    for keywords, cause in [
        ({"horizn": 2}, "Did you mean 'horizon'"),
        ({"gamma": 2}, "gamma must be"),
        ({"policy_kwargs": {"width": 8}}, "policy_kwargs"),
        ({"env": make_goal_env(VECTOR)}, "Observation spaces do not match"),
        ({"env": make_goal_env(action_space=spaces.Discrete(4))}, "Action spaces do not match"),
    ]:
        with pytest.raises(ValueError, match=cause):
            agent.load(path, **keywords)


def test_set_parameters_streams_and_own_attributes(agent, make_agent, saved):
    model, path = saved
    for source in (str(path), model.get_parameters()):
        other = make_agent(seed=1)
        other.set_parameters(source)
        assert has_same_weights(copy_weights(model), copy_weights(other))
    model.note, stream = "mine", io.BytesIO()
    model.save(stream, include=["note"], exclude=["gamma"])
    loaded = agent.load(stream)
    assert (loaded.note, loaded.gamma) == ("mine", make_agent().gamma)


def test_a_policy_saves_alone(saved, tmp_path):
    model, _ = saved
    model.policy.save(tmp_path / "policy.pth")
    assert has_same_weights(copy_weights(model), CnnPolicy.load(tmp_path / "policy.pth").state_dict())


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    model, path = saved
    before = path.read_bytes()

    def disk_full(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(th, "save", disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_wrong_files_are_refused_by_cause(agent, saved, tmp_path):
    model, path = saved
    (tmp_path / "cut.zip").write_bytes(path.read_bytes()[:5000])
    PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "ppo.zip")
    model.save_replay_buffer(tmp_path / "replay.zip")
    rewrite_member(path, "sb3_caif.json", lambda text: json.dumps(json.loads(text) | {"format_version": 99}))
    for name, cause in [("cut", "truncated"), ("ppo", "not a file of"), ("replay", "saved replay"), ("agent", "99")]:
        with pytest.raises(ValueError, match=cause):
            agent.load(tmp_path / f"{name}.zip")


def test_a_wrong_replay_is_refused_and_the_old_one_kept(make_agent, saved, tmp_path):
    model, _ = saved
    model.save_replay_buffer(tmp_path / "replay")
    for other, cause in [
        (make_agent(make_goal_env(VECTOR)), "observation_space"),
        (make_agent(buffer_size=30), "buffer_size"),
    ]:
        other.learn(16)
        with pytest.raises(ValueError, match=cause):
            other.load_replay_buffer(tmp_path / "replay")
        assert other.replay_buffer.steps == 16


class Payload:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder / "ran"),)


def test_code_in_the_settings_or_in_a_replay_is_not_run(agent, saved, tmp_path):
    model, path = saved
    serialized = {":serialized:": base64.b64encode(pickle.dumps(Payload(tmp_path))).decode()}
    rewrite_member(path, "data", lambda text: json.dumps(json.loads(text) | {"gamma": serialized}))
    with pytest.raises(ValueError, match="gamma must be"):
        agent.load(path)
    model.save_replay_buffer(replay := tmp_path / "replay.pkl")
    np.save(stream := io.BytesIO(), np.array([Payload(tmp_path)]))
    rewrite_member(replay, "action.npy", lambda _: stream.getvalue())
    with pytest.raises(ValueError, match="allow_pickle"):
        model.load_replay_buffer(replay)
    replay.write_bytes(pickle.dumps(Payload(tmp_path)))
    with pytest.raises(ValueError, match="not a saved replay"):
        model.load_replay_buffer(replay)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_is_an_ordinary_sb3_zip(saved):
    model, path = saved
    data, parameters, _ = load_from_zip_file(path, device="cpu")
    assert (data["gamma"], data["num_timesteps"]) == (0.8, 48)
    assert has_same_weights(copy_weights(model), parameters["policy"])


def test_another_agents_checkpoint_is_refused(agent, saved):
    for other in {*AGENTS, PixelAI} - {agent}:
        with pytest.raises(ValueError, match=f"is a saved {agent.algorithm_name} agent"):
            other.load(saved[1])


def test_a_compiled_policy_loads_eager(agent, saved):
    model, path = saved
    model.policy = th.compile(model.policy, backend="eager")
    model.save(path)
    observation = make_goal_env().reset(seed=0)[0]
    np.testing.assert_equal(*(one.predict(observation, deterministic=True) for one in (model, agent.load(path))))


def test_code_in_a_checkpoint_is_not_run(agent, saved, tmp_path):
    model, path = saved
    stream = io.BytesIO()
    th.save(Payload(tmp_path), stream)
    rewrite_member(path, "policy.pth", lambda _: stream.getvalue())
    with pytest.raises(ValueError, match="other than tensors"):
        agent.load(path)
    with pytest.raises(ValueError, match="other than tensors"):
        model.set_parameters(path)
    assert not (tmp_path / "ran").exists()


def test_a_replay_never_overwrites_an_agent(agent, saved):
    model, path = saved
    with pytest.raises(FileExistsError, match=f"holds a saved {agent.algorithm_name} agent"):
        model.save_replay_buffer(path)
    model.save(path)
    assert has_same_weights(copy_weights(model), copy_weights(agent.load(path)))


def test_a_policy_class_of_ones_own_has_to_be_named(agent, make_agent, tmp_path):
    class Mine(CnnPolicy):
        pass

    make_agent(policy=Mine).save(tmp_path / "agent")
    with pytest.raises(ValueError, match="policy=Mine"):
        agent.load(tmp_path / "agent")
    loaded = agent.load(tmp_path / "agent", policy=Mine)
    assert isinstance(loaded.policy, Mine)
    loaded.policy.save(tmp_path / "policy")
    with pytest.raises(ValueError, match=r"holds a test_files\.Mine"):
        CnnPolicy.load(tmp_path / "policy")
    assert has_same_weights(copy_weights(loaded), Mine.load(tmp_path / "policy").state_dict())


def test_replay_can_be_loaded_from_a_callback(saved, tmp_path):
    model, _ = saved
    model.save_replay_buffer(tmp_path / "replay")
    model.learn(8, lambda *_: model.num_timesteps != 3 or not model.load_replay_buffer(tmp_path / "replay"))
    assert (model.replay_buffer.steps, model.replay_buffer.episodes) == (48 + 6, 7 + 2)
