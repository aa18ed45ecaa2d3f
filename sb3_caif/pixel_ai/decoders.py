"""Decoders from a pose, with each joint scaled to [-1, 1], to a picture with values from 0 to 1."""

import math

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_caif.networks.layers import Layers, Stack
from sb3_caif.networks.precision import use_mixed_precision


class PoseDecoder(nn.Module):
    """Maps (N, joints) to (N, channels, height, width)."""

    def calibrate(self, frames: th.Tensor) -> None:
        """Look at some uint8 frames, once, before the first update."""

    def loss(self, poses: th.Tensor, frames: th.Tensor) -> th.Tensor:
        """The mean squared error against uint8 frames, or an unbiased estimate of it."""
        with use_mixed_precision("auto", poses.device):
            drawn = self(poses)
        return F.mse_loss(drawn.float(), frames / 255)


class BlobDecoder(PoseDecoder):
    """Coloured ellipses over a still background. A dense network gives their places, shapes and colours.

    Those change smoothly with the pose, where pixels change abruptly, so few poses teach it the ones between.
    Each pixel is a softmax over the blobs' heights there, so a taller blob hides a lower one.
    """

    PIXELS_PER_UPDATE = 512
    basis: th.Tensor

    def __init__(self, joints: int, shape: tuple[int, ...], blobs: int, layers: Layers) -> None:
        super().__init__()
        channels, height, width = self.shape = shape
        self.sizes = [2, 2, 1, 1, channels]  # centre, log sharpness, shear, height, colour
        self.dense = layers.build_stack(joints, 3, blobs * sum(self.sizes))
        self.rest = nn.Parameter(th.zeros(blobs, sum(self.sizes)))
        self.background = nn.Parameter(th.zeros(channels, height * width))
        y, x = (axis.flatten() for axis in th.meshgrid(*(th.linspace(-1, 1, n) for n in shape[1:]), indexing="ij"))
        self.register_buffer("basis", th.stack([x * x, x * y, y * y, x, y, th.ones_like(x)]), persistent=False)

    @th.no_grad()
    def calibrate(self, frames: th.Tensor) -> None:
        """The background starts as the median picture, and each blob on a pixel that differs from it."""
        pixels = frames[:256].flatten(2) / 255
        self.background.copy_(pixels.median(0).values)
        change = (pixels - self.background).square().sum(1)
        frame, pixel = th.unravel_index((change.flatten() + 1e-9).multinomial(len(self.rest), True), change.shape)
        self.rest[:, :2] = self.basis[3:5, pixel].T
        self.rest[:, -self.shape[0] :] = pixels[frame, :, pixel]

    def forward(self, poses: th.Tensor) -> th.Tensor:
        return self._draw(poses, self.basis, self.background).unflatten(2, self.shape[1:])

    def loss(self, poses: th.Tensor, frames: th.Tensor) -> th.Tensor:
        some = th.randperm(self.basis.shape[1], device=poses.device)[: self.PIXELS_PER_UPDATE]
        drawn = self._draw(poses, self.basis[:, some], self.background[:, some])
        return F.mse_loss(drawn, frames.flatten(2)[..., some] / 255)

    def _draw(self, poses: th.Tensor, basis: th.Tensor, background: th.Tensor) -> th.Tensor:
        blobs = self.rest + 0.1 * self.dense(poses).unflatten(1, self.rest.shape)
        centre, sharpness, shear, height, colour = blobs.split(self.sizes, -1)
        (x, y), (a, c) = centre.unbind(-1), (3 * sharpness + 1.8).clamp(max=5).exp().unbind(-1)
        b = 3 * shear[..., 0] * c
        # height - |(a dx + b dy, c dy)|^2, expanded so that one matrix product gives it at every pixel.
        xx, xy, yy = a * a, a * b, b * b + c * c
        along_x, along_y = xx * x + xy * y, xy * x + yy * y
        constant = 10 * height[..., 0] - along_x * x - along_y * y
        logits = th.stack([-xx, -2 * xy, -yy, 2 * along_x, 2 * along_y, constant], -1) @ basis
        weights = logits.clamp_(-20, 40).exp_()  # the floor avoids subnormal numbers, which are slow
        mixed = F.pad(colour, (0, 1), value=1.0).transpose(1, 2) @ weights
        return (mixed[:, :-1] + background) / (mixed[:, -1:] + 1)


class PaperPoseDecoder(PoseDecoder):
    """The published decoder: two dense layers, then three transposed convolutions with plain ones between."""

    def __init__(self, joints: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        seed = (16, math.ceil(shape[1] / 8), math.ceil(shape[2] / 8))
        self.dense = Stack(nn.Linear(joints, 512), nn.ReLU(), nn.Linear(512, math.prod(seed)), nn.ReLU())
        self.dense.append(nn.Unflatten(1, seed))
        self.convolutions = Stack()
        for before, after in ((16, 64), (64, 16)):
            upsample, smooth = nn.ConvTranspose2d(before, after, 4, 2, 1), nn.Conv2d(after, after, 3, 1, 1)
            self.convolutions.extend([upsample, nn.ReLU(True), smooth, nn.ReLU(True)])
        self.convolutions.append(nn.ConvTranspose2d(16, shape[0], 4, 2, 1))

    def forward(self, poses: th.Tensor) -> th.Tensor:
        logits = self.convolutions(self.dense(poses).contiguous(memory_format=th.channels_last))
        return logits[..., : self.shape[1], : self.shape[2]].float().sigmoid()
