"""Contrastive Active Inference for Stable-Baselines3. Importing it registers the ``caif/`` tasks."""

from sb3_caif.agents.named import ContrastiveAIF, ContrastiveDreamer, Dreamer, LikelihoodAIF
from sb3_caif.data.goals import AnyOf
from sb3_caif.envs.control import DmControlPixels
from sb3_caif.envs.distractions import Distractions
from sb3_caif.envs.goal import GoalImageWrapper, GoalVectorWrapper
from sb3_caif.envs.views import RenderedPixels, save_goal
from sb3_caif.pixel_ai import Perception, PixelAI
from sb3_caif.zoo.hyperparams import load_hyperparams

__version__ = "0.5.0"

__all__ = [
    "AnyOf",
    "ContrastiveAIF",
    "ContrastiveDreamer",
    "Distractions",
    "DmControlPixels",
    "Dreamer",
    "GoalImageWrapper",
    "GoalVectorWrapper",
    "LikelihoodAIF",
    "Perception",
    "PixelAI",
    "RenderedPixels",
    "load_hyperparams",
    "save_goal",
]
