"""The keywords of the RSSM, and the defaults that differ between its agents."""

from typing import Annotated, Any, Literal

from sb3_caif.models.config import RSSM, Architecture, Settings
from sb3_caif.settings import Count, Default, Flag, Size, Weight

# Parts of an RSSM agent, as error messages name them.
CONTRAST = f"{RSSM}, in ContrastiveAIF or ContrastiveDreamer"
RECONSTRUCTION = "Dreamer and LikelihoodAIF"
REWARD = "Dreamer and ContrastiveDreamer"
TEMPORAL = f"{RSSM}, in ContrastiveAIF with utility='temporal'"
CONTROLLABLE = "policy_kwargs={'encoder': 'controllable'}"

DISCRETE_DEFAULTS: dict[str, Any] = {
    "learning_rate": 2e-3,
    "behaviour_learning_rate": 1e-3,
    "updates_per_step": 0.15,
    "ent_coef": 3e-3,
}
# A body moves little in one step, and the actor's gradient passes through the dynamics.
# So the agent needs more data, and learns more slowly.
CONTINUOUS_DEFAULTS: dict[str, Any] = {
    "learning_rate": 1e-3,
    "behaviour_learning_rate": 5e-4,
    "learning_starts": 2000,
    "ent_coef": 1e-2,
    "hindsight_fraction": 0.5,
}


class RssmArchitecture(Architecture, total=False):
    """The keys of ``policy_kwargs`` with the RSSM."""

    representation: Annotated[Literal["contrast", "reconstruction"], Default("contrast", part=RSSM)]
    """What ties a state to its frame. The agent's class fixes it."""
    utility: Annotated[Literal["temporal", "paper", "likelihood", "reward"], Default("temporal", part=RSSM)]
    """For ContrastiveAIF, distance in a space contrasted against the future, or ``"paper"`` for equation 10."""
    encoder: Annotated[Literal["patch", "paper", "controllable"], Default("patch", part=RSSM)]
    """For images: one convolution over 8x8 patches, the paper's four, or one that ignores moving backgrounds."""
    recurrent_size: Annotated[Size, Default(128, part=RSSM)]
    """The size of the GRU."""
    stochastic_size: Annotated[Size, Default(16, part=RSSM)]
    """The size of the Gaussian state."""
    posterior_sees_prior: Annotated[Flag, Default(False, part=RSSM)]
    """The posterior also takes a sample of the prior."""
    contrast_size: Annotated[Size, Default(64, part=RSSM)]
    """The output size of the two heads of equation 8."""
    frame_head_width: Annotated[Size, Default(128, part=RSSM)]
    """The hidden layer of the frames' head."""
    temporal_size: Annotated[Size, Default(16, part=RSSM)]
    """The dimensions of the temporal utility's space."""
    goal_size: Annotated[Size, Default(16, part=RSSM)]
    """The dimensions of the goal's embedding in the three baselines."""
    rewards: Annotated[Literal["scaled", "raw", "sign"], Default("scaled", part=RSSM)]
    """The reward head's target. ``"scaled"`` divides by the largest magnitude trained on so far."""
    reward_head_width: Annotated[Size, Default(128, part=RSSM)]
    """The size of the reward head's hidden layers."""
    continuous_action_gain: Annotated[Weight, Default(4.0, part=RSSM)]
    """Multiplies continuous actions as they enter the dynamics."""


class RssmSettings(Settings, total=False):
    """The weights of the RSSM's losses."""

    contrast_weight: Annotated[Weight, Default(1.0, part=CONTRAST)]
    """The weight of equation 8's InfoNCE term."""
    merge_identical_frames: Annotated[Flag, Default(True, part=CONTRAST)]
    """Identical frames are one class in InfoNCE."""
    reconstruction_weight: Annotated[Weight, Default(1.0, part=RECONSTRUCTION)]
    """The weight of the decoder's negative log-likelihood."""
    reward_weight: Annotated[Weight, Default(10.0, part=REWARD)]
    """The weight of the reward head's error."""
    alignment_weight: Annotated[Weight, Default(1.0, part=TEMPORAL)]
    """The weight of the distance between the embeddings of a state and of its frame."""
    continuity_weight: Annotated[Weight, Default(0.0, 10.0, part=TEMPORAL)]
    """The weight of a penalty on large steps between the embeddings of consecutive frames."""
    foresight_weight: Annotated[Weight, Default(0.0, part=TEMPORAL)]
    """The weight of the multi-step loss: the distance between imagined states and the frames that followed."""
    goal_radius: Annotated[Weight, Default(0.0, part=TEMPORAL)]
    """Above 0, the utility saturates beyond this distance from the goal."""
    invariance_weight: Annotated[Weight, Default(0.0, 3.0, part=RSSM)]
    """The weight of the distance between the embeddings of an image and of a shifted, brightened copy."""
    kl_prior_weight: Annotated[Weight, Default(0.5, part=RSSM)]
    """The weight of the KL term's gradient on the prior."""
    kl_posterior_weight: Annotated[Weight, Default(0.1, part=RSSM)]
    """The same on the posterior."""
    free_nats: Annotated[Weight, Default(1.0, part=RSSM)]
    """The floor on the batch's mean KL."""
    endings_shape_state: Annotated[Flag, Default(True, part=RSSM)]
    """The termination head's gradient reaches the dynamics. Without LayerNorm it drowns the contrast's."""
    encoder_head_start: Annotated[Count, Default(2500, part=CONTROLLABLE)]
    """Pretraining updates of the controllable encoder alone, before all others and not counted with them."""


def select_defaults(architecture: RssmArchitecture, is_continuous: bool, has_optional_goal: bool) -> dict[str, Any]:
    """The defaults that differ from those in the definitions of the keywords."""
    utility, defaults = architecture["utility"], CONTINUOUS_DEFAULTS if is_continuous else DISCRETE_DEFAULTS
    defaults = defaults | {"gamma": 0.95, "horizon": 10, "detour_fraction": 0.3}
    if utility in ("likelihood", "reward"):  # the baselines train only for the goals that they are given
        defaults |= {"learning_starts": 5000 if is_continuous else 2500, "updates_per_step": 0.25, "offset_rate": 0.0}
        defaults |= dict.fromkeys(["hindsight_fraction", "annealing_updates", "invariance_weight"], 0)
        if not is_continuous:
            defaults |= {"detour_fraction": 0.0, "rare_fraction": 0.0, "neglect_weight": 0.0, "imagination_starts": 64}
            # No temporal losses shape a reward agent's states, so the contrast has more to do.
            defaults |= {"contrast_weight": 3.0} if utility == "reward" else {"gamma": 0.9}
        if utility == "likelihood":  # which decodes every imagined state
            defaults["imagination_starts"] = 32
    elif is_continuous and has_optional_goal:
        defaults["curious_fraction"] = 0.15
    if architecture["encoder"] == "controllable":
        defaults["learning_starts"] = 8000  # with fewer, it memorises their backgrounds
        if is_continuous and utility == "temporal":
            # The encoder sometimes confuses two poses, which a model with a short memory takes for a transition
            # between them. The agent then waits for that transition, unless the real path costs no more than waiting.
            defaults |= {"sequence_length": 24, "batch_size": 12, "foresight_weight": 10.0, "goal_radius": 0.4}
            defaults |= {"gamma": 0.97, "annealing_updates": 2500}
    return defaults
