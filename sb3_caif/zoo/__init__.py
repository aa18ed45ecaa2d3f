"""RL Zoo integration and the shipped hyperparameters."""

from sb3_caif.zoo.registration import register

__all__ = ["register"]
