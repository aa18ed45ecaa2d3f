"""Looking inside a world-model agent: its utility, its imagination, and what it has seen of its goal."""

from sb3_caif.analysis.callback import InspectionCallback
from sb3_caif.analysis.episodes import Episode, record_episode, save_gif
from sb3_caif.analysis.figures import plot_imagination, plot_matches, plot_utility
from sb3_caif.analysis.probes import (
    Imagination,
    Matches,
    best_matches,
    imagine,
    imagine_pursuit,
    utility_of_episode,
    utility_of_frames,
)

__all__ = [
    "Episode",
    "Imagination",
    "InspectionCallback",
    "Matches",
    "best_matches",
    "imagine",
    "imagine_pursuit",
    "plot_imagination",
    "plot_matches",
    "plot_utility",
    "record_episode",
    "save_gif",
    "utility_of_episode",
    "utility_of_frames",
]
