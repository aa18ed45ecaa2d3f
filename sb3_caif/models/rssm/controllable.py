"""An encoder that sees only what the agent's actions move."""

import math

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_caif.data.sampling import Batch
from sb3_caif.networks.encoders import Encoder
from sb3_caif.networks.layers import Layers, Stack
from sb3_caif.networks.noise import sample_normal
from sb3_caif.networks.precision import get_compute_dtype

CHANNELS, MAPS, FREQUENCIES, FEATURES = 16, 4, 6, 16
MIN_SIDE = 30  # gives a map with as many cells as frequencies
GREY = 128
GAIN = 3.0  # on the maps' logits and the inferred actions, which then learn in hundreds of updates and not thousands
STRIDE = 2  # of a sequence's steps: their neighbours would double the cost
SPAN = 8  # steps that hold a pair of frames: further apart, a turn is no longer bilinear in them


def make_cosine_basis(cells: int) -> th.Tensor:
    """(cells, FREQUENCIES): the first functions of the discrete cosine transform."""
    return th.outer((th.arange(cells) + 0.5) / cells, math.pi * th.arange(FREQUENCIES)).cos()


class ControllableEncoder(Encoder):
    """Finds a few things by how they look up close, and reports only where they are.

    Any loss that tells frames apart learns a moving background first, because it best identifies the time step.
    So no gradient reaches this encoder but that of ``compute_inverse_loss``, which a background cannot lower.
    """

    NOISE = 0.3  # a focused map's coefficients are near 1, and a diffuse one's near 0
    basis: th.Tensor

    def __init__(self, shape: tuple[int, ...], action_size: int, layers: Layers) -> None:
        if min(shape[1:]) < MIN_SIDE:
            raise ValueError(
                f"encoder='controllable' needs images of {MIN_SIDE} pixels a side or more, not {shape[1:]}."
            )
        super().__init__(shape, FEATURES)
        self.mean.fill_(GREY)
        self.scale.fill_(1 / 20)
        self.edges = nn.Conv2d(shape[0], CHANNELS, 4, 2)
        self.detectors = Stack(nn.ReLU(True), nn.Conv2d(CHANNELS, 2 * CHANNELS, 4, 2), nn.ReLU(True))
        self.maps = nn.Conv2d(2 * CHANNELS, MAPS, 1, bias=False)
        rows, columns = self.detectors(self.edges(th.zeros(shape))).shape[1:]
        self.register_buffer(
            "basis", 2 * th.kron(make_cosine_basis(rows), make_cosine_basis(columns))[:, 1:], persistent=False
        )
        self.dense = layers.build_stack(MAPS * self.basis.shape[1], 1, FEATURES)
        self.inverse_dynamics = nn.Parameter(th.zeros(action_size, FEATURES + 1, FEATURES + 1))

    def standardise(self, frames: th.Tensor) -> th.Tensor:
        dtype = get_compute_dtype(frames.device)
        return frames.to(dtype, copy=True, memory_format=th.channels_last).sub_(GREY).mul_(self.scale)

    def get_filters(self) -> th.Tensor:
        """The first layer's weights, made blind to flat colour."""
        return self.edges.weight - self.edges.weight.mean((2, 3), True)

    def get_map_weights(self) -> th.Tensor:
        """The maps' weights, made positive. A map that began by avoiding the body would never come to find it."""
        return self.maps.weight.abs()

    def compute_spatial_features(self, standardised: th.Tensor) -> th.Tensor:
        """Where each detector looks: the lowest frequencies of a map that sums to 1."""
        detected = self.detectors(F.conv2d(standardised, self.get_filters(), self.edges.bias, 2))
        logits = F.conv2d(detected, self.get_map_weights())
        return ((GAIN * logits.float().flatten(2)).softmax(-1) @ self.basis).flatten(1)

    def compute_frame_features(self, frames: th.Tensor) -> th.Tensor:
        """``compute_spatial_features``, for frames as replay holds them."""
        return th.cat([self.compute_spatial_features(self.standardise(part)) for part in self.split_rows(frames)])

    @th.no_grad()
    def compute_features(self, standardised: th.Tensor) -> th.Tensor:
        return self.dense(self.compute_spatial_features(standardised))

    @th.no_grad()
    def forward(self, frames: th.Tensor) -> th.Tensor:
        return self.dense(self.compute_frame_features(frames))

    def infer_actions(self, before: th.Tensor, after: th.Tensor) -> th.Tensor:
        """The sum of the actions between two frames, given their features.

        It is bilinear and changes sign with their order: enough for a shift or a turn, too little to memorise replay.
        """
        before, after = (F.pad(features, (1, 0), value=1) for features in (before, after))
        return (
            GAIN
            * th.einsum("...i,aij,...j->...a", before, self.inverse_dynamics - self.inverse_dynamics.mT, after).float()
        )

    def compute_inverse_loss(self, frames: th.Tensor, batch: Batch) -> th.Tensor:
        """The squared error of ``infer_actions``, per step, over pairs of frames from one episode."""
        stride = min(STRIDE, len(batch.frame) - 1)
        frame, resets = batch.frame[::stride], batch.first.cumsum(0)[::stride]
        taken = (batch.action - batch.action.mean((0, 1))).cumsum(0)[::stride]
        spatial_features = self.compute_frame_features(frames[frame.flatten()]).float()
        # Noise hides the little that a diffuse map lets through, so each map has to focus.
        features = self.dense(
            spatial_features + self.NOISE * sample_normal(spatial_features.shape, frames.device)
        ).unflatten(0, frame.shape)
        steps, gaps = th.arange(len(frame), device=frame.device), range(1, min(len(frame), SPAN // STRIDE))
        before, after = th.cat([steps[:-gap] for gap in gaps]), th.cat([steps[gap:] for gap in gaps])
        error = (
            (self.infer_actions(features[before], features[after]) - (taken[after] - taken[before])).square().sum(-1)
        )
        return (error * (resets[before] == resets[after]) / (stride * (after - before))[:, None]).mean()
