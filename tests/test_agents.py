"""What sets the four agents apart, and their presets."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import IMAGE, VECTOR, Noise, copy_weights, has_same_weights, make_goal_env, make_small_agent
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_caif import ContrastiveAIF, ContrastiveDreamer, Dreamer, LikelihoodAIF, load_hyperparams
from sb3_caif.agents.keywords import describe_agent
from sb3_caif.agents.named import AGENTS
from sb3_caif.networks.losses import compute_lambda_returns

TASKS = ["caif/MiniGrid-Empty-6x6-v0", "caif/MiniGrid-Empty-8x8-v0", "caif/Reacher-Easy-v0", "caif/Reacher-Hard-v0"]
dreamers = pytest.mark.parametrize("dreamer", [Dreamer, ContrastiveDreamer])


@pytest.mark.parametrize(("agent", "task"), [*((agent, TASKS[0]) for agent in AGENTS), (ContrastiveAIF, TASKS[2])])
def test_the_paper_preset_has_the_size_in_table_1_and_trains(agent, task):
    quick = {"warmup_episodes": 1, "gradient_steps": 1, "batch_size": 2, "horizon": 2}
    with gym.make(task) as env:
        model = agent(env=env, **load_hyperparams(agent.algorithm_name, task, preset="paper") | quick).learn(1)
    world = model.policy.agent.world
    encoder, rest = (
        sum(weight.numel() for weight in one.parameters()) for one in (world.encoder, world.representation)
    )
    assert (encoder, encoder + rest) == (
        690_144,
        {"contrast": 1_266_744, "reconstruction": 4_485_699}[agent.fixed_architecture["representation"][0]],
    )
    assert model._n_updates == 1 and th.isfinite(th.nn.utils.parameters_to_vector(world.parameters())).all()


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("task", TASKS)
def test_a_paper_preset_states_every_setting_and_agrees_with_the_others(agent, task):
    preset, reference = (load_hyperparams(algo, task, "paper") for algo in (agent.algorithm_name, "caif"))
    settings, architecture = describe_agent(agent, **preset["policy_kwargs"])
    assert settings.keys() - preset.keys() == {"background_training", "cuda_graph"}
    assert architecture.keys() == preset["policy_kwargs"].keys()
    preset, reference = (one.pop("policy_kwargs") | one for one in (preset, reference))
    specific = {"utility", "representation", "rewards", "reward_head_width", "frame_head_width", "contrast_size"}
    shared = preset.keys() & reference.keys() - specific  # the others describe heads that only some agents have
    assert {name: preset[name] for name in shared} == {name: reference[name] for name in shared}


@pytest.mark.parametrize("goal_driven", [ContrastiveAIF, LikelihoodAIF])
def test_a_goal_driven_agent_needs_a_goal(goal_driven):
    for env, wrapper in ((Noise(), "GoalImageWrapper"), (Noise(VECTOR), "GoalVectorWrapper")):
        with pytest.raises(ValueError, match=rf"env = {wrapper}\(env"):
            make_small_agent(env, variant=goal_driven.algorithm_name)
    with pytest.raises(ValueError, match="has no goal"):
        make_small_agent(variant=goal_driven.algorithm_name).set_env(Noise())


@dreamers
@pytest.mark.filterwarnings("ignore:These keys")
@pytest.mark.parametrize("space", [IMAGE, VECTOR, spaces.Dict({"camera": IMAGE, "speed": VECTOR})], ids=str)
def test_a_reward_agent_needs_no_goal(dreamer, space, tmp_path):
    env = Noise(space)
    model = make_small_agent(env, variant=dreamer.algorithm_name).learn(32)
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "replay")
    loaded, observation = dreamer.load(tmp_path / "agent", env), env.reset()[0]
    np.testing.assert_equal(*(one.predict(observation, deterministic=True) for one in (model, loaded)))
    loaded.load_replay_buffer(tmp_path / "replay")
    np.testing.assert_equal(*(one.replay_buffer.columns["reward"] for one in (model, loaded)))
    assert loaded.learn(16)._n_updates == 6
    with pytest.raises(ValueError, match="Unpack"):
        model.predict(env.reset())


@dreamers
def test_a_reward_agent_without_a_goal_takes_a_frame_stack(dreamer):
    assert (
        make_small_agent(VecFrameStack(DummyVecEnv([Noise]), 2), variant=dreamer.algorithm_name).learn(32)._n_updates
        == 4
    )


@dreamers
def test_the_unit_of_reward_does_not_matter(dreamer):
    envs = make_goal_env(), gym.wrappers.TransformReward(make_goal_env(), lambda reward: 1024 * reward)
    envs += (VecNormalize(DummyVecEnv([make_goal_env]), norm_obs=False),)
    plain, *others = (copy_weights(make_small_agent(env, variant=dreamer.algorithm_name).learn(32)) for env in envs)
    assert [one.pop("agent.world.utility.max_reward") for one in (plain, *others)] == [7 / 8, 896, 7 / 8]
    assert all(has_same_weights(plain, other) for other in others)


@dreamers
def test_bad_rewards_are_refused(dreamer, tmp_path):
    with pytest.raises(ValueError, match="reward that is not finite"):
        make_small_agent(
            gym.wrappers.TransformReward(make_goal_env(), lambda _: np.nan), variant=dreamer.algorithm_name
        ).learn(16)
    make_small_agent().learn(16).save_replay_buffer(tmp_path / "replay")
    with pytest.raises(ValueError, match="holds no rewards"):
        make_small_agent(variant=dreamer.algorithm_name).load_replay_buffer(tmp_path / "replay")


def test_a_goal_driven_agent_takes_a_dreamers_replay_without_its_rewards(tmp_path):
    make_small_agent(variant="dreamer").learn(16).save_replay_buffer(tmp_path / "replay")
    (model := make_small_agent()).load_replay_buffer(tmp_path / "replay")
    assert model.replay_buffer.steps == 16 and "reward" not in model.replay_buffer.columns


def test_no_reward_follows_an_ending():
    rewards, values, ended = th.tensor([[1.0], [2.0], [4.0]]), th.full((3, 1), 100.0), th.tensor([[0.0], [1.0], [0.0]])
    assert compute_lambda_returns(rewards, values, ended, 0 * rewards, 0.5, 1.0).flatten().tolist() == [2, 2, 54]
