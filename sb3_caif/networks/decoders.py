"""Decoders from a latent vector to a frame, in the centred and scaled units of its encoder."""

import math

import torch as th
from torch import nn

from sb3_caif.networks.encoders import PATCH_CHANNELS, compute_patch_grid
from sb3_caif.networks.layers import Layers, Stack

FRAME_PRECISION = 100.0  # of a whole standardised frame, so that its size does not decide its weight against the KL


class Decoder(nn.Module):
    """Maps (N, inputs) to the mean (N, *shape) of a Gaussian whose entries each have ``precision``."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.precision = FRAME_PRECISION / math.prod(shape)


class VectorDecoder(Decoder):
    """Two hidden layers."""

    def __init__(self, inputs: int, shape: tuple[int, ...], layers: Layers) -> None:
        super().__init__(shape)
        self.dense = layers.build_stack(inputs, 2, shape[0])

    def forward(self, latents: th.Tensor) -> th.Tensor:
        return self.dense(latents)


class PatchDecoder(Decoder):
    """The patch encoder in reverse: features for each of 8x8 patches, and one linear map to a patch's pixels."""

    def __init__(self, inputs: int, shape: tuple[int, ...], layers: Layers) -> None:
        super().__init__(shape)
        self.patch, self.padding, self.grid = compute_patch_grid(shape)
        self.dense = layers.build_stack(inputs, 1, math.prod(self.grid) * PATCH_CHANNELS).append(nn.ReLU(True))
        self.pixels = nn.Linear(PATCH_CHANNELS, shape[0] * math.prod(self.patch))

    def forward(self, latents: th.Tensor) -> th.Tensor:
        channels, height, width = self.shape
        patches = self.pixels(self.dense(latents).view(-1, PATCH_CHANNELS)).view(-1, *self.grid, channels, *self.patch)
        frames = patches.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
        top, left = self.padding
        return frames if frames.shape[1:] == self.shape else frames[..., top : top + height, left : left + width]


class PaperDecoder(Decoder):
    """The paper's dense layer and four transposed convolutions, with unit variance."""

    def __init__(self, inputs: int, shape: tuple[int, ...]) -> None:
        if shape[1:] != (64, 64):
            raise ValueError(f"The decoder that goes with encoder='paper' draws 64x64 images, not {shape[1:]}.")
        super().__init__(shape)
        self.precision = 1.0
        self.layers = Stack(nn.Linear(inputs, 1024), nn.Unflatten(1, (1024, 1, 1)))
        for before, after, kernel in ((1024, 128, 5), (128, 64, 5), (64, 32, 6)):
            self.layers.extend([nn.ConvTranspose2d(before, after, kernel, 2), nn.ReLU(True)])
        self.layers.append(nn.ConvTranspose2d(32, shape[0], 6, 2))

    def forward(self, latents: th.Tensor) -> th.Tensor:
        return self.layers(latents)
