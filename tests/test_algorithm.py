"""What users of Stable-Baselines3 rely on, and what a goal-driven agent promises."""

import inspect
import pydoc
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import (
    IMAGE,
    NARROW,
    VECTOR,
    Noise,
    copy_weights,
    has_same_weights,
    make_goal_env,
    make_goal_envs,
    make_rssm_agent,
    sample_batch,
)
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_caif import ContrastiveAIF, GoalVectorWrapper, load_hyperparams
from sb3_caif.agents.keywords import describe_agent
from sb3_caif.data.sampling import Sampling


class Scramble(gym.Wrapper):
    def step(self, action):
        observation, _, terminated, truncated, _ = self.env.step(action)
        noise = np.random.default_rng().normal()
        return observation, noise, terminated, truncated, {"is_success": noise > 0, "state": noise}


class At(BaseCallback):
    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def _on_step(self):
        return self.n_calls != self.step or bool(self.action())


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
@pytest.mark.every_variant
def test_weights_depend_on_the_seed_and_only_a_dreamers_on_rewards(make_agent, action_space):
    plain = copy_weights(make_agent(make_goal_env(action_space=action_space)).learn(64))
    assert has_same_weights(plain, copy_weights(make_agent(make_goal_env(action_space=action_space)).learn(64)))
    scrambled = make_agent(Scramble(make_goal_env(action_space=action_space))).learn(64)
    goal_driven = "reward" not in scrambled.replay_buffer.columns
    assert goal_driven == type(scrambled).__name__.endswith("AIF") == has_same_weights(plain, copy_weights(scrambled))
    assert not has_same_weights(
        plain, copy_weights(make_agent(make_goal_env(action_space=action_space), seed=1).learn(64))
    )


@pytest.mark.parametrize(
    "action_space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 4], start=[1, 0]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
        spaces.Box(np.array([-2.0, 1.0]), np.array([0.1, 9.0]), dtype=np.float64),
        spaces.Box(0, 1, (2, 3)),
    ],
    ids=str,
)
def test_action_spaces(agent, make_agent, action_space, tmp_path):
    env = make_goal_env(VECTOR, action_space=action_space)  # it checks each action
    make_agent(env).learn(48).save(tmp_path / "agent")
    model = agent.load(tmp_path / "agent")
    assert model.action_space == action_space
    for deterministic in (True, False):
        assert action_space.contains(model.predict(env.reset()[0], deterministic=deterministic)[0])


@pytest.mark.parametrize(
    "space",
    [
        *(spaces.Box(0, 255, shape, np.uint8) for shape in [(40, 40, 1), (1, 40, 40), (40, 40, 2), (2, 40, 40)]),
        *(spaces.Box(0, 255, shape, np.uint8) for shape in [(40, 40), (33, 84, 3), (256, 256, 3)]),
        spaces.Box(-1, 1, (32, 32, 3), np.float32),
    ],
    ids=str,
)
def test_image_spaces(make_agent, space):
    env = make_goal_env(space)
    model = make_agent(env).learn(32)
    assert model._n_updates == 4
    model.env.seed(3)
    raw, wrapped = model.env.reset(), env.reset(seed=3)[0]  # the same picture, transposed by SB3 or not
    np.testing.assert_array_equal(*(model.predict(one, deterministic=True)[1][0] for one in (raw, wrapped)))


@pytest.mark.parametrize("length", [1, 2, None])
def test_episodes_of_any_length_are_learnt_from(make_agent, length):
    model = make_agent(make_goal_env(length=length))
    before = copy_weights(model)
    assert not has_same_weights(before, copy_weights(model.learn(32)))
    assert model.replay_buffer.steps == 32


@pytest.mark.parametrize("terminates", [True, False])
def test_only_termination_is_learnt_as_an_ending(make_agent, terminates):
    env = make_goal_env(VECTOR, length=2, terminates=terminates)
    model = make_agent(env, updates_per_step=3, learning_rate=1e-2).learn(64)
    assert model.replay_buffer.columns["terminal"].sum() == 32 * terminates
    batch = sample_batch(model, Sampling(32, 6))
    world = model.policy.agent.world
    states = world.infer_states(batch, model._get_settings()).states
    assert (world.predict_termination(states).max() > 0.5) == terminates


@pytest.mark.parametrize("n_envs", [1, 4, 16])
@pytest.mark.parametrize("train_freq", [1, 4, (2, "step")])
def test_updates_are_counted_per_frame(make_agent, n_envs, train_freq):
    model = make_agent(make_goal_envs(n_envs, observation_space=VECTOR), train_freq=train_freq, updates_per_step=1 / 32)
    before = model.learn(64)._n_updates
    assert model.learn(128)._n_updates - before == 4


def test_the_papers_schedule_counts_episodes():
    model = make_rssm_agent(train_freq=(1, "episode"), gradient_steps=3, learning_starts=0, warmup_episodes=4).learn(42)
    assert model._n_updates == 9
    assert make_rssm_agent(gradient_steps=-1, train_freq=4).learn(20)._n_updates == 8


def test_without_curiosity_exploration_phases_are_random():
    for action_space, expected in ((spaces.Box(-1, 1, (2,)), 30), (spaces.Discrete(3), 0)):
        model = make_rssm_agent(
            make_goal_env(VECTOR, action_space=action_space), train_freq=20, curious_fraction=0
        ).learn(20)
        with mock.patch.object(
            model._collector.explorer, "choose_actions", wraps=model._collector.explorer.choose_actions
        ) as choose:
            model.learn(100)
        assert choose.call_count == expected


def test_the_curious_warm_up_finds_the_pictured_state_far_more_often_than_white_noise():
    def count_arrivals(curious):
        model = ContrastiveAIF(
            "CnnPolicy", "caif/MiniGrid-Empty-6x6-v0", curious_warmup=curious, seed=0, policy_kwargs=NARROW
        )
        model.gradient_steps = 0
        model.learn(2000)
        return model.replay_buffer.columns["terminal"].sum()

    assert count_arrivals(True) > 3 * count_arrivals(False)


class Clock(Noise):
    def observe(self):
        return np.full(3, self.time / 1000, np.float32)


def test_sequences_are_never_spliced(make_agent, tmp_path):
    def make():
        return GoalVectorWrapper(Clock(VECTOR, length=None), [0, 0, 0])

    def interrupt():
        raise KeyboardInterrupt

    model = make_agent(make()).learn(16).learn(16)
    model.learn(16, At(5, lambda: False), reset_num_timesteps=False).learn(16, reset_num_timesteps=False)
    with pytest.raises(KeyboardInterrupt):
        model.learn(16, At(5, interrupt), reset_num_timesteps=False, progress_bar=True)
    model.save_replay_buffer(tmp_path / "replay")
    model.learn(16, reset_num_timesteps=False, progress_bar=True).set_env(make())
    model.learn(16, reset_num_timesteps=False)
    for _ in range(2):
        batch = sample_batch(model, Sampling(500, 4))
        ticks = (batch.frames["observation"][batch.frame][..., 0] * 1000).round().diff(dim=0)
        assert (ticks[~batch.first[1:]] == 1).all()
        model.load_replay_buffer(tmp_path / "replay")
        model.learn(16, reset_num_timesteps=False)


def test_predict_is_recurrent_and_resets_one_environment_at_a_time(make_agent):
    env = make_goal_envs(3, action_space=spaces.Box(-1, 1, (2,)))
    model, observation = make_agent(env).learn(48), env.reset()
    fresh, state = model.predict(observation, deterministic=True)
    kept = [part.copy() for part in state]
    later, _ = model.predict(observation, state, np.array([False, True, False]), deterministic=True)
    assert fresh.shape == (3, 2)
    assert np.isclose(later, fresh, atol=1e-6).all(1).tolist() == [False, True, False]
    np.testing.assert_equal(kept, list(state))
    single, _ = model.predict({key: value[2] for key, value in observation.items()}, deterministic=True)
    np.testing.assert_allclose(single, fresh[2], atol=1e-5)


def test_predict_follows_a_changed_goal_and_changed_weights(make_agent):
    env = make_goal_env(action_space=spaces.Box(-1, 1, (2,)))
    model, observation = make_agent(env), env.reset(seed=0)[0]
    other = {**observation, "desired_goal": observation["observation"]}

    def act(one):
        return model.predict(one, episode_start=[True], deterministic=True)[0]

    assert not np.allclose(act(observation), act(other))
    pair = {key: np.stack([observation[key], other[key]]) for key in observation}
    np.testing.assert_allclose(model.predict(pair, deterministic=True)[0], [act(observation), act(other)], atol=1e-5)
    before = act(observation)
    model.learn(32)
    assert not np.allclose(before, act(observation))


def test_evaluating_during_training_changes_nothing(make_agent, tmp_path):
    callbacks = [
        EvalCallback(
            make_goal_envs(2, observation_space=VECTOR), eval_freq=10, n_eval_episodes=2, warn=False, verbose=0
        ),
        CheckpointCallback(32, str(tmp_path), save_replay_buffer=True),
    ]
    watched = make_agent(make_goal_env(VECTOR)).learn(6.4e1, callbacks, log_interval=None)
    assert has_same_weights(copy_weights(watched), copy_weights(make_agent(make_goal_env(VECTOR)).learn(64)))
    assert isinstance(watched, BaseAlgorithm) and len(list(tmp_path.iterdir())) == 4
    assert evaluate_policy(watched, watched.get_env(), 2, return_episode_rewards=True)[1] == [7, 7]


@pytest.mark.every_variant
def test_each_free_energy_term_reaches_tensorboard(agent, variant, make_agent, tmp_path):
    make_agent(tensorboard_log=str(tmp_path)).learn(64)
    tags = EventAccumulator(str(tmp_path / f"{agent.__name__}_1")).Reload().Tags()["scalars"]
    own = {
        "temporal": {"past/temporal_contrast", "future/goal_match"},
        "likelihood": {"future/goal_match", "future/information_gain"},
        "reward": {"past/reward", "future/reward"},
    }[agent.fixed_architecture["utility"][0]]
    accuracy, complexity = (
        agent.fixed_architecture["representation"][0],
        "prediction" if variant == "caif" else "complexity",
    )
    past = {f"past/{term}" for term in ("free_energy", accuracy, complexity, "termination")}
    assert own | past | {"future/free_energy", "future/entropy", "rollout/ep_rew_mean"} <= set(tags)


def test_schedules_and_changed_attributes_take_effect(make_agent):
    model = make_agent(learning_rate=lambda remaining: remaining, behaviour_learning_rate="3e-4", buffer_size=1e3)
    model.annealing_updates = 0
    model.learn(64, At(20, lambda: not setattr(model, "updates_per_step", 0)))
    assert [group["lr"] for group in model.policy.optimizer.param_groups] == [0.75, 3e-4, 3e-4]
    assert model._n_updates == 2


def test_a_non_finite_loss_is_named_and_leaves_the_weights_alone(make_agent):
    model = make_agent().learn(32)
    before = copy_weights(model)
    model.replay_buffer.columns["action"][:] = np.nan
    with pytest.raises(ValueError, match=r"past/(contrast|action_recall|reconstruction) is not finite"):
        model.train(2)
    assert has_same_weights(before, copy_weights(model))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"gama": 0.9}, "'gama'. Did you mean 'gamma'"),
        ({"gamma": 1.5}, "gamma must be"),
        ({"batch_size": 2.5}, "batch_size must be a valid integer"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"train_freq": (1, "epoch")}, "train_freq"),
        ({"background_training": "no"}, "background_training must be a valid boolean"),
        ({"cuda_graph": True}, "needs device='cuda'"),
        ({"policy_kwargs": {"widht": 3}}, "Did you mean 'width'"),
        ({"policy_kwargs": {"utility": "best"}}, "utility must be one of"),
        ({"seed": -1}, "seed must be"),
        ({"seed": "1"}, "seed must be"),
        ({"verbose": "x"}, "verbose must be"),
        ({"gamma": True}, "gamma must be a number"),
        ({"max_action": 1}, "belong to Box actions"),
        ({"policy_kwargs": {"utility": "paper", "representation": "reconstruction"}}, "must be one of"),
        ({"policy": "MlpPolicy"}, "CnnPolicy"),
        ({"policy": "CnnLstmPolicy"}, "CnnPolicy"),
    ],
)
def test_bad_hyperparameters_are_refused_by_name(make_agent, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        make_agent(**keywords)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: gym.make("minigrid:MiniGrid-Empty-5x5-v0"), "RGBImgPartialObsWrapper"),
        (lambda: Noise(spaces.Box(0, 255, (7, 7, 3), np.uint8)), "RGBImgPartialObsWrapper"),
        (lambda: gym.wrappers.FrameStackObservation(make_goal_env(), 2), "frame stack"),
        (lambda: Noise(spaces.Discrete(4)), "images or vectors"),
        (lambda: make_goal_env(VECTOR), "MlpPolicy"),
        (lambda: VecNormalize(make_goal_envs(1)), "VecNormalize"),
        (lambda: VecFrameStack(make_goal_envs(1), 2), "VecFrameStack"),
        (lambda: make_goal_env(action_space=spaces.Box(-np.inf, np.inf, (1,))), "finite"),
    ],
)
def test_bad_environments_are_refused_by_cause(agent, make, cause):
    with pytest.raises((ValueError, AssertionError), match=cause):
        agent("CnnPolicy", make())


def test_bad_observations_are_refused_by_cause(make_agent):
    picture = IMAGE.sample()
    for observation, cause in [(picture, "keys"), (picture / 255, "dtype"), (picture[:20], "shape")]:
        with pytest.raises(ValueError, match=cause):
            make_agent().predict(
                observation if cause == "keys" else {"observation": observation, "desired_goal": picture}
            )
    with pytest.raises(ValueError, match="'observation' holds a value that is not finite"):
        make_agent(make_goal_env(VECTOR)).predict({"observation": np.full(3, np.nan), "desired_goal": np.zeros(3)})


def test_an_agent_that_cannot_see_goals_refuses_several(make_agent):
    env = GoalVectorWrapper(Noise(VECTOR), [[0, 0, 0], [1, 1, 1]])
    with pytest.raises(ValueError, match="goal_conditioned"):
        make_agent(env, policy_kwargs=NARROW | {"goal_conditioned": False}).learn(100)


def test_load_hyperparams_gives_constructor_keywords():
    assert load_hyperparams("caif", "CartPole-v1") == {"policy": "MlpPolicy"}
    assert load_hyperparams("caif", "Mine-v0") == {"policy": "MultiInputPolicy"}
    for arguments, cause in [(("cafe", "x"), "algorithm 'cafe'"), (("caif", "x", "best"), "preset 'best'")]:
        with pytest.raises(ValueError, match=cause):
            load_hyperparams(*arguments)


def test_a_changed_learning_rate_is_used_and_a_bad_one_refused(make_agent):
    model = make_agent().learn(16)
    model.learning_rate, model.annealing_updates = 1e-5, 0
    assert model.learn(16).policy.optimizer.param_groups[0]["lr"] == 1e-5
    model.learning_rate = lambda remaining: remaining - 0.5
    with pytest.raises(ValueError, match="learning_rate must be"):
        model.learn(16)


def test_a_run_too_short_to_train_says_so(agent):
    with pytest.warns(UserWarning, match="ended before it could train"):
        agent("CnnPolicy", make_goal_env()).learn(16)


def test_a_mission_string_is_named_as_ignored(make_agent):
    env = Noise(spaces.Dict({"observation": VECTOR, "desired_goal": VECTOR, "mission": spaces.Text(5)}))
    with pytest.warns(UserWarning, match="mission"):
        assert make_agent(env).learn(16)._n_updates == 2


def test_a_state_from_other_environments_is_refused(make_agent):
    model = make_agent()
    state = model.predict(make_goal_envs(2).reset())[1]
    with pytest.raises(ValueError, match="same 3 environment"):
        model.predict(make_goal_envs(3).reset(), state)


def test_predict_without_its_state_is_refused_after_ten_calls(make_agent):
    model, observation = make_agent(), make_goal_env().reset()[0]
    for predictor in (model, model.policy):
        for _ in range(20):
            predictor.predict(observation, episode_start=True)
        for _ in range(10):
            predictor.predict(observation)
        with pytest.raises(ValueError, match="without its state"):
            predictor.predict(observation)


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
def test_many_short_calls_of_learn_equal_one_long_one(make_agent, action_space):
    whole, parts = (make_agent(make_goal_env(VECTOR, action_space=action_space)) for _ in range(2))
    for _ in range(20):
        parts.learn(7, reset_num_timesteps=False)
    assert whole.learn(140).num_timesteps == parts.num_timesteps == 140
    assert has_same_weights(copy_weights(whole), copy_weights(parts))


@pytest.mark.parametrize(
    ("variant", "keywords", "owner"),
    [
        ("caif", {"free_nats": 3}, "'world_model': 'rssm'"),
        ("caif", {"policy_kwargs": {"recurrent_size": 8}}, "'world_model': 'rssm'"),
        ("caif_rssm", {"policy_kwargs": NARROW | {"embedding_size": 8}}, "embedding_size"),
        ("caif_rssm", {"reward_weight": 1}, "Dreamer and ContrastiveDreamer"),
        ("dreamer", {"alignment_weight": 1}, "utility='temporal'"),
        ("dreamer", {"encoder_head_start": 1}, "controllable"),
    ],
)
def test_a_keyword_without_effect_is_refused_with_its_owner(make_agent, keywords, owner):
    with pytest.raises(ValueError, match=f"has no effect on this agent|{owner}") as caught:
        make_agent(**keywords)
    assert owner in str(caught.value)


def test_help_shows_at_most_25_keywords_with_their_types_defaults_and_meanings():
    parameters, text = inspect.signature(ContrastiveAIF).parameters, " ".join(pydoc.render_doc(ContrastiveAIF).split())
    settings, architecture = describe_agent(ContrastiveAIF)
    model = ContrastiveAIF("CnnPolicy", make_goal_env())
    assert len(settings) + len(architecture) <= 25
    assert (parameters["gamma"].annotation, parameters["gamma"].default) == (float, model.gamma)
    assert all(name in parameters and description.split()[0] in text for name, (_, _, description) in settings.items())
    assert "free_nats: (float) The floor on the batch's mean KL. Default: 1.0." in text
