"""Training in a thread while the environment runs."""

import threading

import numpy as np
import pytest
from helpers import VECTOR, make_goal_env, make_small_agent, play_episode
from test_acting import QUICK, Slider

from sb3_caif import ContrastiveAIF, GoalVectorWrapper


@pytest.fixture(autouse=True)
def assert_no_thread_is_left():
    yield
    assert not [thread for thread in threading.enumerate() if "sb3_caif" in thread.name]


def test_collection_never_waits_for_an_update(make_agent):
    model, may_update = make_agent(make_goal_env(VECTOR), background_training=True), threading.Event()
    update = model._learner.update
    model._learner.update = lambda *arguments, **keywords: may_update.wait(60) and update(*arguments, **keywords)
    counts = []

    def release_at_the_end(*_):
        counts.append(model._n_updates)
        return model.num_timesteps < 96 or not may_update.set()

    assert model.learn(96, release_at_the_end)._n_updates == 12 and not any(counts)


def test_it_learns():
    env = GoalVectorWrapper(Slider(), [0.5, -0.5])
    model = ContrastiveAIF("MlpPolicy", env, background_training=True, **QUICK).learn(700)
    np.testing.assert_allclose(play_episode(model, env)[0]["observation"], [0.5, -0.5], atol=0.15)


def test_saving_mid_run_and_ctrl_c_lose_nothing(tmp_path):
    model = make_small_agent(make_goal_env(VECTOR), background_training=True, updates_per_step=5).learn(32)

    def save_then_interrupt(*_):
        model.save(tmp_path / "agent")
        model.save_replay_buffer(tmp_path / "replay")
        if model.num_timesteps == 41:
            raise KeyboardInterrupt
        return True

    with pytest.raises(KeyboardInterrupt):
        model.learn(1000, save_then_interrupt)
    loaded = ContrastiveAIF.load(tmp_path / "agent", make_goal_env(VECTOR))
    loaded.load_replay_buffer(tmp_path / "replay")
    adam_steps = loaded.policy.optimizer.state_dict()["state"][0]["step"]
    assert loaded.replay_buffer.steps == model.replay_buffer.steps == 72 and adam_steps == loaded._n_updates > 160


def test_a_learner_that_dies_raises_in_learn_and_leaves_a_model_that_resumes():
    model = make_small_agent(make_goal_env(VECTOR), background_training=True).learn(32)
    actions = model.replay_buffer.columns["action"]
    actions[:], saved = np.nan, actions.copy()
    with pytest.raises(ValueError, match="not finite"):
        model.learn(16)
    actions[:] = saved
    assert model.learn(16)._n_updates == 6
