"""A file that holds less than it declares, or declares too much, is refused before anything is allocated."""

import io
import json
import resource
import zipfile

import numpy as np
import psutil
import pytest
from helpers import make_goal_env, make_small_agent
from test_faults import run_in_child
from test_files import rewrite_member

from sb3_caif import ContrastiveAIF

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def change_array(change):
    def rewrite(content):
        np.save(stream := io.BytesIO(), change(np.load(io.BytesIO(content))))
        return stream.getvalue()

    return rewrite


def set_json(*path, value):
    def rewrite(content):
        root = parent = json.loads(content)
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
        return json.dumps(root)

    return rewrite


def declare_rows(content):
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": "<i4", "fortran_order": False, "shape": (10**11,)}
    )
    return stream.getvalue()


@pytest.mark.parametrize(
    ("member", "change", "cause"),
    [
        ("frames.bin", lambda content: content[: len(content) // 2], "frames.bin"),
        ("previous.npy", change_array(lambda rows: rows + 5), "previous.npy"),
        ("previous.npy", change_array(lambda rows: rows - 5), "previous.npy"),
        ("frame.npy", change_array(lambda rows: rows + 10**9), "frame.npy"),
        ("goal.npy", change_array(lambda rows: rows - 99), "goal.npy"),
        ("frame.npy", declare_rows, "frame.npy"),
        ("action.npy", change_array(lambda rows: rows[:-1]), "action.npy"),
        ("action.npy", change_array(lambda rows: rows * np.nan), "action.npy"),
        ("sb3_caif.json", set_json("frames", value=2 * 10**7), "frames.bin"),
        ("sb3_caif.json", set_json("layout", value=[["other", "uint8", [3]]]), "layout"),
    ],
)
def test_a_damaged_replay_is_refused_and_the_old_one_kept(member, change, cause, tmp_path):
    model = make_small_agent().learn(16)
    model.save_replay_buffer(path := tmp_path / "replay.pkl")
    rewrite_member(path, member, change)
    with pytest.raises(ValueError, match=f"damaged.*{cause}"):
        model.load_replay_buffer(path)
    assert model.replay_buffer.steps == 16


@pytest.mark.parametrize(
    ("member", "change", "cause"),
    [
        ("sb3_caif.json", set_json("policy", "architecture", "width", value=60_000), "damaged"),
        ("sb3_caif.json", set_json("policy", "architecture", "behaviour_layers", value=10**9), "behaviour_layers"),
        ("sb3_caif.json", set_json("policy", "action_space", "n", value=10**12), "limit"),
        (
            "sb3_caif.json",
            set_json("policy", "observation_space", "spaces", "observation", "shape", value=[3, 10**5, 10**5]),
            "limit",
        ),
        ("data", set_json("buffer_size", value=1e12), "buffer_size.*GB"),
        ("data", set_json("batch_size", value=1e9), "batch_size"),
        ("data", set_json("num_timesteps", value="x"), "num_timesteps"),
        *(
            ("data", set_json(name, value=1), name)
            for name in ("predict", "policy", "env", "replay_buffer", "__class__")
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused(agent, make_agent, member, change, cause, tmp_path):
    make_agent().save(path := tmp_path / "agent.zip")
    rewrite_member(path, member, change)
    with pytest.raises(ValueError, match=cause):
        agent.load(path)


def test_a_files_tensorboard_directory_is_never_written_to(tmp_path):
    make_small_agent().save(path := tmp_path / "agent.zip")
    rewrite_member(path, "data", set_json("tensorboard_log", value=str(tmp_path / "theirs")))
    ContrastiveAIF.load(path, make_goal_env()).learn(16)
    ContrastiveAIF.load(path, make_goal_env(), tensorboard_log=str(tmp_path / "mine")).learn(16)
    assert sorted(one.name for one in tmp_path.iterdir()) == ["agent.zip", "mine"]


def test_a_replay_that_was_not_loaded_is_never_replaced_by_a_smaller_one(tmp_path):
    model = make_small_agent().learn(48)
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = ContrastiveAIF.load(tmp_path / "agent", make_goal_env())
    for step_count in (0, 16):
        with pytest.raises(FileExistsError, match="load_replay_buffer"):
            loaded.learn(step_count).save_replay_buffer(tmp_path / "replay")
    loaded.load_replay_buffer(tmp_path / "replay")
    loaded.save_replay_buffer(tmp_path / "replay")
    assert loaded.replay_buffer.steps == 48


def test_an_address_space_limit_is_respected():
    model = make_small_agent()

    def learn_under_limit():
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, resource.RLIM_INFINITY))
        with pytest.raises(ValueError, match=r"0\.1 GB are available"):
            model.learn(200_000)

    assert run_in_child(learn_under_limit) == 0


def test_a_checkpoint_states_every_setting(make_agent, tmp_path):
    (model := make_agent()).save(tmp_path / "agent")
    with zipfile.ZipFile(tmp_path / "agent.zip") as archive:
        assert model._get_settings().keys() - json.loads(archive.read("data")).keys() == {
            "cuda_graph",
            "background_training",
        }
