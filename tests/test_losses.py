"""The mathematics against slow, obvious versions."""

import math

import numpy as np
import pytest
import torch as th
from torch import distributions as D

from sb3_caif.networks.distributions import ClippedGaussian, MultiCategorical, SquashedGaussian
from sb3_caif.networks.losses import compute_complexity, compute_info_nce, compute_lambda_returns


@pytest.fixture(autouse=True)
def seeded():
    th.manual_seed(0)


def test_info_nce_is_the_contrastive_term_of_equation_8():
    scores = th.randn(6, 6)
    terms = [-row[i] + math.log(sum(math.exp(score) for score in row) / 6) for i, row in enumerate(scores.tolist())]
    assert compute_info_nce(scores).item() - math.log(6) == pytest.approx(np.mean(terms), abs=1e-5)


def test_identical_frames_are_one_class():
    shown = th.tensor([0, 2, 0, 1, 0, 2])
    by_class = th.randn(6, 3)
    merged = compute_info_nce(by_class[:, shown], th.tensor([3.0, 2, 3, 1, 3, 2]))
    assert merged.item() == pytest.approx(th.nn.functional.cross_entropy(by_class, shown).item(), abs=1e-5)


def test_complexity_is_the_kl_divergence_with_weighted_gradients():
    parts = [(th.rand(5, 4) + 0.1).requires_grad_() for _ in range(4)]
    ours = compute_complexity(parts[:2], parts[2:], 0.1, 0.5)
    plain = D.kl_divergence(D.Normal(*parts[:2]), D.Normal(*parts[2:])).sum(-1)
    th.testing.assert_close(ours, plain)
    gradients = zip(th.autograd.grad(ours.sum(), parts), th.autograd.grad(plain.sum(), parts), strict=True)
    for (got, full), weight in zip(gradients, (0.1, 0.1, 0.5, 0.5), strict=True):
        th.testing.assert_close(got, weight * full, rtol=1e-4, atol=1e-5)


def n_step_return(utility, value, ended, gamma, start, n):
    total, alive = 0.0, 1.0
    for k in range(n):
        step = start + k
        total += alive * gamma**k * utility[step]
        total += alive * ended[step] * sum(gamma**later * utility[step] for later in range(k + 1, 400))
        alive *= 1 - ended[step]
    return total + alive * gamma**n * value[start + n - 1]


@pytest.mark.parametrize("lam", [0.0, 0.6, 1.0])
def test_lambda_returns_are_the_weighted_mean_of_n_step_returns(lam):
    utility, value, ended = th.randn(5, 1), th.randn(5, 1), th.tensor([[0.0], [0.3], [0.0], [1.0], [0.2]])
    got = compute_lambda_returns(utility, value, ended, 10 * utility, 0.9, lam)[:, 0]
    for start in range(5):
        longest = 5 - start
        shares = [(1 - lam) * lam ** (n - 1) for n in range(1, longest)] + [lam ** (longest - 1)]
        steps = [n_step_return(utility, value, ended, 0.9, start, n + 1).item() for n in range(longest)]
        assert got[start].item() == pytest.approx(np.dot(shares, steps), abs=1e-4)


def test_a_constant_added_to_the_utility_does_not_favour_endings():
    utility, value, ended = th.randn(4, 8), th.randn(4, 8), th.rand(4, 8)
    shifted = compute_lambda_returns(utility + 1, value + 10, ended, 10 * utility + 10, 0.9, 0.95)
    th.testing.assert_close(shifted, compute_lambda_returns(utility, value, ended, 10 * utility, 0.9, 0.95) + 10)


def test_choices_match_independent_categoricals():
    distribution, output = MultiCategorical((3, 2)), th.randn(6)
    plain = [D.Categorical(logits=output[:3]), D.Categorical(logits=output[3:5])]
    actions = distribution.sample(output.expand(20_000, 6))
    th.testing.assert_close(actions.mean(0), th.cat([plain[0].probs, plain[1].probs, th.zeros(1)]), atol=0.015, rtol=0)
    th.testing.assert_close(distribution.compute_entropy(output), plain[0].entropy() + plain[1].entropy())
    log_prob = plain[0].log_prob(actions[0, :3].argmax()) + plain[1].log_prob(actions[0, 3:].argmax())
    th.testing.assert_close(distribution.compute_objective(output, actions[0], th.tensor(2.0)), 2 * log_prob)


def test_squashed_entropy_is_unbiased():
    mean, raw_std = 0.4, -4.5
    std = math.log1p(math.exp(raw_std + math.log(math.exp(5) - 1))) + 1e-4
    normal = D.Normal(th.tensor(5 * math.tanh(mean / 5), dtype=th.float64), std)
    plain = D.TransformedDistribution(normal, D.TanhTransform(cache_size=1))
    expected = -plain.log_prob(plain.sample((100_000,))).mean().item()
    got = SquashedGaussian(1).compute_entropy(th.tensor([mean, raw_std]).expand(100_000, 2)).mean().item()
    assert got == pytest.approx(expected, abs=0.02)


def test_clipped_actions_stay_in_bounds_and_keep_a_gradient():
    output = th.tensor([2.0, 3.0]).repeat(1000, 1).requires_grad_()
    actions = ClippedGaussian(1, 1.5).sample(output)
    assert actions.abs().max() == 1
    assert th.autograd.grad(actions.sum(), output)[0][:, 0].min() > 0
