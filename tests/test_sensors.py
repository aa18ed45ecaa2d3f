"""Several sensors, GoalEnvs, partial goals, cameras and arrival."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import IMAGE, VECTOR, Noise, gather_frames, make_goal_env, make_small_agent, play_episode
from PIL import Image
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.vec_env import DummyVecEnv
from test_acting import QUICK, Slider

from sb3_caif import ContrastiveAIF, GoalImageWrapper, GoalVectorWrapper, analysis
from sb3_caif.envs.push import choose_scripted_action

ROBOT = spaces.Dict(
    scene=IMAGE, wrist=spaces.Box(0, 255, (20, 24), np.uint8), joints=VECTOR, gripper=spaces.Discrete(2)
)
LEFT = np.broadcast_to(np.arange(32) < 16, (32, 32))


@pytest.mark.parametrize("keys", [["scene"], ["scene", "joints"]])
@pytest.mark.every_variant
def test_every_sensor_reaches_the_belief_and_survives_the_files(agent, make_agent, keys, tmp_path):
    env = GoalImageWrapper(Noise(ROBOT), {key: ROBOT[key].sample() for key in keys})
    model = make_agent(env, "MultiInputPolicy").learn(32)
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "replay")
    loaded, observation = agent.load(tmp_path / "agent", env), env.reset(seed=0)[0]
    loaded.load_replay_buffer(tmp_path / "replay")
    belief = model.predict(observation, None, True, True)[1][0]
    np.testing.assert_array_equal(loaded.predict(observation, None, True, True)[1][0], belief)
    assert len(model.policy.observations.sensors) == 4
    for key in model.policy.observations.sensors:
        np.testing.assert_array_equal(gather_frames(loaded, key=key), gather_frames(model, key=key))
        changed = observation | {key: observation[key] // 2 if key != "gripper" else 1 - observation[key]}
        assert not np.allclose(model.predict(changed, None, True, True)[1][0], belief)
    episode = analysis.record_episode(model, env)
    assert analysis.imagine(model, episode, 1, 2).imagined.shape == (3, 32, 32, 3)
    assert analysis.utility_of_episode(model, episode).shape == (8,)


class SliderGoalEnv(Slider):
    """Its observation has the shape of the goal, and is not what the goal is compared with."""

    observation_space = spaces.Dict(
        dict.fromkeys(["observation", "achieved_goal", "desired_goal"], Slider.action_space)
    )

    def describe(self):
        return {"observation": -self.position, "achieved_goal": self.position, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-0.8, 0.8, 2).astype(np.float32)
        return self.describe(), {}

    def step(self, action):
        result = super().step(action)
        return self.describe(), *result[1:]

    def compute_reward(self, *_):
        raise AssertionError("compute_reward was called")


@pytest.fixture(scope="module")
def slider_agent():
    return ContrastiveAIF("MultiInputPolicy", SliderGoalEnv(), **QUICK).learn(750)


def test_a_goal_env_is_learnt_as_it_comes(slider_agent):
    for seed in range(5):
        observation = play_episode(slider_agent, SliderGoalEnv(), seed)[0]
        np.testing.assert_allclose(observation["achieved_goal"], observation["desired_goal"], atol=0.15)


def test_arrival_and_its_estimate_follow_the_true_distance(slider_agent):
    positions = np.float32([[0.02, 0], [0.45, 0], [0.9, 0]])
    batch = {"observation": -positions, "achieved_goal": positions, "desired_goal": 0 * positions}
    assert slider_agent.is_goal_reached(batch).tolist() == [True, False, False]
    np.testing.assert_allclose(slider_agent.estimate_steps_to_goal(batch), [0, 3, 6], rtol=0.5)
    assert slider_agent.is_goal_reached({key: part[0] for key, part in batch.items()}, state=None) is True
    assert slider_agent.is_goal_in_data(batch | {"desired_goal": 5 * positions}).tolist() == [True, False, False]
    slider_agent.logger.dump = lambda step: None
    slider_agent.dump_logs()
    assert 0 < slider_agent.logger.name_to_value["rollout/goal_reached"] <= 1
    assert "goal reached" in slider_agent._describe_progress()


def test_a_mask_given_after_training_needs_no_replay(slider_agent, tmp_path):
    slider_agent.save(tmp_path / "agent")
    model = ContrastiveAIF.load(tmp_path / "agent")
    env = GoalVectorWrapper(SliderGoalEnv(), {"achieved_goal": [0.5, 1]}, mask=[True, False])
    ends = [play_episode(model, env, seed)[0] for seed in range(6)]
    positions = np.array([one["achieved_goal"] for one in ends])
    np.testing.assert_allclose(positions[:, 0], 0.5, atol=0.15)
    assert positions[:, 1].min() < 0.5 and all(map(model.is_goal_reached, ends))


def test_a_masked_goal_is_stored_as_the_frames_that_match_it(make_agent):
    env = GoalVectorWrapper(Slider(), [0.2, 1], mask=[True, False])
    model = make_agent(env, learning_starts=400).learn(448)
    goals = gather_frames(model, "goal")[-20:]
    assert abs(goals[:, 0] - 0.2).max() < 0.1 and np.ptp(goals[:, 1]) > 0.3
    assert (goals[:, 0] == np.float32(0.2)).any()  # the goal is pasted over the matches that a search found


def test_retargeting_finds_the_matches_of_a_new_mask():
    model = make_small_agent(GoalVectorWrapper(Slider(), [0, 0]), learning_starts=2000).learn(2000)
    model.retarget([0.2, 1], 1, mask=[True, False])
    exemplars = model.policy.agent.exemplars
    matches = exemplars.thumbnails[:16] / exemplars.scale + exemplars.center
    assert (matches[:, 0] - 0.2).abs().max() < 0.1 and np.ptp(matches[:, 1].numpy()) > 1


def test_a_masked_match_improves_as_the_object_comes_nearer():
    exemplars, (rows, columns) = make_small_agent().policy.agent.exemplars, np.ogrid[:64, :64]

    def draw_disc(column, radius):
        return th.from_numpy(np.hypot(rows - 32, columns - column) < radius)

    frames = th.stack([draw_disc(32 + offset, 6) for offset in (0, 2, 4, 8, 12, 20)])[:, None].expand(-1, 3, -1, -1)
    thumbnails = exemplars.make_thumbnails({"observation": frames})
    weights = exemplars.make_weights({"observation": draw_disc(32, 10)[None]})
    assert (exemplars.compute_match_costs(thumbnails[:1], weights, thumbnails)[0].diff() > 0).all()


def test_every_form_of_a_mask_gives_the_same_one(tmp_path):
    picture, white = IMAGE.sample(), np.uint8(255 * LEFT)
    Image.fromarray(white).resize((64, 64), 0).save(tmp_path / "mask.png")
    Image.fromarray(np.dstack([picture, white])).save(tmp_path / "alpha.png")
    np.save(tmp_path / "mask.npy", LEFT)
    masks = [
        LEFT,
        white,
        1.0 * LEFT,
        np.dstack([LEFT] * 3),
        tmp_path / "mask.png",
        tmp_path / "mask.npy",
        lambda _: LEFT,
    ]
    for goal, mask in [*((picture, mask) for mask in masks), (tmp_path / "alpha.png", None)]:
        observation = GoalImageWrapper(Noise(), goal, mask=mask).reset()[0]
        np.testing.assert_array_equal(observation["goal_mask"], LEFT)
        np.testing.assert_array_equal(observation["desired_goal"], picture)


def test_what_a_mask_hides_has_no_effect_on_the_action():
    model, observation = make_small_agent(make_goal_env(action_space=VECTOR)).learn(64), make_goal_env().reset()[0]
    goals = [IMAGE.sample()]
    goals += [np.where(mask[..., None], goals[0], IMAGE.sample()) for mask in (LEFT, ~LEFT)]
    actions = [
        model.predict(observation | {"desired_goal": goal, "goal_mask": LEFT}, None, True, True)[0] for goal in goals
    ]
    assert np.allclose(actions[0], actions[1]) and not np.allclose(actions[0], actions[2])
    for name in ("goal_mask/scene", "goal_mask_2"):
        with pytest.raises(ValueError, match=f"'{name}' is the mask of no goal.*'goal_mask'"):
            model.predict(observation | {name: LEFT})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: GoalImageWrapper(Noise(), IMAGE.sample(), mask=LEFT[:20]), "mask.*shape"),
        (lambda: GoalImageWrapper(Noise(), IMAGE.sample(), mask=0 * LEFT), "mask is empty"),
        (lambda: GoalImageWrapper(Noise(), np.zeros((32, 32, 4), np.uint8)), "mask is empty"),
        (lambda: GoalVectorWrapper(Noise(VECTOR), [0, 0, 0], mask=[1, 0]), "mask must.*shape"),
        (lambda: GoalVectorWrapper(Noise(VECTOR), [0, 0, 0], mask=[0, 0, 0]), "mask is empty"),
        (lambda: make_goal_env().set_goal(IMAGE.sample(), LEFT), "Build another"),
        (lambda: GoalImageWrapper(Noise(ROBOT), {"top": IMAGE.sample()}), r"lacks the keys \['top'\]"),
        (lambda: GoalImageWrapper(Noise(ROBOT), IMAGE.sample()), "key="),
        (lambda: GoalImageWrapper(Noise(), IMAGE.sample(), crop=(0, 0, 40, 20)), "crop must"),
        (lambda: GoalImageWrapper(Noise(), IMAGE.sample(), size=4), "size must"),
        (lambda: make_small_agent().is_goal_reached(make_goal_env().reset()[0]), "Call learn"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.parametrize("is_vectorised", [False, True])
def test_predict_takes_the_cameras_own_frames(is_vectorised, tmp_path):
    camera = spaces.Box(0, 255, (480, 640, 3), np.uint8)
    raw_env, goal = Noise(camera, VECTOR), camera.sample()
    mask = np.broadcast_to(np.arange(640) < 320, (480, 640))
    env = GoalImageWrapper(Noise(camera, VECTOR), goal, size=32, crop=(80, 0, 560, 480), mask=mask)
    observation = env.reset(seed=0)[0]
    np.testing.assert_allclose(
        observation["desired_goal"], goal[:, 80:560].reshape(32, 15, 32, 15, 3).mean((1, 3)), atol=0.51
    )
    np.testing.assert_array_equal(observation.pop("goal_mask"), LEFT)
    make_small_agent(DummyVecEnv([lambda: env]) if is_vectorised else env).learn(16).save(tmp_path / "agent")
    model, raw = (
        ContrastiveAIF.load(tmp_path / "agent"),
        {"observation": raw_env.reset(seed=0)[0], "desired_goal": goal},
    )
    np.testing.assert_allclose(*(model.predict(one, None, True, True)[0] for one in (raw, observation)), atol=1e-5)


def test_a_large_camera_takes_no_more_of_replay_than_a_small_one():
    model = make_small_agent(make_goal_env(spaces.Box(0, 255, (480, 640, 3), np.uint8))).learn(16)
    assert gather_frames(model).shape[1:] == (3, 55, 73)


def test_the_push_task_can_be_solved_and_its_mask_shows_only_the_block():
    with gym.make("caif/Push-v0") as env:
        check_env(env, warn=False)
        for seed in range(3):
            observation, info = env.reset(seed=seed)
            assert not info["is_success"]
            for _ in range(60):
                observation, _, _, truncated, info = env.step(choose_scripted_action(env.unwrapped))
            assert truncated and info["is_success"]
    goal, mask = observation["desired_goal"].astype(int), observation["goal_mask"].astype(bool)
    is_block, is_hand = goal[..., 0] > 2 * goal[..., 1], goal[..., 2] > 2 * goal[..., 0]
    assert is_block.any() and mask[is_block].all() and is_hand.any() and not mask[is_hand].any()
