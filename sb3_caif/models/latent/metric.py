"""The weighting of an embedding's directions in the distance to the goal."""

import torch as th

BALANCE_RIDGE = 0.1  # of the largest variance; weaker directions are mostly noise, and are not amplified
VARIANCE_RIDGE = 1e-3  # of the mean variance
RATE_RIDGE = 0.05  # of the mean rate; it limits the weight of a direction that hardly changes


def compute_soft_whitening(scatter: th.Tensor, ridge: float) -> th.Tensor:
    """A symmetric map that equalises the directions of ``scatter`` with more than ``ridge`` of the largest variance."""
    variances, directions = th.linalg.eigh(scatter)
    return (directions * (variances.relu() / variances[-1].clamp(min=1e-30) + ridge).rsqrt()) @ directions.T


def compute_metric(earlier: th.Tensor, later: th.Tensor, slowness: float) -> th.Tensor:
    """``compute_slowness_metric``, after the strong directions have been made equally strong.

    Contrast gives a direction a range that grows with the steps needed to cross it. Unwhitened, a cart's position on a
    long rail would hide the angle of its pole.
    """
    whitening = compute_soft_whitening(earlier.T.cov().view(earlier.shape[1], -1), BALANCE_RIDGE)
    return whitening @ compute_slowness_metric(earlier @ whitening, later @ whitening, slowness)


def compute_slowness_metric(earlier: th.Tensor, later: th.Tensor, slowness: float) -> th.Tensor:
    """An (E, E) map that stretches slowly changing directions, from (N, E) embeddings and those some steps later.

    A direction's rate is its mean squared change over its variance, as in slow feature analysis (Wiskott and Sejnowski,
    2002), and it is scaled by that rate to the power ``-slowness / 2``. Unlike whitening, this leaves a weak direction
    weak unless it is slow.
    """
    centred, changes = (earlier - earlier.mean(0)).double(), (later - earlier).double()
    scatter = centred.T @ centred
    ridge = VARIANCE_RIDGE * scatter.diagonal().mean() + 1e-12
    root = th.linalg.cholesky_ex(scatter + ridge * th.eye(len(scatter), device=scatter.device)).L
    whitening = th.linalg.inv_ex(root).inverse.T
    rates, directions = th.linalg.eigh(whitening.T @ changes.T @ changes @ whitening)
    weights = (rates / rates.mean().clamp(min=1e-12) + RATE_RIDGE) ** (-slowness / 2)
    return (whitening @ (directions * weights) @ directions.T @ root.T).float()
