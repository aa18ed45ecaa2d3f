"""The shipped hyperparameters."""

from pathlib import Path
from typing import Any

import yaml

PRESETS = {"default": "", "paper": "paper"}  # name: folder
# What RL Zoo consumes itself, in building the environments and calling learn().
ZOO_KEYS = {"n_timesteps", "n_envs", "env_wrapper", "env_kwargs"}


def _files(preset: str) -> dict[str, Path]:
    if preset not in PRESETS:
        raise ValueError(f"Unknown preset '{preset}'. The presets are: {', '.join(PRESETS)}.")
    package = Path(__file__).parents[1]
    root = package / "hyperparams"
    if not root.is_dir():  # an editable install: the wheel's copy is the checkout's own folder
        root = package.parent / "hyperparams"
    return {file.stem: file for file in (root / PRESETS[preset]).glob("*.yml")}


def _entries(file: Path) -> dict[str, dict[str, Any]]:
    return yaml.safe_load(file.read_text(encoding="utf-8"))


def hyperparams_file(algo: str, preset: str = "default") -> Path:
    """The YAML file of an algorithm's preset, which RL Zoo's ``-conf`` accepts."""
    files = _files(preset)
    if algo not in files:
        raise ValueError(f"Unknown algorithm '{algo}'. The algorithms are: {', '.join(sorted(files))}.")
    return files[algo]


def zoo_config(algo: str, env_id: str, preset: str) -> Path | None:
    """The YAML that a sweep gives the zoo, or None for the zoo's own. PPO has our entries for our tasks only."""
    if algo in (files := _files(preset)):
        return files[algo]
    ppo = _files("default")["caif"].parent / "baselines" / f"{algo}.yml"
    return ppo if ppo.is_file() and env_id in _entries(ppo) else None


def load_hyperparams(algo: str, env_id: str, preset: str = "default") -> dict[str, Any]:
    """Constructor keywords, ``policy`` included, from the shipped YAML.

    :param algo: The RL Zoo name of the algorithm, such as ``"caif"``.
    :param env_id: A Gymnasium id. One without an entry of its own gets the preset's ``default`` entry.
    :param preset: ``"default"``, or ``"paper"`` for the paper's networks, utility and schedule.
    """
    entries = _entries(hyperparams_file(algo, preset))
    return {key: value for key, value in entries.get(env_id, entries["default"]).items() if key not in ZOO_KEYS}
