"""Adam, with Muon (Jordan et al., 2024) for chosen weight matrices."""

from collections.abc import Sequence
from typing import Any

import torch as th

RATE_FACTOR = 8.0  # of Muon's learning rate over its group's
MOMENTUM = 0.9
ITERATION_COUNT = 4
COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of the Newton-Schulz polynomial


def orthogonalise(matrix: th.Tensor) -> th.Tensor:
    """``matrix`` with its singular values brought near 1."""
    is_tall = len(matrix) > matrix.shape[1]
    wide, (linear, cubic, quintic) = matrix.T if is_tall else matrix, COEFFICIENTS
    wide = wide / (th.linalg.vector_norm(wide) + 1e-12)
    for _ in range(ITERATION_COUNT):
        gram = wide @ wide.T
        wide = th.addmm(wide, th.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide


class MuonAdam(th.optim.Adam):
    """Steps ``matrices`` along their orthogonalised momentum, which fits small networks in far fewer updates.

    ``torch.optim.Muon`` computes in bfloat16, which most CPUs emulate, and cannot skip a step on ``found_inf``.
    """

    def __init__(self, groups: list[dict[str, Any]], matrices: Sequence[th.Tensor]) -> None:
        super().__init__(groups, betas=(0.9, 0.99), fused=True)
        self._matrix_ids = {id(matrix) for matrix in matrices}

    @th.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        is_finite = vars(self)["found_inf"] == 0
        for group in self.param_groups:
            for weight in group["params"]:
                if id(weight) in self._matrix_ids and weight.grad is not None:
                    state = self.state[weight]
                    if not state:  # in Adam's names, which its load_state_dict expects
                        state.update(step=weight.new_zeros(()), exp_avg=th.zeros_like(weight))
                    gradient, weight.grad = weight.grad.where(is_finite, state["exp_avg"]), None
                    momentum = state["exp_avg"].lerp_(gradient, 1 - MOMENTUM)
                    weight.addcmul_(
                        orthogonalise(gradient.lerp(momentum, MOMENTUM)), is_finite * group["lr"], value=-RATE_FACTOR
                    )
        super().step()
