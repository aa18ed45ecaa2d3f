"""Matplotlib figures of what the probes return. Save one with ``figure.savefig(path)``."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_caif.analysis.probes import Imagination, Matches

TILE = 1.1  # inches


def plot_utility(utilities: np.ndarray) -> Figure:
    """The utility over an episode. It should rise as the agent nears its goal."""
    figure = Figure((6, 2.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(utilities, marker="." if len(utilities) < 50 else None)
    axes.set(xlabel="step", ylabel="utility")
    return figure


def plot_imagination(imagination: Imagination) -> Figure:
    """What happened, above what the agent imagined."""
    steps = len(imagination.real)
    figure = Figure((TILE * steps + 0.3, 2 * TILE + 0.3), layout="constrained")
    grid = figure.subplots(2, steps, squeeze=False, sharey=True)
    for row, (name, frames) in zip(grid, imagination._asdict().items(), strict=True):
        row[0].set_ylabel(name)
        for step, (axes, frame) in enumerate(zip(row, frames, strict=True)):
            _draw(axes, frame, (f"+{step}" if step else "last seen") if name == "real" else "")
    return figure


def plot_matches(matches: Matches) -> Figure:
    """The goal, then the seen frames that match it best, each under its utility."""
    tiles = [(frame, f"{utility:.3g}") for frame, utility in zip(matches.frames, matches.utilities, strict=True)]
    if matches.goal is not None:
        tiles.insert(0, (matches.goal, f"goal: {matches.goal_utility:.3g}"))
    figure = Figure((TILE * len(tiles), TILE + 0.3), layout="constrained")
    for axes, tile in zip(figure.subplots(1, len(tiles), squeeze=False, sharey=True)[0], tiles, strict=True):
        _draw(axes, *tile)
    return figure


def _draw(axes: Axes, frame: np.ndarray, title: str) -> None:
    if frame.ndim == 1:
        axes.bar(np.arange(len(frame)), frame)
    else:
        axes.imshow(frame if frame.shape[-1] == 3 else frame.mean(-1), cmap="gray", vmin=0, vmax=255)
        axes.set_yticks([])
    axes.set_xticks([])
    axes.set_title(title, fontsize=8)
