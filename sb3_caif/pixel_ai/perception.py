"""From pictures to joint angles and their uncertainty, for any decoder."""

from typing import Annotated, Any, NamedTuple

import numpy as np
import torch as th
from pydantic import Field
from torch.nn import functional as F

from sb3_caif.pixel_ai.free_energy import Decode, descend, noise_variance, robust
from sb3_caif.settings import Count, Number, check_value

SKETCHES = 4096  # poses that a search compares a picture with
SKETCH_SIDE = 16
STARTS = 8  # the best of those, which descend
FINALISTS = 3  # the best of those after SCREENING steps, which go on
SCREENING = 4


class Belief(NamedTuple):
    """The joint angles that explain N pictures, in the units of the joints' limits."""

    mean: np.ndarray  # (N, J)
    std: np.ndarray  # (N, J) large where the picture cannot tell; includes rival poses that fit about as well
    free_energy: np.ndarray  # (N,) the prediction error that is left, per pixel value
    path: np.ndarray  # (steps + 1, N, J) from the starting belief to ``mean``


class Perception:
    """Infers poses by descending the free energy of a decoder's prediction error.

    :param decoder: Maps an (N, J) float32 tensor of joint angles to (N, channels, height, width) pictures from
        0 to 1. It must be deterministic and smooth, but needs no gradients.
    :param low: Each joint's lower limit.
    :param high: Each joint's upper limit.
    :param device: Where the decoder takes its input.
    :param outlier: A pixel error well beyond this is put down to something that the decoder does not draw, such as a
        cover. Raise it to 1 or more for a decoder whose pictures are only roughly right.
    """

    def __init__(
        self, decoder: Decode, low: Any, high: Any, device: th.device | str = "cpu", outlier: float = 0.15
    ) -> None:
        self.outlier = check_value("outlier", outlier, Annotated[Number, Field(ge=1e-3)])
        low, high = (th.as_tensor(np.array(bound, np.float32), device=device) for bound in (low, high))
        if low.ndim != 1 or low.shape != high.shape or not ((high - low).isfinite() & (high > low)).all():
            raise ValueError(f"low and high must give each joint finite limits, low first, not {low} and {high}.")
        self.decoder, self.centre, self.reach = decoder, (high + low) / 2, (high - low) / 2
        self._poses = (2 * th.quasirandom.SobolEngine(len(low), True, seed=0).draw(SKETCHES) - 1).to(device)
        self._sample = self._sketches = th.empty(0)

    def scale(self, joints: Any) -> th.Tensor:
        """Joint angles as a pose in [-1, 1]."""
        joints = th.as_tensor(np.array(joints, np.float32), device=self.centre.device)
        return ((joints - self.centre) / self.reach).clamp(-1, 1)

    def decode(self, poses: th.Tensor) -> th.Tensor:
        """The decoder's pictures of poses in [-1, 1]."""
        return self.decoder(th.addcmul(self.centre, self.reach, poses))

    @th.no_grad()
    def __call__(self, images: Any, start: Any = None, search: bool = True, iterations: int = 10) -> Belief:
        """Infer the pose in each of a batch of images.

        :param images: uint8, or floats from 0 to 1; channel-first, channel-last, or grey with no channel axis.
        :param start: A first guess for all images (J,) or for each (N, J).
        :param search: Also start from the poses, anywhere within the limits, that look most like the image.
        :param iterations: Steps of descent.
        """
        pictures, starts = self._pictures(np.asarray(images)), None
        if start is not None:
            shapes = (self.centre.shape, (len(pictures), len(self.centre)))
            if np.shape(start) not in shapes or not np.isfinite(np.asarray(start)).all():
                raise ValueError(f"start must be finite, with shape {tuple(shapes[0])} or {shapes[1]}: {start}.")
            starts = self.scale(start).expand(len(pictures), -1)
        elif not search:
            raise ValueError("Without a search, pass the belief to start from as `start`.")
        path, covariance, energy = self.infer(pictures, starts, search, check_value("iterations", iterations, Count))
        path, std = self.centre + self.reach * path, self.reach * covariance.diagonal(dim1=1, dim2=2).sqrt()
        return Belief(*(part.cpu().numpy() for part in (path[-1], std, energy / pictures[0].numel(), path)))

    def infer(
        self, pictures: th.Tensor, starts: th.Tensor | None, search: bool = True, iterations: int = 10
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """``__call__`` on tensors, in poses from -1 to 1. Returns the path, the covariance and the energy."""
        noise, each = noise_variance(pictures), th.arange(len(pictures), device=pictures.device)[:, None]
        found = [self._search(pictures)] if search else []
        path = th.cat(found + ([] if starts is None else [starts[:, None]]), 1)[None]  # (steps, N, rivals, J)
        for steps, kept in ((min(SCREENING, iterations), FINALISTS), (max(iterations - SCREENING, 0), FINALISTS)):
            rivals = path.shape[2]
            seen, seen_noise = (part.repeat_interleave(rivals, 0) for part in (pictures, noise))
            more, fit = descend(self.decode, path[-1].flatten(0, 1), seen, seen_noise, self.outlier, steps)
            order = fit.energy.view(-1, rivals).argsort(dim=1)[:, :kept]
            path = th.cat([path, more[1:].unflatten(1, (len(pictures), rivals))])[:, each, order]
        energy, variance, precision = (
            part.unflatten(0, (-1, rivals))[each, order] for part in (fit.energy, fit.variance, fit.precision())
        )
        chances = (-energy / variance[:, :1]).softmax(1)
        offsets = path[-1] - path[-1, :, :1]
        covariance = th.linalg.inv(precision[:, 0]) + (offsets * chances[..., None]).mT @ offsets
        return path[:, :, 0], covariance, energy[:, 0]

    def _search(self, pictures: th.Tensor) -> th.Tensor:
        """(N, STARTS, J) poses whose blurred pictures are nearest. Gradients say nothing until two bodies overlap."""
        if not th.equal(sample := self.decode(self._poses[:1]).cpu(), self._sample):  # the decoder has changed
            self._sketches = th.cat([_sketch(self.decode(part)) for part in self._poses.split(16)])
            self._sample = sample
        nearest = []
        for sketch in _sketch(pictures):
            parts = [robust((part - sketch).square_().mean(1), self.outlier**2) for part in self._sketches.split(256)]
            nearest.append(th.cat([energy.sum(1) for energy, _ in parts]).topk(STARTS, largest=False).indices)
        return self._poses[th.stack(nearest)]

    def _pictures(self, images: np.ndarray) -> th.Tensor:
        drawn = self.decode(self._poses[:1])
        if drawn.ndim != 4 or not drawn.isfinite().all():
            raise ValueError(f"The decoder must return finite (N, channels, height, width), not {tuple(drawn.shape)}.")
        shape = channels, height, width = tuple(drawn.shape[1:])
        if images.shape[1:] == (height, width, channels):
            images = images.transpose(0, 3, 1, 2)
        elif channels == 1 and images.shape[1:] == (height, width):
            images = images[:, None]
        if images.shape[1:] != shape or not len(images):
            raise ValueError(
                f"Expected a batch of images like the decoder's {shape}, but the shape is {images.shape}. "
                "Put a single image in a list."
            )
        if images.dtype == np.uint8:
            images = images / np.float32(255)
        elif not ((images >= -0.5) & (images <= 1.5)).all():  # with room for noise
            raise ValueError(f"Images must be uint8, or floats from 0 to 1, not from {images.min()} to {images.max()}.")
        return th.as_tensor(np.ascontiguousarray(images, np.float32), device=self.centre.device)


def _sketch(pictures: th.Tensor) -> th.Tensor:
    return F.adaptive_avg_pool2d(pictures, SKETCH_SIDE).flatten(2)
