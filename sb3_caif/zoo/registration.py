"""Adding our algorithms, search spaces and YAML to RL Zoo's tables."""

import functools
import warnings
from typing import Any

import sb3_caif.envs  # noqa: F401  (registers the tasks)
from sb3_caif.agents.named import AGENTS
from sb3_caif.pixel_ai import PixelAI
from sb3_caif.zoo.patches import patch_playback, patch_training
from sb3_caif.zoo.search import convert_hyperparams, sample_hyperparams

ALGORITHMS: dict[str, Any] = {algorithm.algorithm_name: algorithm for algorithm in (*AGENTS, PixelAI)}


def register() -> None:
    """Make our ``--algo`` names work in RL Zoo's scripts. An algorithm that the zoo already has is left alone."""
    from rl_zoo3 import ALGOS, hyperparams_opt

    added = {}
    for name, algorithm in ALGORITHMS.items():
        if name not in ALGOS:
            ALGOS[name] = algorithm
            hyperparams_opt.HYPERPARAMS_SAMPLER[name] = functools.partial(sample_hyperparams, algorithm)
            hyperparams_opt.HYPERPARAMS_CONVERTER[name] = convert_hyperparams
            added[name] = algorithm
        elif ALGOS[name] is not algorithm:
            warnings.warn(f"RL Zoo already has an algorithm '{name}', so sb3_caif's is not added.", stacklevel=2)
    if added:
        patch_training(added)
        patch_playback()
