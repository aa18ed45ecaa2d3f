"""Keeping deterministic discrete actions out of cycles, such as walking into a wall or turning back and forth.

The most likely action is a function of what the agent sees, so once a frame recurs the cycle would never end. Each
completed cycle therefore lowers the logit of the action that continued it. A near tie is broken at once, while a
confident actor can still repeat an action along a corridor whose frames look alike.
"""

import torch as th

MAX_PERIOD = 8  # steps
PENALTY = 1.5  # an action's probability is divided by (1 + completed cycles) to this power


def get_history_size(action_size: int) -> int:
    """The numbers that are kept for each environment."""
    return MAX_PERIOD * (2 + action_size)


def compute_cycle_penalty(history: th.Tensor, signature: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The (N, A) penalty on each logit, and for each period the (N, MAX_PERIOD) steps for which it has held.

    :param history: (N, get_history_size(A)). For each earlier step, newest first: its frame's signature, how long the
        period that reaches back to it had held, and its one-hot action.
    :param signature: (N, 1), equal only for equal frames.
    """
    steps = history.unflatten(1, (MAX_PERIOD, -1))
    durations = (steps[..., 1] + 1) * ((steps[..., 0] - signature).abs() <= 1e-6 * signature.abs())
    cycle_counts = (durations / th.arange(1, MAX_PERIOD + 1, device=history.device)).ceil()
    return PENALTY * (cycle_counts[..., None] * steps[..., 2:]).amax(1).log1p(), durations


def update_history(history: th.Tensor, signature: th.Tensor, durations: th.Tensor, action: th.Tensor) -> th.Tensor:
    """``history`` after taking ``action`` in the frame with ``signature``."""
    steps = history.unflatten(1, (MAX_PERIOD, -1))[:, :-1]
    signatures, actions = th.cat([signature, steps[..., 0]], 1), th.cat([action[:, None], steps[..., 2:]], 1)
    return th.cat([signatures[..., None], durations[..., None], actions], 2).flatten(1)
