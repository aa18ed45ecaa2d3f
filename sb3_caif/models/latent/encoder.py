"""Fixed features of each sensor, and the learnt map from them to an embedding."""

import math
from collections.abc import Mapping
from typing import cast

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_caif.data.observations import Tensors
from sb3_caif.data.sensors import ImageSensor, Sensor
from sb3_caif.models.latent.metric import compute_soft_whitening

FREQUENCY_COUNT = 14
SPECTRUM_EXPONENT = 3.0  # a DCT coefficient is divided by (1 + frequency) to this power
WHITENING_RIDGE = 1e-3  # of the largest variance; more whitening bends the embedding of an object that rarely moves
IMAGE_STD = 0.5
VECTOR_STD = 2.0
LINEAR_RANGE = 3 * VECTOR_STD  # beyond it, a standardised entry is compressed
STATIC_THRESHOLD = 1e-3  # of the mean eigenvalue
# A quantile of the eigenvalues of pure noise, and a factor that takes it above their largest. The second bound is the
# lower one where there is no noise.
NOISE_BOUNDS = ((0.5, 5.0), (0.1, 30.0))
HIDDEN_SIZE = 64
# The cost of computing the filter is cubic in its size, so beyond three channels that is done at fewer refreshes.
CHEAP_FILTER_SIZE, MAX_FILTER_INTERVAL = 3 * FREQUENCY_COUNT**2, 10


def make_dct_basis(size: int) -> th.Tensor:
    """(FREQUENCY_COUNT, size): the first functions of the discrete cosine transform, all with the same norm."""
    basis = th.outer(math.pi * th.arange(FREQUENCY_COUNT), (th.arange(size) + 0.5) / size).cos() / size
    basis[0] /= math.sqrt(2)
    return basis


def compute_static_filter(scatter: th.Tensor) -> th.Tensor:
    """A soft projection onto the directions in which the differences of ``scatter`` are more than sensor noise.

    Pixel noise is equally strong in every direction, so it shows as a floor under the eigenvalues.
    """
    variances, directions = th.linalg.eigh(scatter)
    variances = variances.relu()
    floor = th.stack([factor * variances.quantile(quantile) for quantile, factor in NOISE_BOUNDS]).min()
    gains = (variances - floor).relu() / (variances + STATIC_THRESHOLD * variances.mean() + 1e-12)
    return (directions * gains) @ directions.T


class VectorFeatures(nn.Module):
    """A vector, with each entry standardised.

    Values far outside the warm-up's range grow only logarithmically: the height of an object that falls off its table
    would otherwise be thousands of standard deviations.
    """

    mean: th.Tensor
    scale: th.Tensor

    def __init__(self, size: int, dtype: th.dtype) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", th.zeros(size, dtype=dtype))
        self.register_buffer("scale", th.ones(size))

    def extract(self, inputs: th.Tensor) -> th.Tensor:
        """(N, size): the fixed features, which replay caches."""
        return inputs

    def calibrate(self, features: th.Tensor) -> None:
        """Fit the centring and scaling to a sample of features."""
        std, mean = th.std_mean(features, 0, correction=0)
        self.mean.copy_(mean)
        # An entry that has barely moved yet must not swamp the others when it does.
        self.scale.copy_(VECTOR_STD / std.clamp(min=0.02 * float(std.median())).where(std > 1e-9, 1))

    def update_filter(self, before: th.Tensor, after: th.Tensor, refresh_count: int = 0) -> None:
        """Take note of the (N, size) features before and after N steps, after ``refresh_count`` earlier calls."""

    def project(self, features: th.Tensor, weight: th.Tensor) -> th.Tensor:
        """The product of (N, size) features, standardised, and a (outputs, size) ``weight``."""
        return F.linear(((features - self.mean).float() * (self.scale / LINEAR_RANGE)).asinh() * LINEAR_RANGE, weight)


class ImageFeatures(VectorFeatures):
    """An image's lowest DCT coefficients, which change smoothly as things move.

    Higher frequencies are damped, and the changes between frames are then whitened. Otherwise a few directions would
    dominate the gradient, and a thin or small object would take many times the updates to locate.

    :param removes_static: Remove directions that never change within an episode. Contrast would learn whatever tells
        episodes apart, and the agent would then pursue clutter that it cannot move.
    """

    rows: th.Tensor
    columns: th.Tensor
    filter: th.Tensor  # (size, size) takes centred coefficients to the encoder's inputs
    scatter: th.Tensor  # the sum of the outer products of every difference so far

    def __init__(self, shape: tuple[int, ...], removes_static: bool) -> None:
        super().__init__(shape[0] * FREQUENCY_COUNT**2, th.float32)
        self.removes_static = removes_static
        self.register_buffer("rows", make_dct_basis(shape[1]), persistent=False)
        self.register_buffer("columns", make_dct_basis(shape[2]).T.contiguous(), persistent=False)
        self.register_buffer("filter", th.eye(self.size) / 255)
        self.register_buffer("scatter", th.zeros(self.size, self.size, dtype=th.float64))
        order = th.arange(FREQUENCY_COUNT).float()
        self.scale.copy_(((1 + th.hypot(order, order[:, None])) ** -SPECTRUM_EXPONENT).flatten().repeat(shape[0]))

    def extract(self, inputs: th.Tensor) -> th.Tensor:
        if inputs.is_contiguous():
            return (self.rows @ (inputs.float() @ self.columns)).flatten(1)
        # Environments give `predict` channel-last images, and transposing them would cost more than the transform.
        count, channels, height, width = inputs.shape
        reduced = self.rows @ inputs.permute(0, 2, 3, 1).reshape(count, height, width * channels).float()
        return (reduced.view(count, -1, width, channels).permute(0, 3, 1, 2) @ self.columns).flatten(1)

    def calibrate(self, features: th.Tensor) -> None:
        self.mean.copy_(features.mean(0))

    def update_filter(self, before: th.Tensor, after: th.Tensor, refresh_count: int = 0) -> None:
        """Fit the filter to every difference so far. A sample of them would erase rare frames."""
        self.scatter += (after - before).T @ (after - before)
        if refresh_count % min(MAX_FILTER_INTERVAL, math.ceil(2 * (self.size / CHEAP_FILTER_SIZE) ** 3)):
            return
        damped_scatter = (self.scatter * th.outer(self.scale, self.scale)).float()
        matrix = self.scale[:, None] * compute_soft_whitening(damped_scatter, WHITENING_RIDGE)
        if self.removes_static:
            matrix = compute_static_filter(self.scatter.float()) @ matrix
        if not refresh_count and (std := ((after - self.mean) @ matrix).std()) > 1e-9:
            self.scale *= IMAGE_STD / std
            matrix *= IMAGE_STD / std
        self.filter.copy_(matrix)

    def project(self, features: th.Tensor, weight: th.Tensor) -> th.Tensor:
        if features.shape[0] < len(weight):  # the cheaper order for a few frames
            return F.linear((features - self.mean) @ self.filter, weight)
        projection = weight @ self.filter.T
        return F.linear(features, projection, -(projection @ self.mean))


class BlockEncoder(nn.Module):
    """Embeds some of the sensors in ``size`` numbers, by a linear map of their features.

    With an image among them it adds a hidden layer, since no linear map of pixels gives two bodies' coordinates.
    """

    def __init__(self, sensors: Mapping[str, Sensor], size: int, removes_static: bool) -> None:
        super().__init__()
        self.keys, self.size = list(sensors), size
        self.parts = nn.ModuleList(
            ImageFeatures(sensor.shape, removes_static)
            if isinstance(sensor, ImageSensor)
            else VectorFeatures(sensor.input_shape[0], getattr(th, sensor.dtype.name))
            for sensor in sensors.values()
        )
        has_image = any(isinstance(sensor, ImageSensor) for sensor in sensors.values())
        output_size = size + HIDDEN_SIZE * has_image
        self.maps = nn.ModuleList(nn.Linear(part.size, output_size, bias=False) for _, part in self.items())
        self.hidden = nn.Linear(HIDDEN_SIZE, size) if has_image else None

    def items(self) -> list[tuple[str, VectorFeatures]]:
        """Each key with its features."""
        return list(zip(self.keys, cast(list[VectorFeatures], self.parts), strict=True))

    def forward(self, features: Tensors) -> th.Tensor:
        first, *others = (
            part.project(features[key], cast(nn.Linear, linear).weight)
            for (key, part), linear in zip(self.items(), self.maps, strict=True)
        )
        output = sum(others, first)
        if self.hidden is None:
            return output
        return output[:, : self.size] + self.hidden(output[:, self.size :].relu())
