"""A world model that the package does not know trains, saves and is inspected."""

import torch as th
from helpers import play_episode
from test_any_goal import Corridor
from torch import nn

from sb3_caif import ContrastiveAIF, GoalVectorWrapper, analysis
from sb3_caif.models.base import Inference, WorldModel


class ToyModel(WorldModel):
    """The state is the observation itself."""

    name = "toy"

    def __init__(self, observations, actions, architecture):
        super().__init__(observations, actions, architecture)
        self.state_size = self.embedding_size = observations.sensors["observation"].shape[0]
        self.dynamics = self.layers.build_stack(self.state_size + actions.size, 1, self.state_size)

    def encode(self, features):
        return features["observation"]

    def embed_goal(self, encoded):
        return encoded

    def observe(self, state, action, encoded, sample):
        return encoded

    def imagine(self, state, action, sample=True):
        return self.dynamics(th.cat([state, action], -1))

    def score(self, embeddings, preferences):
        return {"goal_match": -0.1 * (embeddings - preferences.goals).square().sum(-1)}

    def compute_losses(self, batch, settings):
        frames = self.encode(batch.frames)
        states = frames[batch.frame]
        errors = nn.functional.mse_loss(self.imagine(states[:-1], batch.action[1:]), states[1:], reduction="none")
        loss = (errors.sum(-1) * ~batch.first[1:]).mean()
        return loss, {"free_energy": loss}, Inference(states, frames)


def test_a_toy_world_model_trains_saves_and_is_inspected(tmp_path):
    env = GoalVectorWrapper(Corridor(), Corridor.cells[6])
    keywords = {"learning_starts": 300, "updates_per_step": 1, "horizon": 4, "batch_size": 8, "seed": 0}
    model = ContrastiveAIF("MlpPolicy", env, policy_kwargs={"world_model": "toy", "width": 48}, **keywords).learn(600)
    model.save(tmp_path / "agent")
    loaded = ContrastiveAIF.load(tmp_path / "agent")
    assert loaded.is_goal_reached(play_episode(loaded, env)[0]) and env.unwrapped.at == 6
    episode = analysis.record_episode(loaded, env, seed=0)
    assert analysis.utility_of_episode(loaded, episode)[[0, -1]].round(3).tolist() == [th.tensor(-0.2).item(), 0]
    real, imagined = analysis.imagine(model, episode, horizon=3)
    assert (real == imagined).all() and analysis.best_matches(model, episode.goal).frames[0].argmax() == 6
