"""The algorithm that every world-model agent shares: its constructor, its collector and its learner."""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Unpack, cast

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_caif.agents.export import export_agent, make_example
from sb3_caif.agents.policy import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_caif.data.goals import HAS_GOAL, OBSERVATION
from sb3_caif.data.replay import SequenceReplay
from sb3_caif.models.agent import Arrival
from sb3_caif.models.learner import Learner, compute_annealing_factor
from sb3_caif.models.rssm.config import RssmArchitecture, RssmSettings
from sb3_caif.sb3.algorithm import Algorithm
from sb3_caif.sb3.background import BackgroundTrainer
from sb3_caif.sb3.collector import Collector
from sb3_caif.sb3.environments import CollectionEnv
from sb3_caif.settings import check_names, get_defaults, get_keywords


class WorldModelAlgorithm(Algorithm):
    """Learns a world model from replayed sequences, and an actor and a critic inside that model."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        policy.__name__: policy for policy in (CnnPolicy, MlpPolicy, MultiInputPolicy)
    }
    rate_names = ("learning_rate", "behaviour_learning_rate")
    # The keys of policy_kwargs that make this class the agent that it is, with the values allowed.
    fixed_architecture: ClassVar[dict[str, tuple[str, ...]]]

    policy: MultiInputPolicy
    _background: BackgroundTrainer | None = None

    def __init__(
        self,
        policy: str | type[MultiInputPolicy],
        env: GymEnv | str | None,
        *,
        policy_kwargs: RssmArchitecture | dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **settings: Unpack[RssmSettings],
    ) -> None:
        """
        :param policy: ``"CnnPolicy"`` for images, ``"MlpPolicy"`` for vectors or ``"MultiInputPolicy"`` for any mix.
        :param env: An environment, vectorised or not, or its id. Unless the agent learns from rewards, it must be a
            GoalEnv or have a goal wrapper, whose goal may be ``None``.
        :param policy_kwargs: The choice of world model, and the sizes of its networks.
        :param stats_window_size: How many episodes the logged means cover.
        :param tensorboard_log: The directory for TensorBoard logs.
        :param verbose: 0 for silence, 1 for progress tables.
        :param seed: Seeds the networks, the sampling and the environment.
        :param device: ``"auto"`` is the CPU; ask for ``"cuda"`` to use a GPU.
        """
        logs = {"stats_window_size": stats_window_size, "tensorboard_log": tensorboard_log, "verbose": verbose}
        others: dict[str, Any] = {
            "seed": seed,
            "device": device,
            "_init_setup_model": _init_setup_model,
            **logs,
            **settings,
        }
        super().__init__(policy, env, policy_kwargs=policy_kwargs, **others)

    @classmethod
    def complete_policy_kwargs(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key, allowed in cls.fixed_architecture.items():
            if given.get(key, allowed[0]) not in allowed:
                raise ValueError(f"{cls.__name__}'s {key} must be one of {allowed}, but it is {given[key]!r}.")
        has_one_model = "world_model" in cls.fixed_architecture
        return {key: allowed[0] for key, allowed in cls.fixed_architecture.items() if has_one_model} | given

    def _get_defaults(self) -> dict[str, Any]:
        world = self.policy.agent.world
        self._settings_type = world.settings_type
        keywords = get_keywords(RssmSettings) | get_keywords(world.settings_type)
        check_names(self._given, keywords, world.get_parts(world.architecture))
        return get_defaults(world.settings_type, not self.policy.actions.choices) | world.get_defaults()

    def _get_settings(self) -> Any:
        settings = super()._get_settings()
        if settings["cuda_graph"] and self.device.type != "cuda":
            raise ValueError(f"cuda_graph=True needs device='cuda', but the device is '{self.device}'.")
        return settings

    def _configure_acting(self, settings: Any) -> None:
        agent = self.policy.agent
        for one in (agent, *([self._background.snapshot] if self._background else [])):
            one.configure(settings | {"offset_rate": agent.settings["offset_rate"]})  # that one sizes the state

    def _get_extra_columns(self) -> Mapping[str, tuple[int, ...]]:
        return {"reward": ()} if self.policy.reads_rewards else {}

    def _set_policy(self, policy: Any, saved_settings: dict[str, Any]) -> None:
        super()._set_policy(policy, saved_settings)
        settings, agent = self._get_settings(), self.policy.agent
        policy.curious &= settings["curious_fraction"] > 0
        agent.configure(settings)
        self._learner = Learner(agent, self._rng, settings)
        self._learner.set_replay(self.replay_buffer)
        self._collector = Collector(agent, self.replay_buffer, settings)
        policy.optimizer = self._learner.optimizer  # where SB3 looks for it

    def _seed_generators(self, seed: int | None) -> None:
        super()._seed_generators(seed)
        self._collector.seed(seed)
        self._learner.generator.seed() if seed is None else self._learner.generator.manual_seed(seed)

    def _is_recorded(self, observation: Any) -> bool:
        return self._collector.is_at(observation)

    def _warn_if_untrained(self, initial_update_count: int) -> None:
        settings = self._get_settings()
        is_waiting = self._n_updates == initial_update_count and not self._is_replay_ready()
        if settings["gradient_steps"] != 0 and (is_waiting or self._n_updates <= settings["world_head_start"]):
            episodes = f" and {count} episodes (warmup_episodes)" if (count := settings["warmup_episodes"]) else ""
            warnings.warn(
                f"learn() ended before it could train the policy: replay needs {settings['learning_starts']} steps "
                f"(learning_starts){episodes}, and the first {settings['world_head_start']} updates train only the "
                "world model. Learn for longer.",
                stacklevel=3,
            )

    def _is_replay_ready(self) -> bool:
        """Replay's contents end the warm-up, not the step count, which resuming may reset."""
        settings, replay = self._get_settings(), self.replay_buffer
        has_enough = replay.steps >= settings["learning_starts"] and replay.episodes >= settings["warmup_episodes"]
        return has_enough or replay.size() == replay.capacity

    def _count_due_updates(self, new_step_count: int) -> int:
        if not self._is_replay_ready():
            return 0
        if (update_count := self._get_settings()["gradient_steps"]) is not None:
            return update_count if update_count >= 0 else new_step_count
        return super()._count_due_updates(new_step_count)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Do ``gradient_steps`` updates on replay."""
        self._record_terms(*self._update(gradient_steps, batch_size))

    def _update(self, update_count: int, batch_size: int | None = None) -> tuple[dict[str, float], dict[str, float]]:
        """Returns the terms and the learning rates."""
        annealing_updates = self._get_settings()["annealing_updates"]
        factor = compute_annealing_factor(self._n_updates / annealing_updates if annealing_updates else 0)
        rates = {name: factor * rate for name, rate in self._get_rates().items()}
        return self._run_learner(self._learner.run, update_count, rates, batch_size), rates

    def _run_learner(
        self,
        run: Callable[..., dict[str, float]],
        update_count: int,
        rates: dict[str, float],
        batch_size: int | None = None,
    ) -> dict[str, float]:
        """Call ``run``, a method of the learner, with the present settings."""
        with self._weights_lock, th.enable_grad():  # which also restores the mode after Ctrl-C
            settings = self._get_settings()
            self._learner.set_settings(settings | {"batch_size": batch_size or settings["batch_size"]})
            try:
                terms = run(update_count, list(rates.values()))
            finally:
                self._n_updates = self.policy.count_updates()
        self.policy.curious |= "future/curiosity" in terms
        return terms

    def _collect_and_train(
        self, env: CollectionEnv, total_timesteps: int, callback: BaseCallback, log_interval: int | None
    ) -> bool:
        if not self._get_settings()["background_training"]:
            return super()._collect_and_train(env, total_timesteps, callback, log_interval)
        self._background = background = BackgroundTrainer(
            self.policy.agent, partial(self._update, 1), self._weights_lock
        )
        try:
            if is_complete := super()._collect_and_train(env, total_timesteps, callback, log_interval):
                background.wait_until_idle()
            return is_complete
        finally:
            self._background, self._collector.agent = None, self.policy.agent
            background.stop()

    def _request_updates(self, update_count: int) -> None:
        if self._background is None:
            super()._request_updates(update_count)
        else:
            self._background.request_updates(update_count)
        self._collector.explorer.limit_counts()

    def _on_step(self) -> None:
        if self._background is not None:
            self._background.raise_error()
            while not self._background.results.empty():
                self._record_terms(*self._background.results.get())

    def dump_logs(self) -> None:
        if self._collector.arrivals:
            reached_fraction, step_count = np.mean(self._collector.arrivals, 0)
            self.logger.record("rollout/goal_reached", reached_fraction)
            self.logger.record("rollout/steps_to_goal", step_count)
        super().dump_logs()

    def _describe_progress(self) -> str:
        if not self._collector.arrivals:
            return "" if self._n_updates else "warm-up"
        reached_fraction, step_count = np.mean(self._collector.arrivals, 0)
        return f"goal reached {reached_fraction:4.0%}, {step_count:3.0f} steps away"

    def _check_memory(self, step_count: int) -> None:
        self.replay_buffer.check_memory(step_count, self._learner.sampler.reader.get_bytes_per_frame())

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        result = super().predict(observation, state, episode_start, deterministic)
        is_offline = (
            not self.num_timesteps and (state is None or np.any(episode_start)) and self.policy.can_detect_arrival
        )
        if (
            is_offline
            and np.all(cast(Any, observation).get(HAS_GOAL, True))
            and not np.all(self.is_goal_in_data(observation))
        ):
            warnings.warn("The goal lies outside the recordings, so the agent will stop short of it.", stacklevel=2)
        return result

    def is_goal_reached(self, observation: Any, state: tuple[np.ndarray, ...] | None = None) -> Any:
        """Whether the observation shows its goal: a bool, or an array with one for each environment.

        :param state: Accepted as in ``predict``. A goal is a frame, so the answer depends on the frame alone.
        """
        return self._assess_arrival(observation).is_reached

    def estimate_steps_to_goal(self, observation: Any, state: tuple[np.ndarray, ...] | None = None) -> Any:
        """The steps in which fast motion in replay covers the distance to the goal; 0 if it is reached.

        :param state: As for ``is_goal_reached``.
        """
        return self._assess_arrival(observation).step_count

    def is_goal_in_data(self, observation: Any) -> Any:
        """Whether replay has been near the observation's goal. The agent cannot be trusted with one that it has not."""
        return self._assess_arrival(observation).is_in_data

    def _assess_arrival(self, observation: Any) -> Arrival:
        with self._weights_lock:
            return self.policy.assess_arrival(observation)

    def export(self, path: str | os.PathLike, observation: Any = None) -> None:
        """Write the deterministic policy as an ONNX graph, with its preprocessing, its state and the arrival test.

        :param observation: One with the keys, shapes and dtypes that the graph should take. By default those of the
            training environment, with cameras and their goals at the size before any ``size`` or ``crop``.
        """
        if observation is None:
            observation = make_example(self.policy.observations, self._raw_space or self.policy.get_used_space())
        with self._weights_lock:
            self._get_settings()  # applies any that have been changed
            export_agent(
                self.policy.agent, observation if isinstance(observation, Mapping) else {OBSERVATION: observation}, path
            )

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._background is not None:
            self._collector.agent = self._background.snapshot
        encoded = self._collector.choose_actions(self._get_last_observation(), self._get_settings())
        self._learner.goals = self._collector.goals
        return self.policy.actions.decode(encoded), encoded

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._vec_normalize_env is not None:
            reward = self._vec_normalize_env.get_original_reward()
        self._collector.record_step(
            new_obs, reward if self.policy.reads_rewards else np.zeros(len(dones)), dones, infos
        )
        self._last_obs, self._last_episode_starts = new_obs, dones

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        super().set_parameters(load_path_or_dict, exact_match)
        self._learner.discard_captured_update()

    def _set_replay(self, replay: SequenceReplay) -> None:
        with self._weights_lock:
            super()._set_replay(replay)
            self._learner.set_replay(replay)
            self._collector.set_replay(replay)
            if self._n_updates and replay.steps and not self.policy.can_detect_arrival:  # saved before version 0.5.0
                self._learner.refresh_exemplars()
