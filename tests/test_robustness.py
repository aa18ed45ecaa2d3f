"""What lets a goal picture differ from the world: the controllable encoder, and disturbed frames."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import NARROW, copy_weights, gather_frames, make_goal_env, make_rssm_agent, sample_batch
from scipy.fft import dctn
from test_update import HostReads

from sb3_caif import ContrastiveAIF, ContrastiveDreamer, GoalImageWrapper
from sb3_caif.data.sampling import Sampling
from sb3_caif.models.imagination import compute_behaviour_losses, sample_starts
from sb3_caif.models.rssm.augmentation import augment_images
from sb3_caif.models.rssm.controllable import GAIN

CONTROLLABLE = {"policy_kwargs": NARROW | {"encoder": "controllable"}, "precision": "float32", "encoder_head_start": 2}
BOX = spaces.Box(-1, 1, (2,))


class Cursor(gym.Env):
    """A small white cross over coloured blocks that scroll whatever it does."""

    observation_space, action_space = spaces.Box(0, 255, (32, 32, 3), np.uint8), BOX

    @staticmethod
    def draw(position, background):
        frame, (row, column) = background.copy(), np.rint(position).astype(int)
        frame[row - 2 : row + 3, column] = frame[row, column - 2 : column + 3] = 255
        return frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.background = self.np_random.integers(0, 160, (8, 8, 3), np.uint8).repeat(4, 0).repeat(4, 1)
        self.position = self.np_random.uniform(6, 25, 2)
        return self.draw(self.position, self.background), {}

    def step(self, action):
        self.position, self.background = np.clip(self.position + action, 4, 27), np.roll(self.background, 1, 1)
        return self.draw(self.position, self.background), 0.0, False, False, {}


def make_model_and_batch(length=8, **keywords):
    model = make_rssm_agent(make_goal_env(action_space=BOX), **keywords).learn(64)
    return model, sample_batch(model, Sampling(6, length, 0, 7))


def test_a_plain_picture_lands_by_the_distracted_frames_that_show_the_same_place():
    env = GoalImageWrapper(gym.wrappers.TimeLimit(Cursor(), 20), None)
    keywords = {"batch_size": 16, "sequence_length": 8, "world_head_start": 150, "gradient_steps": 0}
    model = make_rssm_agent(env, policy_kwargs={"encoder": "controllable"}, encoder_head_start=400, **keywords).learn(
        3000
    )
    model.train(150)
    scene, world = Cursor(), model.policy.agent.world
    frames, places = map(np.array, zip(*((scene.reset(seed=i)[0], scene.position) for i in range(400)), strict=True))
    plain = np.array([Cursor.draw(place, np.full((32, 32, 3), 60, np.uint8)) for place in places[:50]])
    known, asked = (
        world.embed_goal(world.encode({"observation": th.tensor(some).permute(0, 3, 1, 2)}))
        for some in (frames[50:], plain)
    )
    found = places[50:][th.cdist(asked, known).argmin(1)]
    assert np.median(np.linalg.norm(found - places[:50], axis=1)) < 3  # chance is 10 pixels


def test_places_are_the_lowest_frequencies_of_each_map_and_ignore_flat_colour():
    env = make_goal_env(spaces.Box(0, 255, (32, 48, 3), np.uint8))
    encoder = make_rssm_agent(env, **CONTROLLABLE).policy.agent.world.encoder.parts[0].requires_grad_(False)
    frames = th.randint(0, 200, (2, 3, 32, 48), dtype=th.uint8)
    detected = encoder.detectors(th.conv2d((frames - 128.0) / 20, encoder.get_filters(), encoder.edges.bias, 2))
    logits = th.einsum("nchw,mc->nmhw", detected, encoder.maps.weight[..., 0, 0].abs())
    maps = (GAIN * logits).exp() / (GAIN * logits).exp().sum((2, 3), True)
    expected = dctn(maps.numpy(), axes=(2, 3))[..., :6, :6].reshape(2, 4, 36)[..., 1:] / 2
    for tint in ([0, 0, 0], [50, 0, 20]):
        places = encoder.compute_frame_features(frames + th.tensor(tint, dtype=th.uint8)[:, None, None])
        np.testing.assert_allclose(places, expected.reshape(2, -1), atol=1e-4)


@pytest.mark.parametrize(("length", "steps"), [(12, range(0, 12, 2)), (8, [0, 2, 4, 6]), (2, [0, 1])])
def test_the_recall_error_pair_by_pair(length, steps):
    model, batch = make_model_and_batch(length, **CONTROLLABLE)
    encoder, errors = model.policy.agent.world.encoder.parts[0], []
    encoder.NOISE = 0
    th.nn.init.normal_(encoder.inverse_dynamics)
    features = th.cat([th.ones(len(batch.frames["observation"]), 1), encoder(batch.frames["observation"])], 1)
    for start, end, b in ((i, j, b) for i in steps for j in steps if 0 < j - i < 8 for b in range(6)):
        before, after = features[batch.frame[start, b]], features[batch.frame[end, b]]
        recalled = GAIN * th.stack(
            [before @ matrix @ after - after @ matrix @ before for matrix in encoder.inverse_dynamics]
        )
        taken = (batch.action[start + 1 : end + 1, b] - batch.action.mean((0, 1))).sum(0)
        errors.append((recalled - taken).square().sum() / (end - start) * ~batch.first[start + 1 : end + 1, b].any())
    th.testing.assert_close(
        encoder.compute_inverse_loss(batch.frames["observation"], batch), th.stack(errors).mean(), rtol=1e-3, atol=0
    )


def test_only_inverse_dynamics_trains_the_controllable_encoder_and_no_value_is_read_on_the_host():
    model, batch = make_model_and_batch(**CONTROLLABLE)
    world = model.policy.agent.world
    with HostReads() as watch:
        loss, terms, _ = world.compute_losses(batch, model._get_settings())
    assert watch.seen == []
    own = list(world.encoder.parts[0].parameters())
    gradients = [th.autograd.grad(one, own, retain_graph=True) for one in (loss, terms["controllability"])]
    th.testing.assert_close(*gradients)
    assert gradients[0][0].any()


def test_the_head_start_trains_the_encoder_alone_and_only_once():
    model, _ = make_model_and_batch(gradient_steps=0, **CONTROLLABLE)
    before = copy_weights(model)
    model.train(0)
    changed = [name for name, weight in copy_weights(model).items() if not th.equal(weight, before[name])]
    assert changed and all(".encoder." in name for name in changed)
    assert model._n_updates == 0

    model, _ = make_model_and_batch(**CONTROLLABLE)
    steps = model.policy.optimizer.state[model.policy.agent.world.encoder.parts[0].inverse_dynamics]["step"]
    assert model._n_updates > 1 and steps == model._n_updates + 2


def test_it_brings_a_longer_warm_up_unless_one_is_given():
    env, chosen = make_goal_env(action_space=BOX), {"policy_kwargs": {"encoder": "controllable"}}
    assert ContrastiveAIF("CnnPolicy", env, **chosen).learning_starts == 8000
    assert ContrastiveAIF("CnnPolicy", env, learning_starts=9, **chosen).learning_starts == 9
    assert ContrastiveAIF("MlpPolicy", make_goal_env(BOX, action_space=BOX), **chosen).learning_starts == 2000


def test_it_brings_a_longer_memory_and_a_level_utility_only_for_continuous_goals():
    def defaults(agent, action_space, encoder):
        model = agent("CnnPolicy", make_goal_env(action_space=action_space), policy_kwargs={"encoder": encoder})
        return model.sequence_length, model.goal_radius

    assert defaults(ContrastiveAIF, BOX, "controllable") == (24, 0.4)
    assert defaults(ContrastiveAIF, BOX, "patch") == defaults(ContrastiveAIF, None, "controllable") == (8, 0)
    assert defaults(ContrastiveDreamer, BOX, "controllable") == (8, 0)


def test_a_goal_radius_levels_the_utility_that_the_behaviour_learns_from():
    model, batch = make_model_and_batch()
    agent, distances = model.policy.agent, th.tensor([0, 0.4, 2, 50])
    levelled = agent.world.utility.saturate(-0.05 * distances, 0.4)
    th.testing.assert_close(levelled, -0.1 * (1 - th.exp(-distances / 0.4)))
    settings = model._get_settings() | {"goal_radius": 1e-4, "curious_fraction": 0, "ent_coef": 0}
    starts = sample_starts(agent.world, agent.world.infer_states(batch, settings), batch, settings)
    terms = compute_behaviour_losses(agent, starts, settings)[2]
    assert terms["free_energy"].item() == pytest.approx(0.1)


def test_pictures_too_small_for_it_are_refused():
    make_rssm_agent(make_goal_env(spaces.Box(0, 255, (30, 30), np.uint8)), **CONTROLLABLE).learn(32)
    with pytest.raises(ValueError, match="30 pixels a side"):
        make_rssm_agent(make_goal_env(spaces.Box(0, 255, (29, 64, 3), np.uint8)), **CONTROLLABLE)


def test_a_disturbed_frame_moves_by_up_to_three_pixels_and_changes_by_up_to_a_quarter():
    th.manual_seed(0)
    frames = th.zeros(500, 1, 64, 64, dtype=th.uint8)
    frames[..., 10, 40] = 160
    brightest, where = augment_images(frames).flatten(1).max(1)
    assert set((where // 64).tolist()) == set(range(7, 14)) and set((where % 64).tolist()) == set(range(37, 44))
    assert 105 < brightest.min() < 130 and 190 < brightest.max() < 215


def test_invariance_brings_a_disturbed_picture_nearer_to_the_clean_one():
    class Still(Cursor):
        def draw(self, position, _):
            return Cursor.draw(position, scenery)

    scenery, gaps = Cursor().reset(seed=0)[0] // 2, []
    for weight in (0, 3):
        env = GoalImageWrapper(gym.wrappers.TimeLimit(Still(), 20), scenery)
        model = make_rssm_agent(env, invariance_weight=weight, batch_size=16, world_head_start=200, gradient_steps=0)
        model.learn(500).train(200)
        world, frames = model.policy.agent.world, th.tensor(gather_frames(model)[::5])
        clean, moved = (
            world.embed_goal(world.encode({"observation": some})) for some in (frames, augment_images(frames))
        )
        gaps.append((clean - moved).norm(dim=1).mean() / th.pdist(clean).mean())
    assert gaps[1] < 0.7 * gaps[0]
