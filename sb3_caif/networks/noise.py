"""Random tensors from the generator that the calling thread has selected, or else from PyTorch's global one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch as th

_generator: ContextVar[th.Generator | None] = ContextVar("generator", default=None)


@contextmanager
def use_generator(generator: th.Generator) -> Iterator[None]:
    """A context in which this module's functions draw from ``generator``."""
    token = _generator.set(generator)
    try:
        yield
    finally:
        _generator.reset(token)


def sample_normal(shape: Sequence[int], device: th.device) -> th.Tensor:
    """Standard normal float32 values."""
    return th.randn(shape, device=device, generator=_generator.get())


def sample_uniform(shape: Sequence[int], device: th.device) -> th.Tensor:
    """Uniform float32 values in [0, 1)."""
    return th.rand(shape, device=device, generator=_generator.get())


def sample_indices(limit: int, shape: Sequence[int], device: th.device) -> th.Tensor:
    """Uniform integers in [0, limit)."""
    return th.randint(limit, shape, device=device, generator=_generator.get())
