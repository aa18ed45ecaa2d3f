"""The Stable-Baselines3 policies of the world-model agents: observations in, actions and recurrent state out."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_caif.data.actions import make_action_codec
from sb3_caif.data.goals import HAS_GOAL, format_goal_key, require_goal
from sb3_caif.data.observations import InputKind, ObservationCodec, count_rows, to_tensors
from sb3_caif.models.agent import Agent, Arrival
from sb3_caif.models.base import WORLD_MODELS
from sb3_caif.models.latent.world import LatentModel
from sb3_caif.models.rssm.world import Rssm
from sb3_caif.sb3.policy import RecurrentPolicy, RecurrentState
from sb3_caif.settings import check_names, check_settings, get_defaults, get_keywords


class MultiInputPolicy(RecurrentPolicy):
    """Filters observations through the world model and acts on its belief. It takes any cameras and vectors.

    :param observation_space: A Dict with a goal. An agent that learns from rewards needs no goal, and also takes a Box.
    :param action_space: A Box, Discrete, MultiDiscrete or MultiBinary space.
    :param lr_schedule: Unused: the algorithm's learner owns the optimiser.
    :param views: See :class:`~sb3_caif.data.observations.ObservationCodec`.
    :param architecture: The keys of ``policy_kwargs``.
    """

    input_kind: ClassVar[InputKind] = "any"

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        views: Mapping[str, Any] | None = None,
        **architecture: Any,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.architecture = self.resolve_architecture(architecture, is_saved=True)
        self.observations = ObservationCodec(observation_space, self.input_kind, self.architecture["image_size"], views)
        self.actions = make_action_codec(action_space)
        world = WORLD_MODELS[self.architecture["world_model"]](self.observations, self.actions, self.architecture)
        self.agent, self.reads_rewards = Agent(world, self.actions), world.reads_rewards
        # Whether it can act without a goal. The algorithm clears this if it does not train the model's curiosity.
        self.curious = world.has_curiosity
        if not world.reads_rewards:
            require_goal(observation_space)
            keys = {HAS_GOAL, format_goal_key(self.observations.goal_keys[0], 1)}
            if not world.is_goal_conditioned and keys & getattr(observation_space, "spaces", {}).keys():
                raise ValueError("AnyOf and None, as goals, need policy_kwargs={'goal_conditioned': True}.")

    @classmethod
    def resolve_architecture(cls, given: Mapping[str, Any], is_saved: bool = False) -> Any:
        name = given.get("world_model", Rssm.name if {"encoder", "utility"} & given.keys() else LatentModel.name)
        if not isinstance(name, str) or name not in WORLD_MODELS:
            raise ValueError(f"world_model must be one of {list(WORLD_MODELS)}, but it is {name!r}.")
        model = WORLD_MODELS[name]
        defaults = get_defaults(model.architecture_type) | model.get_architecture_defaults()
        architecture = check_settings(model.architecture_type, defaults | {"world_model": name, **given})
        keywords = {
            key: value
            for one in (Rssm, LatentModel, model)
            for key, value in get_keywords(one.architecture_type).items()
        }
        check_names(
            (key for key in given if not (is_saved and key in defaults)), keywords, model.get_parts(architecture)
        )
        return architecture

    def describe_acting(self) -> dict[str, Any]:
        return {"curious": self.curious, **self.agent.settings}

    def restore_acting(self, description: Mapping[str, Any]) -> None:
        self.curious = bool(description.get("curious", self.curious))
        self.agent.configure(description)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: RecurrentState | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Choose an action for one observation or a batch.

        :param state: What the previous call returned, or None at the start of an episode.
        :param episode_start: Which environments have just been reset.
        :param deterministic: Take the most likely belief and action instead of sampling them.
        :return: The action, and the state to pass to the next call.
        """
        frames, is_batch = self.observations.read_frames(observation)
        goals = self.observations.read_goals(observation, count_rows(frames))
        if not (self.curious or self.reads_rewards or goals.is_given.all()):
            raise ValueError("The observation has no goal, and this agent has no curiosity to act on: set a goal.")
        if goals.masks and self.count_updates():
            self._require_exemplars("A masked goal")
        state = self._read_state(count_rows(frames), state, episode_start)
        state = self.agent.act_on_arrays(frames, goals, state, not deterministic)
        actions = self.actions.decode(state[1])
        return actions if is_batch else actions.squeeze(0), state

    @property
    def can_detect_arrival(self) -> bool:
        """Whether distances to goals have been calibrated, which happens at the first update."""
        return self.agent.exemplars is not None and bool(self.agent.exemplars.radius > 0)

    def assess_arrival(self, observation: Any) -> Arrival:
        """See :meth:`Agent.assess_arrival`. Each field is a Python scalar, or for a batch an array."""
        if self.agent.exemplars is None:
            raise ValueError("This agent's observations have no goal to arrive at.")
        frames, is_batch = self.observations.read_frames(observation)
        goals = self.observations.read_goals(observation, count_rows(frames))
        if not goals.is_given.all():
            raise ValueError(f"The observation has no goal to arrive at: '{HAS_GOAL}' is 0.")
        self._require_exemplars("Detecting arrival")
        with th.inference_mode():
            arrival = self.agent.assess_arrival(to_tensors(frames, self.device), self.agent.to_goal_tensors(goals))
        return Arrival(*(part.numpy(force=True) if is_batch else part.item() for part in arrival))  # type: ignore[arg-type]

    def _require_exemplars(self, purpose: str) -> None:
        if not self.can_detect_arrival:
            raise ValueError(
                f"{purpose} needs a sample of replay, which an agent draws as it trains. Call learn(), or for an agent "
                "saved before version 0.5.0, load_replay_buffer()."
            )

    def count_updates(self) -> int:
        return int(self.agent.updates)

    def get_state_sizes(self) -> tuple[int, ...]:
        return self.agent.get_state_sizes()


class CnnPolicy(MultiInputPolicy):
    """For observations with at least one image."""

    input_kind = "images"


class MlpPolicy(MultiInputPolicy):
    """For vectors, and for arrays of any other shape that are not images."""

    input_kind = "vectors"
