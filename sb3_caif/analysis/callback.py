"""The probes' figures in TensorBoard."""

from typing import cast

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat

from sb3_caif.agents.base import WorldModelAlgorithm
from sb3_caif.analysis.episodes import get_latest_episode
from sb3_caif.analysis.figures import plot_imagination, plot_matches, plot_utility
from sb3_caif.analysis.probes import best_matches, imagine, utility_of_episode
from sb3_caif.settings import Size, check_value

CONTEXT_STEPS = 4  # frames that the agent is shown before it has to imagine


class InspectionCallback(BaseCallback):
    """Logs ``inspect/utility``, ``inspect/imagination`` and ``inspect/best_matches``, from replay's latest episode.

    It needs no environment, and the agent trains exactly as it would without it.

    :param every: Steps between inspections. They begin when the warm-up ends.
    """

    def __init__(self, every: int = 2000) -> None:
        super().__init__()
        self.every = check_value("every", every, Size)

    def _on_training_start(self) -> None:
        outputs = [output for output in self.logger.output_formats if isinstance(output, TensorBoardOutputFormat)]
        if not outputs:
            raise ValueError("InspectionCallback writes to TensorBoard: give the agent tensorboard_log='runs'.")
        if not isinstance(self.model, WorldModelAlgorithm):
            raise TypeError(f"Only the four world-model agents can be inspected, not a {type(self.model).__name__}.")
        self._writer, self._last = outputs[0].writer, self.model.num_timesteps

    def _on_step(self) -> bool:
        model = cast(WorldModelAlgorithm, self.model)
        if self.num_timesteps - self._last >= self.every and model._n_updates and model.replay_buffer.steps:
            self._last, episode = self.num_timesteps, get_latest_episode(model)
            figures = {
                "utility": plot_utility(utility_of_episode(model, episode)),
                "imagination": plot_imagination(imagine(model, episode, min(CONTEXT_STEPS, len(episode.actions) // 3))),
                "best_matches": plot_matches(best_matches(model, episode.goal)),
            }
            for name, figure in figures.items():
                self._writer.add_figure(f"inspect/{name}", figure, self.num_timesteps, close=False)
            self._writer.flush()
        return True
