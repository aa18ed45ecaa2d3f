"""The actor's distribution q(a | s), for each kind of action."""

import math
from abc import ABC, abstractmethod

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_caif.networks.noise import sample_normal, sample_uniform

GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
MIN_LOG_PROBABILITY = -5.0


class ActionDistribution(nn.Module, ABC):
    """Reads the actor's float32 output as a distribution over encoded actions."""

    output_size: int
    is_pathwise: bool  # whether gradients pass through a sample

    @abstractmethod
    def sample(self, output: th.Tensor) -> th.Tensor:
        """A random action."""

    @abstractmethod
    def get_mode(self, output: th.Tensor) -> th.Tensor:
        """The deterministic action."""

    @abstractmethod
    def compute_entropy(self, output: th.Tensor) -> th.Tensor:
        """The entropy, or an unbiased estimate of it."""

    @abstractmethod
    def compute_objective(self, output: th.Tensor, action: th.Tensor, advantage: th.Tensor) -> th.Tensor:
        """A quantity whose gradient estimates that of the expected advantage."""

    def compute_error(self, output: th.Tensor, action: th.Tensor) -> th.Tensor:
        """The loss of imitating ``action``."""
        return (self.get_mode(output) - action).square().sum(-1)

    def compute_rare_choice_penalty(self, output: th.Tensor) -> th.Tensor:
        """How far the choices' log-probabilities lie under ``MIN_LOG_PROBABILITY``. A continuous action has none."""
        return output.new_zeros(())


class MultiCategorical(ActionDistribution):
    """Independent categorical choices, trained by REINFORCE."""

    is_pathwise = False
    padding: th.Tensor

    def __init__(self, choices: tuple[int, ...]) -> None:
        super().__init__()
        absent = th.arange(max(choices)) >= th.tensor(choices)[:, None]
        self.register_buffer("padding", absent * -1e9, persistent=False)
        self.output_size = absent.numel()

    def sample(self, output: th.Tensor) -> th.Tensor:
        uniform = sample_uniform(output.shape, output.device).clamp_(min=1e-20)
        return self.get_mode(output.detach() - uniform.log_().neg_().log_())  # the Gumbel-max trick

    def get_mode(self, output: th.Tensor) -> th.Tensor:
        logits = self.to_logits(output)
        return th.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0).flatten(-2)

    def compute_entropy(self, output: th.Tensor) -> th.Tensor:
        log_probs = self.to_logits(output).log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum((-2, -1))

    def compute_objective(self, output: th.Tensor, action: th.Tensor, advantage: th.Tensor) -> th.Tensor:
        return (self.to_logits(output).log_softmax(-1).flatten(-2) * action).sum(-1) * advantage.detach()

    def compute_error(self, output: th.Tensor, action: th.Tensor) -> th.Tensor:
        return -self.compute_objective(output, action, output.new_ones(()))

    def compute_rare_choice_penalty(self, output: th.Tensor) -> th.Tensor:
        # REINFORCE and the entropy both lose their gradient on a choice that is never drawn. This does not.
        shortfall = (MIN_LOG_PROBABILITY - self.to_logits(output).log_softmax(-1)).relu()
        return (shortfall * (self.padding == 0)).sum((-2, -1))

    def vary_options(self, action: th.Tensor) -> th.Tensor:
        """(A, N, A): each of (N, A) actions with one choice set to one option, for every option."""
        options = th.eye(self.output_size, device=action.device)
        is_same_choice = options.unflatten(1, self.padding.shape).amax(2, keepdim=True).expand(-1, *self.padding.shape)
        return th.addcmul(options[:, None], action, 1 - is_same_choice.flatten(1)[:, None])

    def to_logits(self, output: th.Tensor) -> th.Tensor:
        """(..., choices, options), with the options that a choice lacks made impossible."""
        return output.unflatten(-1, self.padding.shape) + self.padding


class _Continuous(ActionDistribution):
    """A Gaussian brought into [-1, 1], trained by gradients through the dynamics."""

    is_pathwise = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.output_size = 2 * size

    @abstractmethod
    def _get_gaussian(self, output: th.Tensor) -> tuple[th.Tensor, th.Tensor]: ...

    def _sample_gaussian(self, output: th.Tensor) -> th.Tensor:
        mean, std = self._get_gaussian(output)
        return th.addcmul(mean, std, sample_normal(mean.shape, mean.device))

    def compute_entropy(self, output: th.Tensor) -> th.Tensor:
        return (self._get_gaussian(output)[1].log() + GAUSSIAN_ENTROPY).sum(-1)

    def compute_objective(self, output: th.Tensor, action: th.Tensor, advantage: th.Tensor) -> th.Tensor:
        return advantage


class ClippedGaussian(_Continuous):
    """A mean in [-1, 1] and a standard deviation in [0.1, 1]. The entropy is that before clipping."""

    def __init__(self, size: int, mean_limit: float) -> None:
        super().__init__(size)
        self.mean_limit = mean_limit

    def sample(self, output: th.Tensor) -> th.Tensor:
        action = self._sample_gaussian(output)
        return action / action.detach().abs().clamp_(min=1)  # clips, yet lets a gradient through

    def get_mode(self, output: th.Tensor) -> th.Tensor:
        return output.chunk(2, -1)[0].tanh()

    def compute_objective(self, output: th.Tensor, action: th.Tensor, advantage: th.Tensor) -> th.Tensor:
        # A saturated tanh has no gradient, so a mean learnt from an early, wrong model would never recover.
        return advantage - 0.05 * (output.chunk(2, -1)[0].abs() - self.mean_limit).relu().square().sum(-1)

    def _get_gaussian(self, output: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self.get_mode(output), 0.1 + 0.9 * output.chunk(2, -1)[1].sigmoid()


class SquashedGaussian(_Continuous):
    """The paper's tanh-Gaussian: its mean is limited to 5 and its standard deviation starts at 5."""

    def sample(self, output: th.Tensor) -> th.Tensor:
        return self._sample_gaussian(output).tanh()

    def get_mode(self, output: th.Tensor) -> th.Tensor:
        return self._get_gaussian(output)[0].tanh()

    def compute_entropy(self, output: th.Tensor) -> th.Tensor:
        raw = self._sample_gaussian(output)  # only tanh's log-determinant needs a sample
        return super().compute_entropy(output) + (2 * (math.log(2) - raw - F.softplus(-2 * raw))).sum(-1)

    def _get_gaussian(self, output: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        mean, std = output.chunk(2, -1)
        return 5 * (mean / 5).tanh(), F.softplus(std + math.log(math.expm1(5))) + 1e-4
