"""Pixel-AI: inferring and reaching a body's pose through a decoder from joint angles to camera images."""

from sb3_caif.pixel_ai.algorithm import PixelAI
from sb3_caif.pixel_ai.perception import Belief, Perception

__all__ = ["Belief", "Perception", "PixelAI"]
