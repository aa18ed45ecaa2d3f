"""Encoders of one image or vector, and of a dict of them."""

import math
from collections.abc import Iterator, Mapping
from typing import cast

import torch as th
from torch import nn

from sb3_caif.networks.layers import Layers, Stack
from sb3_caif.networks.precision import get_compute_dtype

PATCH_CHANNELS = 32
CPU_CHUNK_BYTES = 2**20  # of frames at a time: larger temporaries leave the cache and are page-faulted afresh


class Encoder(nn.Module):
    """Maps frames (U, *shape) to features (U, size), after centring and scaling them."""

    mean: th.Tensor
    scale: th.Tensor

    def __init__(self, shape: tuple[int, ...], size: int) -> None:
        super().__init__()
        self.size = size
        self.chunk_size = max(32, CPU_CHUNK_BYTES // math.prod(shape) // 32 * 32)
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("scale", th.ones(shape if len(shape) == 1 else ()))

    def calibrate(self, frames: th.Tensor) -> None:
        """Fit the centring and scaling to the warm-up's frames, once, before the first update."""

    def standardise(self, frames: th.Tensor) -> th.Tensor:
        """The frames in the units that the first layer takes, and that a decoder draws in."""
        return ((frames - self.mean) * self.scale).float()

    def compute_features(self, standardised: th.Tensor) -> th.Tensor:
        """The features of frames that are already in those units."""
        raise NotImplementedError

    def split_rows(self, rows: th.Tensor) -> tuple[th.Tensor, ...]:
        """``rows``, in as many chunks as keep a frame for each row in the CPU's cache."""
        return rows.split(self.chunk_size) if rows.is_cpu else (rows,)

    def forward(self, frames: th.Tensor) -> th.Tensor:
        return self.compute_features(self.standardise(frames))


class VectorEncoder(Encoder):
    """Two dense layers on a vector whose entries are standardised one by one."""

    def __init__(self, shape: tuple[int, ...], dtype: th.dtype, layers: Layers) -> None:
        super().__init__(shape, layers.width)
        self.mean = self.mean.to(th.promote_types(dtype, th.float32))  # so that centring keeps a float64's digits
        self.dense = layers.build_stack(shape[0], 2)

    def calibrate(self, frames: th.Tensor) -> None:
        std, mean = th.std_mean(frames, 0, correction=0)
        self.mean.copy_(mean)
        self.scale.copy_(th.where(std > 1e-6, 1 / std, 1))

    def compute_features(self, standardised: th.Tensor) -> th.Tensor:
        return self.dense(standardised)


class ImageEncoder(Encoder):
    """Convolutions on images with levels from 0 to 255, then dense layers."""

    memory_format = th.contiguous_format

    def __init__(self, shape: tuple[int, ...], convolutions: nn.Module, dense: nn.Module, size: int) -> None:
        super().__init__(shape, size)
        self.convolutions = convolutions
        self.dense = dense

    def standardise(self, frames: th.Tensor) -> th.Tensor:
        # Whole levels are exact in bfloat16, and fractional ones are not.
        dtype = th.float32 if frames.is_floating_point() else get_compute_dtype(frames.device)
        # Environments give `predict` channel-last images, and transposing them costs more than the convolution.
        layout = self.memory_format if frames.is_contiguous() else th.channels_last
        mean = self.mean[None].to(dtype, memory_format=layout)
        return frames.to(dtype, copy=True, memory_format=layout).sub_(mean).mul_(self.scale)

    def compute_features(self, standardised: th.Tensor) -> th.Tensor:
        return self.dense(self.convolutions(standardised).flatten(1))

    def forward(self, frames: th.Tensor) -> th.Tensor:
        if len(frames) <= self.chunk_size or not th.is_grad_enabled():
            return super().forward(frames)
        return self.dense(
            th.cat([self.convolutions(self.standardise(part)).flatten(1) for part in self.split_rows(frames)])
        )


def compute_patch_grid(shape: tuple[int, ...]) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int]]:
    """The size of a patch, the padding on each side, and the rows and columns of patches that cover a image."""
    sides = [(side, math.ceil(side / 8)) for side in shape[1:]]
    (height, top, rows), (width, left, columns) = (
        (patch, math.ceil(-side % patch / 2), math.ceil(side / patch)) for side, patch in sides
    )
    return (height, width), (top, left), (rows, columns)


class PatchEncoder(ImageEncoder):
    """One convolution over an 8x8 grid of patches, on frames minus the warm-up's mean image."""

    def __init__(self, shape: tuple[int, ...], layers: Layers) -> None:
        patch, padding, grid = compute_patch_grid(shape)
        patches = nn.Conv2d(shape[0], PATCH_CHANNELS, patch, patch, padding)
        features = PATCH_CHANNELS * math.prod(grid)
        super().__init__(shape, Stack(patches, nn.ReLU(True)), layers.build_stack(features, 1), layers.width)
        self.scale.fill_(1 / 255)

    def calibrate(self, frames: th.Tensor) -> None:
        parts = frames.split(self.chunk_size)
        mean = th.stack([part.float().sum(0) for part in parts]).sum(0) / len(frames)
        self.mean.copy_(mean if frames.is_floating_point() else mean.round())  # centring is then exact in bfloat16
        variance = th.stack([(part - self.mean).square().sum() for part in parts]).sum() / frames.numel()
        self.scale.copy_(variance.clamp(min=1e-10 if frames.is_floating_point() else 1).rsqrt())


class PaperEncoder(ImageEncoder):
    """The paper's four convolutions on frames scaled to [-0.5, 0.5]: 1024 features at 64x64."""

    memory_format = th.channels_last

    def __init__(self, shape: tuple[int, ...]) -> None:
        if min(shape[1:]) < 46:
            raise ValueError(f"encoder='paper' needs images of 46 pixels a side or more, not {shape[1:]}.")
        convolutions = nn.Sequential()
        for inputs, outputs in ((shape[0], 32), (32, 64), (64, 128), (128, 256)):
            convolutions.extend([nn.Conv2d(inputs, outputs, 4, 2), nn.ReLU(True)])
        super().__init__(shape, convolutions, nn.Identity(), convolutions(th.zeros(shape)).numel())
        self.mean.fill_(127.5)
        self.scale.fill_(1 / 255)


class DictEncoder(nn.Module):
    """Concatenates the features of one encoder for each key, in the order of ``encoders``."""

    def __init__(self, encoders: Mapping[str, Encoder]) -> None:
        super().__init__()
        self.keys, self.parts = list(encoders), nn.ModuleList(encoders.values())
        self.size = sum(encoder.size for encoder in encoders.values())

    def items(self) -> Iterator[tuple[str, Encoder]]:
        """Each key with its encoder."""
        return zip(self.keys, cast(list[Encoder], self.parts), strict=True)

    def forward(self, frames: Mapping[str, th.Tensor]) -> th.Tensor:
        features = [encoder(frames[key]) for key, encoder in self.items() if key in frames]
        return features[0] if len(features) == 1 else th.cat(features, -1)
