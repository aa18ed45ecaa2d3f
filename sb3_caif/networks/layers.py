"""Dense stacks."""

from dataclasses import dataclass

import torch as th
from torch import nn

ACTIVATIONS = {"silu": nn.SiLU, "elu": nn.ELU, "relu": nn.ReLU}


class Stack(nn.Sequential):
    """Calls its layers without ``Module.__call__``, whose hook checks cost as much as these small layers."""

    def forward(self, input: th.Tensor) -> th.Tensor:
        for layer in self:
            input = layer.forward(input)
        return input


@dataclass(frozen=True)
class Layers:
    """Builds dense stacks in one style."""

    width: int
    activation: str
    layer_norm: bool

    def build_stack(self, input_size: int, layer_count: int, output_size: int | None = None) -> nn.Sequential:
        """``layer_count`` activated layers, then a linear one of size ``output_size`` if that is given."""
        modules: list[nn.Module] = []
        for _ in range(layer_count):
            modules.append(nn.Linear(input_size, self.width))
            if self.layer_norm:
                modules.append(nn.LayerNorm(self.width))
            modules.append(ACTIVATIONS[self.activation]())
            input_size = self.width
        if output_size is not None:
            modules.append(nn.Linear(input_size, output_size))
        return Stack(*modules)


def gather_rows(table: th.Tensor, index: th.Tensor) -> th.Tensor:
    """``table[index]`` in float32 for a (U, ...) table, with a faster and deterministic backward pass."""
    return table.float().index_select(0, index.flatten()).unflatten(0, index.shape)


def get_hidden_weights(stack: nn.Sequential) -> list[th.Tensor]:
    """The weight matrices of every linear layer but the last."""
    return [layer.weight for layer in list(stack)[:-1] if isinstance(layer, nn.Linear)]


def initialise_hidden_layers(stack: nn.Sequential) -> None:
    """Keep the variance from layer to layer, which PyTorch's default leaves to a LayerNorm."""
    for weight in get_hidden_weights(stack):
        nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
