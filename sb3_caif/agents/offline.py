"""What the world-model agents do with recordings."""

from collections.abc import Sequence
from typing import Any, Self

from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from tqdm.auto import tqdm

from sb3_caif.agents.base import WorldModelAlgorithm
from sb3_caif.data.datasets import Dataset, add_goal_keys, contains_actions, open_dataset, write_minari_dataset
from sb3_caif.data.episodes import PackedEpisode, add_episodes, count_observations, iterate_episodes, pack_episodes
from sb3_caif.settings import Count, check_value

LOG_INTERVAL = 50  # updates
INITIAL_UPDATE_RANGE = (500, 2000)  # on recordings, before an untrained agent first acts


class OfflineAlgorithm(WorldModelAlgorithm):
    """Adds datasets, and learning without an environment."""

    @classmethod
    def from_dataset(
        cls,
        policy: Any,
        data: Any,
        *,
        goal_keys: str | Sequence[str] | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        progress_bar: bool = False,
        **keywords: Any,
    ) -> Self:
        """Build an agent whose replay holds ``data``, with no environment. Then call ``learn_offline``.

        :param policy: As for the constructor.
        :param data: A Minari dataset or id, a LeRobot v3 directory, or episodes as dicts of arrays.
        :param goal_keys: The keys that later goals will be for. By default the data's own, or else every camera.
        :param observation_space: By default, the data's.
        :param action_space: By default, the one that the data declares, or else the range of its actions.
        :param keywords: The constructor's. ``buffer_size`` grows to hold the data, unless it is given. With ``env``,
            the agent has its spaces, and the data get its wrapper's ``crop`` and ``size``.
        """
        dataset, env = open_dataset(data), keywords.pop("env", None)
        model = cls(policy, env, **keywords, _init_setup_model=False)
        if env is None:
            space = observation_space or dataset.get_observation_space()
            needs_goal = cls.fixed_architecture["utility"] != ("reward",) or goal_keys is not None
            model.observation_space = add_goal_keys(space, goal_keys) if needs_goal else space
            model.action_space = action_space or dataset.get_action_space()
            model._has_inferred_actions = action_space is None
        elif not (goal_keys is observation_space is action_space is None):
            raise ValueError("With env, leave out goal_keys, observation_space and action_space: it determines them.")
        model._setup_model()
        episodes = model._pack_episodes(dataset, progress_bar)
        if "buffer_size" not in keywords:
            model.buffer_size += count_observations(episodes)
            model._set_replay(model._make_replay())
        add_episodes(episodes, model.replay_buffer)
        return model

    def add_episodes(self, data: Any, progress_bar: bool = False) -> Self:
        """Add recordings to replay: all of them, or none if one is invalid. They end the random warm-up.

        :param data: As for ``from_dataset``, in the agent's own spaces.
        """
        add_episodes(self._pack_episodes(open_dataset(data), progress_bar), self.replay_buffer)
        return self

    def _pack_episodes(self, dataset: Dataset, progress_bar: bool) -> list[PackedEpisode]:
        recordings = tqdm(dataset.recordings, "Reading", unit="episode", disable=not progress_bar)
        return pack_episodes(recordings, self.policy.observations, self.policy.actions, self.replay_buffer)

    def learn_offline(self, gradient_steps: int, progress_bar: bool = False, tb_log_name: str | None = None) -> Self:
        """Train on replay alone. A learning-rate schedule runs over these ``gradient_steps``."""
        total = check_value("gradient_steps", gradient_steps, Count)
        self.replay_buffer.require_steps()
        self._configure_logger(tb_log_name or type(self).__name__, reset_num_timesteps=not self._n_updates)
        with tqdm(total=total, unit="update", disable=not progress_bar) as bar:
            for done_count in range(0, total, LOG_INTERVAL):
                self._current_progress_remaining = 1 - done_count / total
                self.train(count := min(LOG_INTERVAL, total - done_count))
                bar.set_postfix(free_energy=self.logger.name_to_value.get("past/free_energy"), refresh=False)
                bar.update(count)
                self.logger.dump(self.num_timesteps or self._n_updates)
        return self

    def export_replay(self, dataset_id: str, **metadata: Any) -> Any:
        """Write replay as a Minari dataset, with frames as replay holds them, and return it.

        :param dataset_id: Such as ``"robot/play-v0"``.
        :param metadata: Keywords of ``minari.create_dataset_from_buffers``, such as ``author``.
        """
        with self.replay_buffer.lock:
            self.replay_buffer.require_steps()
            episodes = iterate_episodes(self.replay_buffer, self.policy.observations, self.policy.actions)
            return write_minari_dataset(dataset_id, episodes, self.action_space, **metadata)

    def _check_action_space(self, space: Any) -> None:
        if not self._has_inferred_actions:
            super()._check_action_space(space)
        elif not contains_actions(space, self.action_space):
            raise ValueError(
                f"Action spaces do not match: the environment's {space} does not contain {self.action_space}, which "
                "was inferred from the data. Pass action_space or env to from_dataset."
            )

    def _is_replay_ready(self) -> bool:
        return self.replay_buffer.has_recordings or super()._is_replay_ready()

    def _setup_learn(self, *arguments: Any, **keywords: Any) -> tuple[int, BaseCallback]:
        """The first updates on recordings come before the reset, so that the first action sees a current frame."""
        settings, (minimum, maximum) = self._get_settings(), INITIAL_UPDATE_RANGE
        if self.replay_buffer.has_recordings and not self._n_updates and settings["gradient_steps"] != 0:
            self.train(min(max(round(self.replay_buffer.steps * settings["updates_per_step"]), minimum), maximum))
        return super()._setup_learn(*arguments, **keywords)
