"""The interface of a world model. A subclass with a ``name`` can be chosen with ``policy_kwargs["world_model"]``."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch as th
from torch import nn

from sb3_caif.data.actions import ActionCodec
from sb3_caif.data.observations import ObservationCodec, Tensors
from sb3_caif.data.sampling import Batch, Sampler, Sampling
from sb3_caif.models.config import METRIC, Architecture, Settings
from sb3_caif.networks.actor_critic import ActorCritic
from sb3_caif.networks.layers import Layers
from sb3_caif.networks.losses import Terms

REFRESH_INTERVAL = 50  # updates
WORLD_MODELS: dict[str, type["WorldModel"]] = {}


class Inference(NamedTuple):
    """What a model makes of a batch."""

    states: th.Tensor  # (T, B, S) of the batch's last T steps
    embeddings: th.Tensor  # (U, E) of each frame, as a goal
    errors: th.Tensor | None = None  # (T', B) of the predictions of the last T' steps, for prioritised replay


class Preferences(NamedTuple):
    """What N imagined trajectories are scored against."""

    goals: th.Tensor  # (N, E) embedded
    negatives: th.Tensor  # (K, E) embedded frames from replay
    frames: Tensors  # (U, ...) as extract_features returns them
    goal_indices: th.Tensor  # (N,) of each goal in ``frames``


class WorldModel(nn.Module, ABC):
    """Infers a flat state from frames and actions, predicts the next one, and scores it against a goal.

    A subclass sets ``state_size`` and ``embedding_size`` and implements the abstract methods.
    """

    name: ClassVar[str]
    settings_type: ClassVar[Any] = Settings
    architecture_type: ClassVar[Any] = Architecture
    caches_features: ClassVar[bool] = False  # extract_features is worth computing once per frame

    state_size: int
    embedding_size: int
    reads_rewards = False  # the utility is a predicted reward
    expands_options = False  # discrete actions are trained by imagining every option, which needs a cheap ``imagine``
    differentiates_actor_input = False  # the actor's gradient also passes through its own later inputs
    near_start_fraction = 0.0  # of imagined trajectories, which begin near the goal and need scale_velocity
    priority_fraction = 0.0  # of sequences, drawn by the ``errors`` that compute_losses returns
    uses_practice_goals = False  # collection also pursues frames of replay that surprised the model
    is_metric = True  # embed_state and embed_goal map into one space, in which the utility falls with distance
    uses_future = True  # compute_losses reads ``batch.future``
    has_curiosity = False  # score_novelty is implemented
    curious_ent_coef = 0.03  # ent_coef where there is no goal; with less, a curious RSSM settles on one cycle
    mean_limit = 1.5  # beyond which a clipped Gaussian's mean, before its tanh, is penalised

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            WORLD_MODELS[cls.name] = cls

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, architecture: Any) -> None:
        super().__init__()
        self.observations, self.architecture, self.is_continuous = observations, architecture, not actions.choices
        self.layers = Layers(architecture["width"], architecture["activation"], architecture["layer_norm"])
        self.is_goal_conditioned = architecture["goal_conditioned"] and bool(observations.goal_keys)

    @classmethod
    def get_parts(cls, architecture: Any) -> set[str]:
        """The values of ``Default.part`` whose keywords have an effect on this model."""
        return {METRIC}

    @classmethod
    def get_architecture_defaults(cls) -> dict[str, Any]:
        """The keys of ``policy_kwargs`` whose defaults differ from those in their definition."""
        return {}

    @classmethod
    def select_defaults(cls, architecture: Any, is_continuous: bool) -> dict[str, Any]:
        """The settings whose defaults differ from those in their definition."""
        return {}

    def get_defaults(self) -> dict[str, Any]:
        """``select_defaults`` for this model's spaces."""
        return self.select_defaults(self.architecture, self.is_continuous)

    def initialise_actor_critic(self, actor_critic: ActorCritic) -> None:
        """Change the initial weights of the actor and the critic to suit this model's inputs and utility."""

    def get_muon_weights(self, actor_critic: ActorCritic) -> list[th.Tensor]:
        """The weight matrices that are trained by Muon, and not by Adam."""
        return []

    def extract_features(self, frames: Tensors) -> Tensors:
        """A fixed function of each key's stored frames, which is what batches hold."""
        return self.observations.to_inputs(frames)

    def calibrate(self, sampler: Sampler) -> None:
        """Fit input statistics to replay, once, before the first update."""

    def refresh(self, sampler: Sampler, update_count: int) -> None:
        """Estimate slowly changing statistics from replay. It is called before every ``REFRESH_INTERVAL``-th update."""

    def get_pretraining(self, settings: Any) -> tuple[int, Sampling, Callable[[Batch], Terms]] | None:
        """The number of updates, the batches and the losses of a phase before the first update, if there is one."""
        return None

    @abstractmethod
    def encode(self, features: Tensors) -> th.Tensor:
        """(N, F). For a goal, ``features`` holds only the keys that it covers."""

    @abstractmethod
    def embed_goal(self, encoded: th.Tensor) -> th.Tensor:
        """(N, E), from what ``encode`` made of a goal or of a whole frame."""

    def embed_state(self, states: th.Tensor) -> th.Tensor:
        """What ``score`` needs of (..., S) states."""
        return states[..., : self.embedding_size]

    def initial_state(self, count: int, device: th.device) -> th.Tensor:
        """(count, S): the state before an episode's first frame. It must be zero, since a reset multiplies by zero."""
        return th.zeros(count, self.state_size, device=device)

    @abstractmethod
    def observe(self, state: th.Tensor, action: th.Tensor, encoded: th.Tensor, sample: bool) -> th.Tensor:
        """The posterior: the (N, S) state after ``action`` led to a frame."""

    @abstractmethod
    def imagine(self, state: th.Tensor, action: th.Tensor, sample: bool = True) -> th.Tensor:
        """The prior: the (N, S) state that ``action`` is expected to lead to."""

    @abstractmethod
    def score(self, embeddings: th.Tensor, preferences: Preferences) -> Terms:
        """The (H, N) terms of the utility, given ``embed_state``'s output (H, N, ...)."""

    @abstractmethod
    def compute_losses(self, batch: Batch, settings: Any) -> tuple[th.Tensor, Terms, Inference]:
        """The free energy of the past: the loss, its terms for the logs, and the inferred states."""

    def infer_states(self, batch: Batch, settings: Any) -> Inference:
        """The states of ``compute_losses``, for updates that leave the model alone."""
        return self.compute_losses(batch, settings)[2]

    def imagine_outcomes(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The (M, ..., S) states that ``action`` may lead to, and their probabilities. By default, one sample."""
        following = self.imagine(state, action)[None]
        return following, th.ones_like(following[..., 0])

    def sum_utility(self, terms: Terms, settings: Any) -> th.Tensor:
        """The (H, N) utility that the actor maximises, from the terms of ``score``."""
        return th.stack(list(terms.values())).sum(0)

    def score_terminal(self, utility: th.Tensor, gamma: float) -> th.Tensor:
        """The value that follows a terminal state with this ``utility``: by default, the same utility for ever.

        Were it zero, as it is for rewards, the sign of a goal's utility would decide whether the agent seeks or avoids
        every termination.
        """
        return utility * (0 if self.reads_rewards else 1 / (1 - gamma))

    def clip_values(self, values: th.Tensor) -> th.Tensor:
        """The critic's estimates, within any bounds that the utility implies."""
        return values

    def score_motion(self, states: th.Tensor, goals: th.Tensor) -> th.Tensor | None:
        """Any term for the velocity of (..., S) states, which ``sum_utility`` takes as it takes ``goal_match``.

        It applies only where the episode continues, since a terminal goal may be reached at any speed.
        """
        return None

    def score_novelty(self, embeddings: th.Tensor, preferences: Preferences, settings: Any) -> th.Tensor:
        """The (H, N) utility that replaces ``score`` where there is no goal."""
        raise NotImplementedError

    def scale_velocity(self, states: th.Tensor, factors: th.Tensor) -> th.Tensor:
        """(N, S) states with their motion multiplied by (N, 1) ``factors``."""
        raise NotImplementedError

    def predict_termination(self, states: th.Tensor) -> th.Tensor:
        """The probability that each of (..., S) states is terminal."""
        return states.new_zeros(states.shape[:-1])

    @property
    def policy_input_size(self) -> int:
        """The size of what ``build_policy_input`` returns."""
        return self.state_size + self.is_goal_conditioned * self.embedding_size * (2 if self.is_metric else 1)

    def build_policy_input(
        self, states: th.Tensor, embeddings: th.Tensor, goals: th.Tensor, has_goal: th.Tensor | None = None
    ) -> th.Tensor:
        """What the actor and the critic see: the state, the goal, and the way from one to the other.

        :param has_goal: (N, 1) False for the states that seek information instead.
        """
        if not self.is_goal_conditioned:
            return states
        goals = goals.expand(*states.shape[:-1], -1)
        parts = [goals, goals - embeddings] if self.is_metric else [goals]
        return th.cat([states, *(parts if has_goal is None else (part * has_goal for part in parts))], -1)

    def depict(self, states: th.Tensor, key: str, candidates: Tensors) -> th.Tensor:
        """A stored frame of ``key`` for each of (N, S) states: by default the nearest of the stored ``candidates``."""
        embeddings = self.embed_goal(self.encode(self.extract_features(candidates)))
        return candidates[key][th.cdist(self.embed_state(states), embeddings).argmin(1)]
