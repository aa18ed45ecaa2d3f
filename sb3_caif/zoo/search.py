"""The search space for RL Zoo's ``-optimize``."""

from typing import TYPE_CHECKING, Any

from sb3_caif.agents.base import WorldModelAlgorithm

if TYPE_CHECKING:
    import optuna


# The range of each weight or distance that only some parts of an agent have, sampled on a log scale.
RANGES_BY_PART = {
    "contrast": ("contrast_weight", 0.1, 3.0),
    "reconstruction": ("reconstruction_weight", 0.1, 10.0),
    "reward": ("reward_weight", 1.0, 100.0),
}


def sample_hyperparams(
    agent: type, trial: "optuna.Trial", n_actions: int, n_envs: int, additional_args: dict
) -> dict[str, Any]:
    """One trial's constructor keywords for ``agent``, drawn around the defaults."""
    if not issubclass(agent, WorldModelAlgorithm):  # PixelAI, whose learning rate is a schedule
        return {
            "batch_size": trial.suggest_categorical("batch_size", [32, 64, 128]),
            "updates_per_step": trial.suggest_float("updates_per_step", 0.1, 1.0, log=True),
        }
    own = [RANGES_BY_PART[part] for part in agent.complete_policy_kwargs({}).values() if part in RANGES_BY_PART]
    return {
        "learning_rate": trial.suggest_float("learning_rate", 3e-4, 6e-3, log=True),
        "behaviour_learning_rate": trial.suggest_float("behaviour_learning_rate", 2e-4, 4e-3, log=True),
        "gamma": trial.suggest_categorical("gamma", [0.9, 0.95, 0.98, 0.99]),
        "ent_coef": trial.suggest_float("ent_coef", 3e-4, 3e-2, log=True),
        "horizon": trial.suggest_int("horizon", 3, 15),
        "batch_size": trial.suggest_categorical("batch_size", [16, 32, 64]),
        "updates_per_step": trial.suggest_float("updates_per_step", 0.05, 0.5, log=True),
        **{name: trial.suggest_float(name, low, high, log=True) for name, low, high in own},
    }


def convert_hyperparams(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """A stored trial's values as constructor keywords, which they already are."""
    return dict(sampled_params)
