"""Pixel-AI as a Stable-Baselines3 algorithm: babbling, and fitting the decoder."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypedDict, Unpack

import numpy as np
import torch as th
from pydantic import Field
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_caif.data.goals import OBSERVATION
from sb3_caif.data.observations import Frames
from sb3_caif.pixel_ai.body import Babbler
from sb3_caif.pixel_ai.perception import Perception
from sb3_caif.pixel_ai.policy import PixelAIArchitecture, PixelPolicy
from sb3_caif.sb3.algorithm import Algorithm
from sb3_caif.sb3.documentation import describe_keywords, document_keywords, format_keywords
from sb3_caif.settings import (
    BatchSize,
    Count,
    Default,
    Integer,
    Limit,
    Rate,
    Weight,
    check_names,
    get_defaults,
    get_keywords,
)

CALIBRATION_FRAME_COUNT = 256


def compute_default_rate(progress_remaining: float) -> float:
    """3e-3, falling to nearly 0 over the second half of a run."""
    return 3e-3 * min(1.0, 0.005 + 2 * progress_remaining)


class PixelAIHyperparameters(TypedDict, total=False):
    """How the decoder is fitted. Each is also an attribute of the model."""

    learning_rate: Annotated[Rate, Default(compute_default_rate)]
    """A number, or a function of the progress remaining (1 to 0). The default is 3e-3, and falls to nearly 0 over the
    second half of a run."""
    buffer_size: Annotated[Integer, Field(ge=2), Default(200_000)]
    """Frames that replay holds."""
    batch_size: Annotated[BatchSize, Default(64)]
    """Frames per update."""
    learning_starts: Annotated[Count, Default(2000)]
    """Steps before updates begin."""
    train_freq: Annotated[Any, Default(16)]
    """Steps between runs of updates."""
    updates_per_step: Annotated[Weight, Default(0.5)]
    """Updates per step collected, summed over environments."""
    max_action: Annotated[Limit, Default(None)]
    """The largest magnitude of an action, in the environment's units: one number, or one for each entry."""
    max_action_change: Annotated[Limit, Default(None)]
    """Likewise, the largest difference between consecutive actions. An episode starts from rest."""


class PixelAI(Algorithm):
    """Learns what its body looks like in each pose, then moves to match any goal picture. It never reads rewards.

    After Sancaktar, van Gerven and Lanillos, "End-to-End Pixel-Based Deep Active Inference for Body Perception
    and Action" (2020). ``learn`` only babbles, so judge the agent by evaluation and not by its training returns.
    """

    algorithm_name = "pixel_ai"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"CnnPolicy": PixelPolicy}
    policy: PixelPolicy
    _settings_type = PixelAIHyperparameters
    _recorded_observation: Any = None
    _last_actions: np.ndarray

    def __init__(
        self,
        policy: str | type[PixelPolicy],
        env: GymEnv | str | None,
        *,
        policy_kwargs: PixelAIArchitecture | dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **settings: Unpack[PixelAIHyperparameters],
    ) -> None:
        """
        :param policy: ``"CnnPolicy"``.
        :param env: Its observations need an image, a goal and the key ``joints``; its actions are joint velocities.
        :param policy_kwargs: The decoder and the rule of inference. The next five parameters are SB3's.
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

    @property
    def perception(self) -> Perception:
        """Call it with a batch of camera images to get their joint angles."""
        return self.policy.controller.perception

    def _get_defaults(self) -> dict[str, Any]:
        check_names(self._given, get_keywords(PixelAIHyperparameters), ())
        return get_defaults(PixelAIHyperparameters)

    def _set_policy(self, policy: Any, saved_settings: dict[str, Any]) -> None:
        super()._set_policy(policy, saved_settings)
        self._babbler = Babbler(self.policy.body, self._rng)

    def _get_extra_columns(self) -> Mapping[str, tuple[int, ...]]:
        return {"pose": self.policy.joint_space.shape}

    def _is_recorded(self, observation: Any) -> bool:
        return observation is self._recorded_observation

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        observation = self._get_last_observation()
        encoded = self._babbler.choose(self.policy.read_poses(observation))
        self._get_settings()  # applies any that have been changed
        if limits := self.policy.limits:
            previous = self._last_actions if self._is_recorded(observation) else np.zeros_like(encoded)
            encoded = limits.apply(th.from_numpy(encoded), th.from_numpy(previous)).numpy()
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
        poses, frames = self.policy.read_poses(new_obs), self.policy.observations.read_frames(new_obs)[0]
        for index, pose in enumerate(poses.cpu().numpy()):  # rows are used one by one, so no episodes are marked
            frame = self.replay_buffer.pool.pack(frames, index)
            self.replay_buffer.add(index, frame, frame, buffer_action[index], pose=pose)
        moved, self._last_actions = ~dones, buffer_action * ~dones[:, None]
        actions = th.as_tensor(buffer_action[moved], device=self.device)
        self.policy.body.observe(actions, self.policy.read_poses(self._last_obs, moved), poses[moved])
        self._last_obs, self._last_episode_starts, self._recorded_observation = new_obs, dones, new_obs

    def _warn_if_untrained(self, initial_update_count: int) -> None:
        if self.replay_buffer.size() < min(self.learning_starts, self.replay_buffer.capacity):
            warnings.warn(
                f"learn() ended before it could train the decoder, which needs {self.learning_starts} steps "
                "(learning_starts). Learn for longer.",
                stacklevel=3,
            )
        elif not self.policy.body.is_known():
            warnings.warn(
                "The agent has not learnt what its actions do, and will not move: in nearly every step a joint was "
                f"at a bound of {self.policy.joint_space}. Widen those bounds, or leave that joint out.",
                stacklevel=3,
            )

    def _count_due_updates(self, new_step_count: int) -> int:
        is_ready = self.replay_buffer.size() >= min(
            self._get_settings()["learning_starts"], self.replay_buffer.capacity
        )
        return super()._count_due_updates(new_step_count) if is_ready else 0

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Do ``gradient_steps`` updates of the decoder on replay."""
        replay, policy, rates, errors = self.replay_buffer, self.policy, self._get_rates(), []
        replay.require_steps()
        if not self._n_updates:
            frames = self._sample_frames(CALIBRATION_FRAME_COUNT)[0]
            policy.observations.sensors[OBSERVATION].check_sample(frames[OBSERVATION], OBSERVATION)
            policy.decoder.calibrate(policy.to_levels(frames))
        policy.optimizer.param_groups[0]["lr"] = rates["learning_rate"]
        for _ in range(gradient_steps):
            frames, poses = self._sample_frames(batch_size or self.batch_size)
            loss = policy.decoder.loss(th.as_tensor(poses, device=self.device), policy.to_levels(frames))
            policy.optimizer.zero_grad()
            loss.backward()
            if not (loss + th.nn.utils.clip_grad_norm_(policy.decoder.parameters(), 1.0, foreach=True)).isfinite():
                raise ValueError("The decoder's error is not finite. The weights are the last good ones.")
            policy.optimizer.step()
            policy.updates += 1
            self._n_updates += 1
            errors.append(loss.item())
        self._record_terms({"train/decoder_error": float(np.mean(errors))} if errors else {}, rates)

    def _sample_frames(self, count: int) -> tuple[Frames, np.ndarray]:
        """Frames drawn uniformly from replay, and their poses."""
        replay = self.replay_buffer
        indices = self._rng.integers(replay.oldest, replay.rows_added, count) % replay.capacity
        return replay.pool.gather(replay.columns["frame"][indices]), replay.columns["pose"][indices]


document_keywords(
    PixelAI,
    describe_keywords(PixelAIHyperparameters, (), {}),
    f"The keys of policy_kwargs:\n\n{format_keywords(describe_keywords(PixelAIArchitecture, (), {}), '- ')}",
)
