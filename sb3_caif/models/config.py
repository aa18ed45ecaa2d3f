"""The keywords that every world model shares. A model's own config adds to them, and may change their defaults."""

from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from sb3_caif.settings import BatchSize, Count, Default, Flag, Fraction, Integer, Limit, Number, Rate, Size, Weight

RSSM = "policy_kwargs={'world_model': 'rssm'}"
METRIC = "ContrastiveAIF, except with utility='paper'"
Length = Annotated[Integer, Field(ge=1, le=1024)]


class Architecture(TypedDict, total=False):
    """The keys of ``policy_kwargs``. They are fixed once an agent is built."""

    world_model: Annotated[str, Default("latent")]
    """``"latent"``, or ``"rssm"`` for tasks that need memory. An ``encoder`` or a ``utility`` selects the RSSM."""
    width: Annotated[Size, Default(128)]
    """The size of hidden layers."""
    image_size: Annotated[Annotated[Integer, Field(ge=16)] | None, Default(64)]
    """An image with over twice this many pixels squared is reduced to that square's area. None keeps every pixel."""
    activation: Annotated[Literal["silu", "elu", "relu"], Default("silu", part=RSSM)]
    """The activation of hidden layers."""
    layer_norm: Annotated[Flag, Default(True, part=RSSM)]
    """Normalise each hidden layer."""
    behaviour_layers: Annotated[Integer, Field(ge=1, le=32), Default(2, part=RSSM)]
    """Hidden layers of the actor, the critic and the reward head."""
    continuous_actor: Annotated[Literal["clipped", "squashed"], Default("clipped", part=RSSM)]
    """A clipped Gaussian, or the paper's tanh-Gaussian."""
    goal_conditioned: Annotated[Flag, Default(True, part=RSSM)]
    """The actor and the critic see the goal. Without it, only one goal is allowed."""


class Settings(TypedDict, total=False):
    """What collection, sampling and the actor-critic depend on. Each is also an attribute of the model."""

    learning_rate: Annotated[Rate, Default(3e-3)]
    """For the world model: a number, or a function of the progress remaining (1 to 0)."""
    behaviour_learning_rate: Annotated[Rate, Default(2e-3)]
    """The same for the actor and the critic."""
    buffer_size: Annotated[Integer, Field(ge=2), Default(200_000)]
    """Observations that replay holds. Memory is taken as they arrive."""
    batch_size: Annotated[BatchSize, Default(32)]
    """Sequences per update."""
    learning_starts: Annotated[Count, Default(1000)]
    """Steps that replay must hold before updates begin."""
    train_freq: Annotated[Any, Default(16)]
    """Steps between runs of updates, or ``(count, "step")`` or ``(count, "episode")``."""
    updates_per_step: Annotated[Weight, Default(0.25)]
    """Updates per step collected, summed over environments."""
    gradient_steps: Annotated[Annotated[Integer, Field(ge=-1)] | None, Default(None)]
    """If set, the updates per run, in place of ``updates_per_step``; -1 for one per step."""
    gamma: Annotated[Number, Field(ge=0, le=0.9999), Default(0.95, 0.98)]
    """The discount. Raise it when the goal is many steps away."""
    horizon: Annotated[Length, Default(3, 8)]
    """Imagined steps."""
    ent_coef: Annotated[Weight, Default(1e-2, 1e-3)]
    """The weight of the action entropy."""
    hindsight_fraction: Annotated[Fraction, Default(0.25, 0.4)]
    """The share of imagined trajectories whose goal is a replayed frame instead of yours."""
    detour_fraction: Annotated[Fraction, Default(0.3, 0.6)]
    """The share of collection after the warm-up that explores. At 0 every step pursues your goal."""
    planning: Annotated[Flag, Default(False, part=METRIC)]
    """Deterministic actions improve on the actor's by a short search in imagination."""
    max_action: Annotated[Limit, Default(None)]
    """The largest magnitude of a Box action, in the environment's units: one number, or one for each entry."""
    max_action_change: Annotated[Limit, Default(None)]
    """Likewise, the largest difference between consecutive actions. An episode starts from rest."""
    background_training: Annotated[Flag, Default(False)]
    """Update in another thread, so that the environment never waits. Not saved in checkpoints."""
    cuda_graph: Annotated[Flag, Default(False)]
    """Capture the update as a CUDA graph. Not saved in checkpoints."""

    sequence_length: Annotated[Length, Field(ge=2), Default(8, part=RSSM)]
    """Steps per sequence."""
    terminal_fraction: Annotated[Fraction, Default(0.25, part=RSSM)]
    """The share of sequences that end on a terminal step, if there is one."""
    rare_fraction: Annotated[Fraction, Default(0.25, 0.0, part=RSSM)]
    """The share of sequences that end on a step drawn evenly from the distinct pairs of frame and action."""
    future_steps: Annotated[Number, Field(ge=1, le=1000), Default(3.0, 7.0, part=RSSM)]
    """The mean distance to the future frame of the temporal contrast."""
    warmup_episodes: Annotated[Count, Default(0, part=RSSM)]
    """Episodes that replay must hold before updates begin. A full replay also ends the wait."""
    action_hold: Annotated[Number, Field(ge=1), Default(6.0, part=RSSM)]
    """The mean number of steps for which a random continuous action is held."""
    curious_warmup: Annotated[Flag, Default(True, part=RSSM)]
    """Random discrete actions prefer those that led to rarely seen frames."""
    world_head_start: Annotated[Count, Default(100, part=RSSM)]
    """The first so many updates train only the world model."""
    annealing_updates: Annotated[Count, Default(0, 10_000, part=RSSM)]
    """Both learning rates fall along half a cosine to 15% over so many updates, and stay there. 0 for never."""
    imagination_starts: Annotated[Count, Default(96, 128, part=RSSM)]
    """Imagined trajectories; 0 for one from every state of the batch."""
    curious_fraction: Annotated[Fraction, Default(0.0, part=RSSM)]
    """The share of imagined trajectories that have no goal and seek information. Temporal utility only."""
    offset_rate: Annotated[Fraction, Default(0.0, 0.1, part=RSSM)]
    """How fast deterministic actions correct for the gap between the embeddings of a state and of its frame."""
    gae_lambda: Annotated[Fraction, Default(0.95, part=RSSM)]
    """The lambda of the returns."""
    neglect_weight: Annotated[Weight, Default(3e-3, 0.0, part=RSSM)]
    """The weight of a penalty on each discrete choice whose log-probability is under -5."""
    normalize_returns: Annotated[Flag, Default(True, part=RSSM)]
    """Divide advantages by the returns' running 5-95 percentile range."""
    tau: Annotated[Fraction, Default(0.1, part=RSSM)]
    """How far the target critic moves."""
    target_update_interval: Annotated[Size, Default(1, part=RSSM)]
    """Updates between those moves."""
    max_grad_norm: Annotated[Number, Field(ge=1e-6), Default(100.0, part=RSSM)]
    """The gradient clip of the world model, the actor and the critic, each."""
    precision: Annotated[Literal["auto", "float32", "bfloat16"], Default("auto", part=RSSM)]
    """``"auto"`` is bfloat16 on a CPU with instructions for it, and otherwise float32."""
