"""The keywords of the latent model, and the values that it fixes for each kind of action."""

from typing import Annotated, NamedTuple

from pydantic import Field

from sb3_caif.models.config import Architecture
from sb3_caif.settings import Default, Integer

LATENT = "policy_kwargs={'world_model': 'latent'}"


class LatentArchitecture(Architecture, total=False):
    """The keys of ``policy_kwargs`` with the latent model."""

    embedding_size: Annotated[Integer, Field(ge=1, le=1024), Default(12, part=LATENT)]
    """The dimensions of the space in which the distance to the goal is measured."""


class Recipe(NamedTuple):
    """What differs between the kinds of action. A checkpoint's weights depend on it, so a change needs a new format."""

    mode_count: int  # outcomes that the dynamics can predict for one action
    rollout_steps: int
    difference_gain: float  # on the differences in a state, relative to the encoding
    action_gain: float  # likewise on the last action, which matters only where it acts with a delay
    slowness: float  # above 0, directions that change slowly count for more in the distance
    distance_unit: float  # as a share of the mean distance between two frames


# Discrete actions often change the whole image at once, and need not have one outcome. Continuous ones move a body
# smoothly, and its objects only rarely, so slow directions are the ones that matter.
DISCRETE_RECIPE = Recipe(4, 3, 0.3, 0.25, 0.0, 0.15)
CONTINUOUS_RECIPE = Recipe(1, 5, 0.5, 1.0, 1.0, 0.3)

ARCHITECTURE_DEFAULTS = {"activation": "relu", "layer_norm": False}
# The settings that only the RSSM offers as keywords, where their values differ here.
CONTINUOUS_DEFAULTS = {
    "sequence_length": 10,
    "terminal_fraction": 0.16,
    "future_steps": 4.0,
    "action_hold": 4.0,
    "world_head_start": 200,
    "annealing_updates": 3500,
    "imagination_starts": 96,
    "curious_fraction": 0.25,
    "offset_rate": 0.0,
    "max_grad_norm": 10.0,
    "precision": "float32",
}
DISCRETE_DEFAULTS = CONTINUOUS_DEFAULTS | {"imagination_starts": 64, "tau": 0.3}
