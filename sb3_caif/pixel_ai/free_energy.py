"""The free energy of a pose given a picture, with its slope and curvature. Poses are scaled to [-1, 1]."""

from collections.abc import Callable
from typing import NamedTuple

import torch as th

Decode = Callable[[th.Tensor], th.Tensor]  # (N, J) poses to (N, channels, height, width) pictures from 0 to 1

NUDGE = 2e-3  # of the finite differences that give the decoder's Jacobian
SHARED_ERROR = 10.0  # a decoder's error is much the same over this many neighbouring values, and noise is not
FLAT_PRIOR = 3.0  # the precision of a uniform distribution over [-1, 1]
AT_ONCE = 2**18  # decoded values per call, which keeps a decoder's temporaries in the cache


class Fit(NamedTuple):
    """The prediction error around N poses, in units of squared pixel values."""

    energy: th.Tensor  # (N,)
    pull: th.Tensor  # (N, J) minus the gradient of the energy: J'We
    curvature: th.Tensor  # (N, J, J) its Gauss-Newton approximation: J'WJ
    variance: th.Tensor  # (N,) estimated from the errors; the three above, over this, are in nats

    def precision(self) -> th.Tensor:
        """(N, J, J) of the belief under the Laplace approximation, with no prior but the joints' limits."""
        identity = th.eye(self.pull.shape[1], device=self.pull.device)
        return self.curvature / self.variance[:, None, None] + FLAT_PRIOR * identity


def noise_variance(pictures: th.Tensor) -> th.Tensor:
    """(N,) from the differences between neighbouring pixels, most of which are not across an edge."""
    differences = (pictures[..., ::2, 1:] - pictures[..., ::2, :-1]).flatten(1)
    return differences.abs().median(1).values.square() / 0.91  # the median of a chi-square of one degree, twice


def robust(squares: th.Tensor, limit: th.Tensor | float) -> tuple[th.Tensor, th.Tensor]:
    """The Geman-McClure energy of each squared error, and its weight. Half the square, until near ``limit``."""
    share = 1 / (1 + squares / limit)
    return squares * share / 2, share.square()


def fit(decode: Decode, poses: th.Tensor, pictures: th.Tensor, noise: th.Tensor, outlier: float) -> Fit:
    """Compare (N, J) poses with (N, channels, height, width) pictures that carry (N,) noise variance."""
    rows = max(1, AT_ONCE // (pictures[0].numel() * (poses.shape[1] + 1)))
    parts = [
        _fit(decode, poses[i : i + rows], pictures[i : i + rows], noise[i : i + rows], outlier)
        for i in range(0, len(poses), rows)
    ]
    return parts[0] if len(parts) == 1 else Fit(*map(th.cat, zip(*parts, strict=True)))


def _fit(decode: Decode, poses: th.Tensor, pictures: th.Tensor, noise: th.Tensor, outlier: float) -> Fit:
    count, joints = poses.shape
    nudges = th.where(poses > 0, -NUDGE, NUDGE)  # inwards, so that the decoder is never asked about a pose outside
    around = th.cat([poses[:, None], poses[:, None] + th.diag_embed(nudges)], 1)
    drawn = decode(around.flatten(0, 1)).reshape(count, joints + 1, pictures.shape[1], -1)
    errors = pictures.flatten(2) - drawn[:, 0]
    jacobian = (drawn[:, 1:] - drawn[:, :1]).div_(nudges[..., None, None])
    squares = errors.square().mean(1)
    energies, weights = robust(squares, outlier**2 + 4 * noise[:, None])
    weighted = jacobian * weights[:, None, None]
    # Only the pixels that move with the pose say how well the decoder draws the body.
    moving = (weighted * jacobian).sum((1, 2))
    misfit = (moving * squares).sum(1) / moving.sum(1).clamp(min=1e-12)
    weighted = weighted.flatten(2)
    return Fit(
        energies.sum(1) * pictures.shape[1],
        (weighted @ errors.flatten(1)[..., None])[..., 0],
        weighted @ jacobian.flatten(2).mT,
        noise + SHARED_ERROR * (misfit - noise).clamp(min=1e-5),
    )


def descend(
    decode: Decode, poses: th.Tensor, pictures: th.Tensor, noise: th.Tensor, outlier: float, iterations: int
) -> tuple[th.Tensor, Fit]:
    """Levenberg-Marquardt steps from each pose. Returns the (iterations + 1, N, J) path and the fit at its end."""
    path, best = [poses], fit(decode, poses, pictures, noise, outlier)
    damping, identity = th.full_like(noise, 1e-2), th.eye(poses.shape[1], device=poses.device)
    for _ in range(iterations):
        # A joint that is pressed against its limit takes no part in the step.
        free = ((poses.abs() < 1) | (poses * best.pull < 0)).float()
        size = best.curvature.diagonal(dim1=1, dim2=2).mean(1) + 1e-9
        system = best.curvature * free[:, None] * free[..., None] + (damping * size)[:, None, None] * identity
        tried = (poses + th.linalg.solve(system, best.pull * free)).clamp(-1, 1)
        new = fit(decode, tried, pictures, noise, outlier)
        better = new.energy < best.energy
        poses = th.where(better[:, None], tried, poses)
        best = Fit(*(th.where(better.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(new, best, strict=True)))
        damping = (damping * th.where(better, 0.2, 20)).clamp(1e-5, 1e3)
        path.append(poses)
    return th.stack(path), best
