"""The probes, their figures and the callback."""

import numpy as np
import pytest
from helpers import IMAGE, VECTOR, Noise, copy_weights, has_same_weights, make_goal_env, make_small_agent
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_learning import STEPS, make_gauge, make_quick_agent

from sb3_caif import analysis
from sb3_caif.analysis.episodes import get_latest_episode


def test_the_probes_show_what_a_trained_agent_knows(variant, tmp_path):
    env = make_gauge(observation_space=IMAGE)
    model, show = make_quick_agent(variant, env).learn(STEPS), env.unwrapped.show
    Image.fromarray(show(1)).save(goal := tmp_path / "goal.png")
    low, high = analysis.utility_of_frames(model, [show(0.1), goal], goal)
    assert low < high

    episode = analysis.record_episode(model, env, seed=0)
    along = analysis.utility_of_episode(model, episode)
    assert (len(episode.actions), len(along)) == (12, 13) and along[0] < along[-1]
    assert along[0] == pytest.approx(analysis.utility_of_frames(model, episode.frames[:1], goal)[0], abs=1e-5)

    real, imagined = analysis.imagine(model, episode, start=0, horizon=4)
    np.testing.assert_array_equal(real, episode.frames[:5])
    otherwise = analysis.imagine(model, episode._replace(actions=0 * episode.actions), start=0, horizon=4).imagined
    assert imagined.dtype == np.uint8 and imagined[-1].mean() > otherwise[-1].mean() + 50
    hidden = episode._replace(frames=np.concatenate([episode.frames[:1], 0 * episode.frames[1:]]))
    np.testing.assert_array_equal(analysis.imagine(model, hidden, start=0, horizon=4).imagined, imagined)

    matches = analysis.best_matches(model, goal, count=3)
    assert matches.frames.mean() > 190 and matches.goal_utility == pytest.approx(high, abs=1e-5)
    np.testing.assert_allclose(analysis.utility_of_frames(model, matches.frames, goal), matches.utilities, atol=1e-5)


@pytest.mark.parametrize("space", [IMAGE, VECTOR], ids=["image", "vector"])
def test_the_callback_logs_three_figures_and_changes_nothing(agent, make_agent, space, tmp_path):
    watched = make_agent(make_goal_env(space), tensorboard_log=str(tmp_path)).learn(48, analysis.InspectionCallback(40))
    assert has_same_weights(copy_weights(watched), copy_weights(make_agent(make_goal_env(space)).learn(48)))
    tags = EventAccumulator(str(tmp_path / f"{agent.__name__}_1")).Reload().Tags()["images"]
    assert sorted(tags) == ["inspect/best_matches", "inspect/imagination", "inspect/utility"]


def test_replays_get_latest_episode_is_what_happened():
    env = make_gauge(length=5)
    episode = get_latest_episode(make_small_agent(env, gradient_steps=0).learn(32))
    frames = [env.reset()[0]["observation"], *(env.step(action)[0]["observation"] for action in episode.actions)]
    assert len(frames) == 6
    np.testing.assert_array_equal(episode.frames, frames)


def test_an_agent_without_a_goal_is_probed_without_one(tmp_path):
    model = make_small_agent(Noise(), variant="dreamer").learn(32)
    episode = analysis.record_episode(model, Noise(), seed=0)
    assert episode.goal is None and analysis.utility_of_episode(model, episode).shape == (8,)
    assert len(analysis.plot_matches(analysis.best_matches(model, count=3)).axes) == 3
    analysis.save_gif(tmp_path / "episode.gif", episode.frames, episode.frames[:1], scale=2)
    with Image.open(tmp_path / "episode.gif") as gif:
        assert (gif.n_frames, gif.size) == (8, (136, 68))


def test_mistakes_are_named():
    model, frame = make_small_agent(), IMAGE.sample()
    episode = analysis.record_episode(model, make_goal_env())
    for call, cause in [
        (lambda: analysis.utility_of_frames(model, [frame]), "pass `goal`"),
        (lambda: analysis.utility_of_frames(model, frame, frame), "single frame in a list"),
        (lambda: analysis.utility_of_frames(model, "goal.png", frame), "single frame in a list"),
        (lambda: analysis.save_gif("unwritten.gif", [frame / 255]), "uint8"),
        (lambda: analysis.best_matches(model, frame), "Replay is empty"),
        (lambda: analysis.imagine(model, episode, start=8), "from 0 to 7"),
        (lambda: model.learn(16, analysis.InspectionCallback()), "tensorboard_log"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
