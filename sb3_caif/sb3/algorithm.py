"""The SB3 behaviour that every algorithm here shares: construction, settings, the training loop and replay files."""

import itertools
import threading
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Self, cast

import numpy as np
import torch as th
from pydantic import Field
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import FloatSchedule, configure_logger
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize

from sb3_caif.data.goals import require_goal
from sb3_caif.data.replay import SequenceReplay
from sb3_caif.networks.precision import choose_device
from sb3_caif.sb3.checkpoint import SavableAlgorithm
from sb3_caif.sb3.environments import CollectionEnv, check_environment, get_camera_views, guard_environment
from sb3_caif.sb3.evaluation import add_goal_scoring
from sb3_caif.sb3.policy import RecurrentPolicy
from sb3_caif.sb3.progress import DescribedProgressBar
from sb3_caif.settings import Count, Size, Weight, check_settings, check_value
from sb3_caif.storage.archive import File
from sb3_caif.storage.replay_file import count_saved_rows, load_replay, save_replay

Seed = Annotated[int, Field(strict=True, ge=0, lt=2**32)] | None


def parse_train_freq(value: Any, n_envs: int = 1) -> TrainFreq:
    """Any of SB3's forms of ``train_freq``, or the list that YAML and JSON make of its tuple."""
    count, unit = value if isinstance(value, list | tuple) and len(value) == 2 else (value, "step")
    if unit not in ("step", "episode", *TrainFrequencyUnit):
        raise ValueError(f"The unit of train_freq must be 'step' or 'episode', but it is {unit!r}.")
    frequency = TrainFreq(check_value("train_freq", count, Size), TrainFrequencyUnit(unit))
    if n_envs > 1 and frequency.unit == TrainFrequencyUnit.EPISODE:
        raise ValueError(f"train_freq in episodes needs a single environment, and there are {n_envs}.")
    return frequency


class Algorithm(SavableAlgorithm):
    """Alternates between collecting and updating. A subclass says how to act, what to store and how to train."""

    replay_buffer: SequenceReplay  # type: ignore[assignment]
    train_freq: Any  # as the user gave it, then a TrainFreq
    _settings_type: Any

    def __init__(
        self,
        policy: str | type[RecurrentPolicy],
        env: GymEnv | str | None,
        *,
        policy_kwargs: Any = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        policy_class = self.policy_aliases.get(policy) if isinstance(policy, str) else policy
        if not (isinstance(policy_class, type) and issubclass(policy_class, tuple(self.policy_aliases.values()))):
            raise ValueError(f"policy must be one of {list(self.policy_aliases)} or a subclass of one, not {policy!r}.")
        super().__init__(
            policy_class,  # SB3 refuses "CnnPolicy" and "MlpPolicy" by name for Dict observations
            cast(GymEnv, env),
            0.0,  # set with the other settings, once the spaces are known
            policy_kwargs=check_value("policy_kwargs", policy_kwargs or {}, dict[str, Any]),
            stats_window_size=check_value("stats_window_size", stats_window_size, Size),
            tensorboard_log=tensorboard_log,
            verbose=check_value("verbose", int(verbose) if isinstance(verbose, bool) else verbose, Count),
            seed=check_value("seed", seed, Seed),
            device=choose_device(device),
            support_multi_env=True,
            sde_support=False,
        )
        self._given = {
            name: value for name, value in settings.items() if value is not None or name not in self.rate_names
        }
        self._rng, self._weights_lock = np.random.default_rng(), threading.RLock()
        self._update_credit, self._pending_step_count, self.n_envs = 0.0, 0, self.env.num_envs if self.env else 1
        self._has_whole_replay = True  # False for a loaded agent, until its replay is loaded too
        self._checked_settings: tuple[Any, Any] = ({}, None)
        self._collection_env: CollectionEnv | None = None
        if _init_setup_model:
            if env is None:
                raise ValueError("A new agent needs an environment. Without one, call load() or from_dataset().")
            self._setup_model()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return SavableAlgorithm._wrap_env(guard_environment(env), verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        policy_class = cast(type[RecurrentPolicy], self.policy_class)
        architecture = policy_class.resolve_architecture(self.complete_policy_kwargs(self.policy_kwargs))
        check_environment(self.env)
        super().set_random_seed(self.seed)
        options = architecture | {"views": get_camera_views(self.env)}
        self._set_policy(
            policy_class(self.observation_space, self.action_space, policy_class._dummy_schedule, **options), {}
        )
        if self.env is not None:
            self._attach_env(self.env)
        self._seed_generators(self.seed)

    @classmethod
    def complete_policy_kwargs(cls, given: dict[str, Any]) -> dict[str, Any]:
        """``given``, with the keys that this class fixes."""
        return given

    def _get_defaults(self) -> dict[str, Any]:
        """A value for each setting. Sets ``_settings_type``, and refuses given keywords that do not apply."""
        raise NotImplementedError

    def _set_policy(self, policy: Any, saved_settings: dict[str, Any]) -> None:
        self.policy = policy.to(self.device)
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        defaults = self._get_defaults()
        vars(self).update(
            defaults | {name: saved_settings[name] for name in defaults.keys() & saved_settings} | self._given
        )
        vars(self).update(self._get_settings())
        self.train_freq = parse_train_freq(self.train_freq)
        self._setup_lr_schedule()
        self._has_whole_replay = not saved_settings
        self.replay_buffer = self._make_replay()

    def _set_replay(self, replay: SequenceReplay) -> None:
        self.replay_buffer = replay

    def _get_settings(self) -> Any:
        """The attributes as they are now, checked: a callback may have changed them."""
        values = {name: vars(self)[name] for name in self._settings_type.__optional_keys__}
        if any(value is not self._checked_settings[0].get(name, ...) for name, value in values.items()):
            settings = check_settings(self._settings_type, values)
            self._configure_acting(settings)
            self._checked_settings = values, settings
        return self._checked_settings[1]

    def _configure_acting(self, settings: Any) -> None:
        """Give the policy the settings that its actions depend on."""
        self.policy.restore_acting(settings)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose an action for one observation or a batch.

        :param state: What the previous call returned, or None at the start of an episode.
        :param episode_start: Which environments have just been reset.
        :param deterministic: Take the most likely belief and action instead of sampling them.
        :return: The action, and the state to pass to the next call.
        """
        with self._weights_lock:
            self._get_settings()  # applies any that have been changed
            return self.policy.predict(observation, state, episode_start, deterministic)

    def _describe_keywords(self) -> dict[str, Any]:
        count, unit = parse_train_freq(self.train_freq)
        overrides = {"buffer_size": self.replay_buffer.capacity, "train_freq": [count, unit.value]}
        return super()._describe_keywords() | overrides

    def _get_extra_columns(self) -> Mapping[str, tuple[int, ...]]:
        """See :class:`~sb3_caif.data.replay.SequenceReplay`."""
        return {}

    def _make_replay(self) -> SequenceReplay:
        layout = {key: (sensor.shape, sensor.dtype) for key, sensor in self.policy.observations.sensors.items()}
        capacity = self._get_settings()["buffer_size"]
        return SequenceReplay(capacity, layout, self.policy.actions.size, self._get_extra_columns())

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = FloatSchedule(self._get_settings()["learning_rate"])

    def _get_rates(self, at_start: bool = False) -> dict[str, float]:
        """Each learning rate at this point of the run, or at its start."""
        progress = 1.0 if at_start else max(self._current_progress_remaining, 0.0)  # the last rollout can overshoot
        rates = {name: self._get_settings()[name] for name in self.rate_names}
        return {
            name: check_value(name, rate(progress), Weight) if callable(rate) else rate for name, rate in rates.items()
        }

    def _record_terms(self, terms: dict[str, float], rates: dict[str, float]) -> None:
        if not hasattr(self, "_logger"):  # learn() has not run
            self._logger = Logger(None, [])
        progress = {f"train/{name}": value for name, value in (rates | {"n_updates": self._n_updates}).items()}
        for name, value in (terms | progress).items():
            self.logger.record(name, value)

    def _configure_logger(self, tb_log_name: str, reset_num_timesteps: bool) -> None:
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)

    def set_random_seed(self, seed: int | None = None) -> None:
        if (seed := check_value("seed", seed, Seed)) is not None:
            super().set_random_seed(seed)
            self._seed_generators(seed)

    def _seed_generators(self, seed: int | None) -> None:
        self._rng.bit_generator.state = np.random.PCG64(seed).state
        if seed is not None and self.env is not None:
            self.env.seed(seed)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Train on another environment with the same spaces, and any number of copies.

        :param force_reset: Has no effect: the environment is always reset before learning.
        """
        self._attach_env(env)

    def _attach_env(self, env: GymEnv) -> None:
        env = self._wrap_env(env, self.verbose)
        check_environment(env)
        if self.policy.observations.goal_keys:
            require_goal(env.observation_space)
        ignored_keys = self.policy.check_observation_space(env.observation_space)
        self._check_action_space(env.action_space)
        self.policy.observations.adopt_views(get_camera_views(env), env.observation_space)
        if ignored_keys:
            warnings.warn(f"These keys of the observation are ignored: {ignored_keys}.", stacklevel=4)
        self.env, self.n_envs, self.observation_space = env, env.num_envs, env.observation_space
        self._raw_space = env.venv.observation_space if isinstance(env, VecTransposeImage) else env.observation_space
        self._vec_normalize_env, self._last_obs = unwrap_vec_normalize(env), None

    def _check_action_space(self, space: Any) -> None:
        if space != self.action_space:
            raise ValueError(
                f"Action spaces do not match: the agent has {self.action_space}, and the environment {space}."
            )

    def learn(
        self,
        total_timesteps: float,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Collect ``total_timesteps`` steps, warm-up included, and train on them. The arguments are SB3's."""
        if self.env is None:
            raise ValueError("This agent has no environment: pass one to load(), or call set_env().")
        check_environment(self.env)
        step_count = int(check_value("total_timesteps", total_timesteps, Weight))
        self._check_memory(step_count)
        if self._collection_env is None or self._collection_env.venv is not self.env:
            self._collection_env, self._last_obs = CollectionEnv(self.env), None
        if self._collection_env.was_used_elsewhere() or not self._is_recorded(self._last_obs):
            self._last_obs = None
        with self._collection_env.guard():
            name = tb_log_name or type(self).__name__
            total_timesteps, callback = self._setup_learn(step_count, callback, reset_num_timesteps, name, progress_bar)
        if not self.policy.reads_rewards:
            add_goal_scoring(callback)

        update_count = self._n_updates
        callback.on_training_start(locals(), globals())
        try:
            with th.enable_grad():  # restores the mode, also if Ctrl-C lands between entering no_grad and its block
                if self._collect_and_train(self._collection_env, total_timesteps, callback, log_interval):
                    self._warn_if_untrained(update_count)
        finally:
            callback.on_training_end()  # also after Ctrl-C, or a live progress bar would block the next one
        return self

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback)
        return (
            super()._init_callback([callback, DescribedProgressBar(self._describe_progress)])
            if progress_bar
            else callback
        )

    def _describe_progress(self) -> str:
        """The text in front of the progress bar."""
        return ""

    def _collect_and_train(
        self, env: CollectionEnv, total_timesteps: int, callback: BaseCallback, log_interval: int | None
    ) -> bool:
        """Returns False if a callback stopped the run. A rollout that is cut short is completed by the next run."""
        for rollout_index in itertools.count(1):
            if (remaining_count := total_timesteps - self.num_timesteps) <= 0:
                break
            if rollout_index.bit_count() == 1:
                self._check_memory(remaining_count)
            count, unit = parse_train_freq(self.train_freq, self.n_envs)
            counts_steps = unit == TrainFrequencyUnit.STEP
            due_count = max(1, min(count - self._pending_step_count // self.n_envs, -(-remaining_count // self.n_envs)))
            frequency, replay = (
                TrainFreq(due_count if counts_steps else count, unit),
                cast(ReplayBuffer, self.replay_buffer),
            )
            rollout = self.collect_rollouts(env, callback, frequency, replay, log_interval=log_interval)
            self._pending_step_count += rollout.episode_timesteps
            if not rollout.continue_training:
                return False
            if not counts_steps or self._pending_step_count >= count * self.n_envs:
                new_step_count, self._pending_step_count = self._pending_step_count, 0
                if update_count := self._count_due_updates(new_step_count):
                    self._request_updates(update_count)
        return True

    def _request_updates(self, update_count: int) -> None:
        self.train(update_count, self.batch_size)

    def _get_last_observation(self) -> Any:
        """What to act on. If a callback has used the training environment, a new episode begins."""
        if self._collection_env is not None and self._collection_env.was_used_elsewhere():
            self._last_obs = self._collection_env.reset()  # type: ignore[assignment]
        return self._last_obs

    def _check_memory(self, step_count: int) -> None:
        self.replay_buffer.check_memory(step_count)

    def _is_recorded(self, observation: Any) -> bool:
        """Whether the last step was stored in full and ended on this very object."""
        raise NotImplementedError

    def _warn_if_untrained(self, initial_update_count: int) -> None:
        """Called when a run has collected all its steps."""

    def _count_due_updates(self, new_step_count: int) -> int:
        """How many updates to do now that ``new_step_count`` more steps have been collected."""
        update_count, self._update_credit = divmod(
            self._update_credit + new_step_count * self._get_settings()["updates_per_step"], 1
        )
        return int(update_count)

    def save_replay_buffer(self, path: File) -> None:
        """Save replay as a zip of arrays, whatever the suffix. A failed save leaves the old file intact."""
        size = self.replay_buffer.size()
        if not (size and self._has_whole_replay) and (saved_count := count_saved_rows(path)) > size:
            raise FileExistsError(
                f"{path} holds {saved_count} observations that this agent has not loaded, and it has only {size}. "
                "Call load_replay_buffer() before learning, or save under another name."
            )
        save_replay(self.replay_buffer, path, self.policy.describe_spaces())

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Replace replay with a saved one, from any number of environments.

        :param truncate_last_traj: Has no effect: new steps always begin a new sequence.
        """
        replay = self._make_replay()
        load_replay(replay, path, self.policy.describe_spaces(), self.policy.observations)
        self._set_replay(replay)
        self._has_whole_replay = True
