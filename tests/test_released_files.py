"""Files saved by each released format version must keep opening, whole. Never regenerate them.

A directory in ``released/`` holds an agent after 32 steps, its replay, and the belief and actions that it reached over
the observations in ``expected.npz``. Those with ``losses.json`` also hold the terms of the next two updates.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noise, assert_same_weights, copy_weights, make_goal_env

from sb3_caif import ContrastiveAIF, load_hyperparams
from sb3_caif.agents.policy import CnnPolicy, MlpPolicy
from sb3_caif.storage.archive import FORMAT_VERSION, read_tensors
from sb3_caif.zoo.registration import ALGORITHMS

RELEASED = Path(__file__).parent / "released"
PINNED = sorted(str(path.parent.relative_to(RELEASED)) for path in RELEASED.glob("*/*/losses.json"))
SAVED = sorted(str(path.parent.relative_to(RELEASED)) for path in RELEASED.glob("**/agent.zip"))


def load_agent(directory):
    if not (directory / "agent.zip").exists():  # the paper's networks are too large to keep, so a seed stands for them
        actions = spaces.Discrete(3) if directory.name.endswith("discrete") else spaces.Box(-1, 1, (2,))
        env = make_goal_env(spaces.Box(0, 255, (64, 64, 3), np.uint8), action_space=actions)
        sizes = {"batch_size": 4, "sequence_length": 6, "horizon": 3, "precision": "float32"}
        return ContrastiveAIF(env=env, seed=0, **load_hyperparams("caif", "default", "paper") | sizes)
    with zipfile.ZipFile(directory / "agent.zip") as archive:
        algorithm_name = json.loads(archive.read("sb3_caif.json"))["kind"].split()[0]
    return ALGORITHMS[algorithm_name].load(directory / "agent.zip")


def assert_expected_actions(predictor, directory):
    expected, state, actions = np.load(directory / "expected.npz"), None, []
    for frame in expected["frames"]:
        observation = {"observation": frame, "desired_goal": expected["goal"], "joints": [0, 0]}
        action, state = predictor.predict(observation, state, None, True)
        actions.append(action)
    # Pixel-AI differentiates by finite differences, which magnify the rounding of one processor against another's.
    tolerance = 2e-2 if directory.name == "pixel_ai" else 1e-4
    np.testing.assert_allclose(state[0], expected["belief"], atol=tolerance)
    if "actions" in expected:
        np.testing.assert_allclose(actions, expected["actions"], atol=tolerance)
    else:
        np.testing.assert_allclose(
            action, expected["action"], atol=10 * tolerance if directory.name == "pixel_ai" else tolerance
        )


def test_this_format_version_has_its_files():
    assert any(name.startswith(f"v{FORMAT_VERSION}") for name in SAVED)


@pytest.mark.parametrize("name", sorted({*SAVED, *PINNED}))
def test_released_agents_act_the_same(name):
    assert_expected_actions(load_agent(RELEASED / name), RELEASED / name)


@pytest.mark.parametrize("name", PINNED)
def test_released_agents_have_the_same_losses(name):
    model = load_agent(RELEASED / name)
    model.load_replay_buffer(RELEASED / name / "replay.pkl")
    if hasattr(model, "_learner"):
        model._learner.generator.manual_seed(0)
    for expected in json.loads((RELEASED / name / "losses.json").read_text()):
        model.train(1)
        assert dict(model.logger.name_to_value) == pytest.approx(expected, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("name", SAVED)
def test_released_files_load_whole_and_resume(name):
    directory = RELEASED / name
    model = load_agent(directory)
    loaded_weights = copy_weights(model)
    model.load_replay_buffer(directory / "replay.pkl")
    replay = model.replay_buffer
    with zipfile.ZipFile(directory / "agent.zip") as archive:
        saved_weights, saved_optimizer = read_tensors(archive, "policy"), read_tensors(archive, "policy.optimizer")
    th.testing.assert_close(
        list(loaded_weights.values())[: len(saved_weights)], list(saved_weights.values()), rtol=0, atol=0
    )
    th.testing.assert_close(model.policy.optimizer.state_dict()["state"], saved_optimizer["state"], rtol=0, atol=0)
    with np.load(directory / "replay.pkl") as saved:
        action_column = "pose" if "pose" in replay.columns and "pose" not in saved else "action"
        for column in {"first", "terminal", "previous", "reward"} & set(saved):
            np.testing.assert_array_equal(replay.columns[column][: replay.size()], saved[column])
        np.testing.assert_array_equal(replay.columns[action_column][: replay.size()], saved["action"])
        frames = np.concatenate([part.ravel() for part in replay.pool.gather(np.arange(len(replay.pool))).values()])
        saved_dtype = np.float32 if model.policy.observations.sensors["observation"].shape == (3,) else np.uint8
        np.testing.assert_array_equal(frames, np.frombuffer(saved["frames.bin"], saved_dtype))

    model.set_env(Noise(model.observation_space, model.action_space))
    assert (replay.steps, model._n_updates, model.learn(16)._n_updates) == (32, 4, 6)
    model.set_parameters(directory / "agent.zip")
    assert_same_weights(loaded_weights, copy_weights(model))


def test_a_version_1_agent_continues_with_its_own_losses():
    model = ContrastiveAIF.load(RELEASED / "v1/agent.zip")
    assert (model.continuity_weight, model.gamma, model.contrast_weight) == (0, 0.9, 0.3)


@pytest.mark.parametrize("name", ["v1", "v2/caif"])
def test_an_earlier_agent_continues_without_hindsight_or_curiosity(name):
    model = ContrastiveAIF.load(RELEASED / name / "agent.zip", policy_kwargs={"encoder": "patch"})
    assert model.annealing_updates == model.invariance_weight == 0
    assert (model.hindsight_fraction, model.curious_fraction, model.neglect_weight) == (0, 0, 0)
    assert model.detour_fraction == 0.3


@pytest.mark.parametrize("name", ["v1", "v2/caif", "v3/caif", "v3/controllable"])
def test_an_earlier_agent_continues_without_the_keywords_of_version_4(name):
    model = ContrastiveAIF.load(RELEASED / name / "agent.zip")
    assert model.foresight_weight == model.goal_radius == model.offset_rate == 0


def test_an_earlier_agent_with_discrete_actions_still_has_no_exploration_phases():
    assert ContrastiveAIF.load(RELEASED / "v2/discrete.zip").detour_fraction == 0


def test_earlier_policy_files_open_with_their_weights():
    with zipfile.ZipFile(RELEASED / "v2/policy.zip") as archive:
        saved = list(read_tensors(archive, "policy").values())
    th.testing.assert_close(list(MlpPolicy.load(RELEASED / "v2/policy.zip").state_dict().values())[: len(saved)], saved)
    assert_expected_actions(CnnPolicy.load(RELEASED / "v4/continuous/policy.zip"), RELEASED / "v4/continuous")
