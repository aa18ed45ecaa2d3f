"""Reading the files of every released format as this release would have written them."""

import re
import zipfile
from typing import Any

from sb3_caif.storage.archive import read_json

# For each format version, the values with which its new keywords leave an earlier world-model agent as it was.
ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    2: {
        "alignment_weight": 1.0,
        "continuity_weight": 0.0,
        "endings_shape_state": True,
        "reconstruction_weight": 1.0,
        "reward_weight": 10.0,
    },
    3: {
        "annealing_updates": 0,
        "curious_fraction": 0.0,
        "encoder_head_start": 2500,
        "hindsight_fraction": 0.0,
        "invariance_weight": 0.0,
        "neglect_weight": 0.0,
        "rare_fraction": 0.0,
    },
    4: {"foresight_weight": 0.0, "goal_radius": 0.0, "offset_rate": 0.0},
}
# Before version 5 a world model was the RSSM, at the full size of its images. Version 1 lacks the other keys too.
ADDED_ARCHITECTURE = {
    "world_model": "rssm",
    "image_size": None,
    "representation": "contrast",
    "goal_size": 16,
    "rewards": "scaled",
    "reward_head_width": 128,
}
# The names of weights before version 5. Their order, on which Adam's state depends, is unchanged.
RENAMED_WEIGHTS = {
    r"\.encoder\.recall$": ".encoder.inverse_dynamics",
    r"\.encoder\.": ".encoder.parts.0.",
    r"\.decoder\.": ".decoders.0.",
    r"\.recall_head\.": ".inverse_dynamics.",
    r"\.ending\.": ".termination_head.",
    r"\.largest$": ".max_reward",
    r"\.behaviour\.": ".actor_critic.",
}


def _is_earlier_world_model(description: dict[str, Any], version: int) -> bool:
    return version < 5 and "utility" in description["architecture"]  # Pixel-AI's keys have not changed


def migrate_policy(description: dict[str, Any], version: int) -> dict[str, Any]:
    """A policy's class, architecture and spaces."""
    if not _is_earlier_world_model(description, version):
        return description
    return description | {"architecture": ADDED_ARCHITECTURE | description["architecture"]}


def migrate_weights(weights: dict[str, Any], description: dict[str, Any], version: int) -> dict[str, Any]:
    """A policy's state dict."""
    if _is_earlier_world_model(description, version):
        for pattern, replacement in RENAMED_WEIGHTS.items():
            weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return weights


def read_data(archive: zipfile.ZipFile, header: dict[str, Any]) -> dict[str, Any]:
    """An agent's keywords and counters."""
    version, policy = header["format_version"], header["policy"]
    data = header["attributes"] | header["keywords"] if version == 1 else read_json(archive, "data")
    if not _is_earlier_world_model(policy, version):
        return data
    if version < 3 and policy["action_space"]["type"] != "Box":
        data["detour_fraction"] = 0.0  # it had no effect on discrete actions
    added = [settings for since, settings in ADDED_SETTINGS.items() if version < since]
    return {name: value for settings in added for name, value in settings.items()} | data


def is_optional_weight(name: str) -> bool:
    """Files before version 5 have no exemplars. Their agents draw some at their next update."""
    return name.startswith("agent.exemplars.")
