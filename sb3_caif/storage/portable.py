"""Spaces and schedules as plain JSON values, so that saved files need no pickle."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

SCHEDULE_POINTS = 1001
MAX_SPACE_SIZE = 2**26  # numbers in an observation; a 4K colour frame and its goal have 5e7


def describe_space(space: spaces.Space) -> dict[str, Any]:
    """The JSON form of a space."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {key: describe_space(part) for key, part in space.items()}}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Box):
        low, high = ((b.flat[0] if (b == b.flat[0]).all() else b).tolist() for b in (space.low, space.high))
        return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": dtype}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    raise ValueError(f"The space {space} cannot be saved.")


def build_space(description: dict[str, Any]) -> spaces.Space:
    """The inverse of ``describe_space``. It refuses an absurd size before allocating the bounds."""
    try:
        if (size := _count_elements(description)) > MAX_SPACE_SIZE:
            raise ValueError(f"it declares {size} numbers, and the limit is {MAX_SPACE_SIZE}")
        return _build_space(description)
    except (ValueError, TypeError, KeyError, AttributeError, AssertionError) as error:
        raise ValueError(f"The file is damaged: a space is invalid: {error}") from error


def _count_elements(description: dict[str, Any]) -> int:
    if description["type"] == "Dict":
        return sum(map(_count_elements, description["spaces"].values()))
    if "nvec" in description:
        return np.size(description["nvec"]) * int(np.max(description["nvec"]))
    return abs(math.prod(np.ravel(description.get("shape", description.get("n", 0))).astype(int).tolist()))


def _build_space(description: dict[str, Any]) -> spaces.Space:
    fields = dict(description)
    kind = fields.pop("type")
    if kind == "Dict":
        return spaces.Dict({key: _build_space(part) for key, part in fields["spaces"].items()})
    if kind == "Box":
        low, high = (np.full(fields["shape"], fields[bound], fields["dtype"]) for bound in ("low", "high"))
        return spaces.Box(low, high, dtype=fields["dtype"])
    discrete = {"Discrete": spaces.Discrete, "MultiDiscrete": spaces.MultiDiscrete, "MultiBinary": spaces.MultiBinary}
    return discrete[kind](**fields)


def describe_schedule(schedule: float | Callable[[float], float]) -> float | list[float]:
    """A constant, or the schedule's values at evenly spaced amounts of progress remaining."""
    if not callable(schedule):
        return float(schedule)
    values = [float(schedule(progress)) for progress in np.linspace(0, 1, SCHEDULE_POINTS).tolist()]
    return values if len(set(values)) > 1 else values[0]


def build_schedule(description: float | list[float]) -> float | Callable[[float], float]:
    """The inverse of ``describe_schedule``, interpolating between its points."""
    if not isinstance(description, list):
        return description
    points, values = np.linspace(0, 1, len(description)), np.array(description)
    return lambda progress: float(np.interp(progress, points, values))
