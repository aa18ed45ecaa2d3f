"""Replaying a fixed-shape step as one CUDA graph, in place of thousands of kernel launches."""

from collections.abc import Callable

import torch as th
from torch.utils._pytree import tree_leaves, tree_map

from sb3_caif.data.sampling import Batch

EAGER_STEPS = 3  # they create the optimiser's state and the libraries' workspaces, which a capture cannot


class CapturedStep:
    """Calls ``step`` eagerly a few times, then captures and replays it. Every call is one real step.

    ``step`` must keep its shapes, read no tensor on the host, and change state only in place.
    """

    def __init__(self, step: Callable[[Batch], dict[str, th.Tensor]], generator: th.Generator) -> None:
        self.step, self.generator, self.device = step, generator, generator.device
        self._stream = th.cuda.Stream(self.device)
        self._call_count = 0
        self._graph: th.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> dict[str, th.Tensor]:
        """The returned tensors are overwritten by the next call."""
        with th.cuda.device(self.device):
            self._call_count += 1
            if self._call_count <= EAGER_STEPS:
                self._stream.wait_stream(th.cuda.current_stream())
                with th.cuda.stream(self._stream):
                    outputs = self.step(batch)
                th.cuda.current_stream().wait_stream(self._stream)
                return outputs
            if self._graph is None:
                self._inputs = tree_map(th.clone, batch)
                graph = th.cuda.CUDAGraph()
                graph.register_generator_state(self.generator)
                with th.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                    self._outputs = self.step(self._inputs)
                self._graph = graph
            for static, part in zip(tree_leaves(self._inputs), tree_leaves(batch), strict=True):
                static.copy_(part, non_blocking=True)
            self._graph.replay()
            return self._outputs
