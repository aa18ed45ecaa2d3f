"""The terms of the free energies and the returns, as functions of tensors. All sums are in float32."""

import math

import torch as th
from torch.distributions import Normal, kl_divergence

Terms = dict[str, th.Tensor]  # by their names in the logs
Gaussian = tuple[th.Tensor, th.Tensor]  # mean, standard deviation


def compute_info_nce(scores: th.Tensor, copies: th.Tensor | None = None) -> th.Tensor:
    """The contrastive term of equation 8, up to the constant log K: row i of ``scores`` should pick column i.

    :param scores: (K, K)
    :param copies: (K,) how many columns show the same frame as each column. With it, identical frames
        are one class instead of each other's negatives.
    """
    scores = scores.float()
    if copies is None:
        return -scores.log_softmax(1).diagonal().mean()
    log_copies = copies.log()
    return -((scores - log_copies).log_softmax(1).diagonal() + log_copies).mean()


def compute_norm(vectors: th.Tensor, epsilon: float = 1e-4) -> th.Tensor:
    """The Euclidean norm over the last axis, rounded off at zero so that its gradient is finite."""
    return (vectors.square().sum(-1) + epsilon).sqrt()


def compute_distances(rows: th.Tensor, columns: th.Tensor) -> th.Tensor:
    """The Euclidean distance of every pair, rounded off at zero so that its gradient is finite."""
    with th.autocast(rows.device.type, enabled=False):  # the squares cancel, so bfloat16 is too coarse
        squares = th.addmm(rows.square().sum(1, True) + columns.square().sum(1), rows, columns.T, alpha=-2)
    return (squares.relu() + 1e-3).sqrt()


def compute_information_gain(states: th.Tensor, frames: th.Tensor, limit: float) -> th.Tensor:
    """Equation 4's intrinsic value, by contrast: how well each of N embedded states stands out from K replayed frames.

    It is InfoNCE's estimate of the information that a state's outcome carries, f(o, s) - log mean exp f(o', s), where
    f is minus the distance and a state lies on its own frame. Where replay has been often, it is near zero.

    :param limit: In nats. Without one, a state that the model has merely made up could outweigh every real one.
    """
    return -(compute_distances(states, frames).neg().exp().mean(1) + math.exp(-limit)).log()


def compute_complexity(posterior: Gaussian, prior: Gaussian, posterior_weight: float, prior_weight: float) -> th.Tensor:
    """The KL term of equation 8 for each state. The weights scale its gradient on each side, not its value."""
    q_mean, q_std = (th.lerp(part.detach(), part, posterior_weight) for part in posterior)
    p_mean, p_std = (th.lerp(part.detach(), part, prior_weight) for part in prior)
    return kl_divergence(Normal(q_mean, q_std, validate_args=False), Normal(p_mean, p_std, validate_args=False)).sum(-1)


def compute_lambda_returns(
    utility: th.Tensor,
    value: th.Tensor,
    terminated: th.Tensor,
    terminal_value: th.Tensor,
    gamma: float,
    gae_lambda: float,
) -> th.Tensor:
    """TD(lambda) estimates of the expected utility from states 0 to H-1, given (H, N) terms of states 1 to H.

    :param terminated: The probability that each state is terminal.
    :param terminal_value: What follows it, if it is.
    """
    carry = gamma * (1 - terminated)
    immediate = utility + gamma * terminated * terminal_value + carry * (1 - gae_lambda) * value
    returns = [value[-1]]
    for step, weight in zip(reversed(immediate.unbind()), reversed((carry * gae_lambda).unbind()), strict=True):
        returns.append(th.addcmul(step, weight, returns[-1]))
    return th.stack(returns[:0:-1])
