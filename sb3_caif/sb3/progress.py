"""A progress bar that shows learning, for users who have no reward to watch."""

from collections.abc import Callable

from stable_baselines3.common.callbacks import ProgressBarCallback

REFRESH_STEPS = 50


class DescribedProgressBar(ProgressBarCallback):
    """SB3's progress bar, with the text that ``describe`` returns in front."""

    def __init__(self, describe: Callable[[], str]) -> None:
        super().__init__()
        self.describe = describe

    def _on_step(self) -> bool:
        if self.n_calls % REFRESH_STEPS == 1:
            self.pbar.set_description_str(self.describe(), refresh=False)
        return super()._on_step()
