"""What our policies share: a recurrent ``predict``, and a file format that holds no code."""

import zipfile
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_caif.data.actions import ActionCodec
from sb3_caif.data.observations import ObservationCodec
from sb3_caif.networks.precision import choose_device
from sb3_caif.storage.archive import File, read_archive, read_tensors, write_archive, write_tensors
from sb3_caif.storage.migrations import is_optional_weight, migrate_policy, migrate_weights
from sb3_caif.storage.portable import build_space, describe_space

RecurrentState = tuple[np.ndarray, ...]  # each array has one row per environment
STATELESS_CALL_LIMIT = 10


def read_policy(
    archive: zipfile.ZipFile, description: dict[str, Any], version: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A saved policy's description and weights, as this release would have written them."""
    weights = migrate_weights(read_tensors(archive, "policy"), description, version)
    return migrate_policy(description, version), weights


class RecurrentPolicy(BasePolicy):
    """A policy whose constructor takes the spaces, a schedule, ``views`` and the keys of its ``architecture``."""

    architecture: Any
    observations: ObservationCodec
    actions: ActionCodec
    reads_rewards = False
    _stateless_call_count = 0

    @classmethod
    def resolve_architecture(cls, given: Mapping[str, Any], is_saved: bool = False) -> Any:
        """Every key of ``policy_kwargs``, checked, with its default where it is not given.

        :param is_saved: ``given`` was resolved before, so it also states the keys that a user cannot set.
        """
        raise NotImplementedError

    def get_used_space(self) -> spaces.Space:
        """The part of the observation space that the policy needs, and that is saved with it."""
        return self.observations.space

    def check_observation_space(self, space: spaces.Space) -> list[str]:
        """Refuse an environment's space that the policy cannot read. Returns the keys that it ignores."""
        return self.observations.check_space(space)

    @classmethod
    def get_saved_name(cls) -> str:
        """How files name this class. A user's class gets its module too, so it is never taken for one of ours."""
        return cls.__name__ if cls.__module__.startswith("sb3_caif.") else f"{cls.__module__}.{cls.__name__}"

    def get_state_sizes(self) -> tuple[int, ...]:
        """The width of each array of the recurrent state."""
        raise NotImplementedError

    def initial_state(self, n_envs: int) -> RecurrentState:
        """The state at the start of an episode: zeros."""
        return tuple(np.zeros((n_envs, size), np.float32) for size in self.get_state_sizes())

    def count_updates(self) -> int:
        """How many updates these weights have had."""
        raise NotImplementedError

    def _read_state(self, n_envs: int, state: RecurrentState | None, episode_start: Any) -> RecurrentState:
        """The state that ``predict`` continues from."""
        is_stateless = state is None and (episode_start is None or not np.all(episode_start))
        vars(self)["_stateless_call_count"] = (self._stateless_call_count + 1) * is_stateless
        if self._stateless_call_count > STATELESS_CALL_LIMIT:
            raise ValueError(
                f"predict() has been called {STATELESS_CALL_LIMIT} times in a row without its state, so the agent has "
                "no memory and cannot see motion. Write `action, state = model.predict(obs, state)`. For "
                "observations that each begin an episode, pass episode_start=True."
            )
        if state is None:
            return self.initial_state(n_envs)
        shapes = [(n_envs, size) for size in self.get_state_sizes()]
        if not isinstance(state, tuple | list) or [getattr(part, "shape", None) for part in state] != shapes:
            raise ValueError(f"state must be None, or what predict() returned for the same {n_envs} environment(s).")
        if episode_start is None or not (is_start := np.asarray(episode_start, bool).reshape(-1, 1)).any():
            return state
        if len(is_start) not in (1, n_envs):
            raise ValueError(f"episode_start must have one value for each of the {n_envs} environment(s).")
        return tuple(part * ~is_start for part in state)

    def describe_spaces(self) -> dict[str, Any]:
        """The spaces as JSON values, without the observation's ignored keys."""
        spaces_by_name = {"observation_space": self.get_used_space(), "action_space": self.action_space}
        return {name: describe_space(space) for name, space in spaces_by_name.items()}

    def describe(self) -> dict[str, Any]:
        """All that is needed to build this policy again, as JSON values."""
        fields = {"class": self.get_saved_name(), "architecture": self.architecture, "views": self.observations.views}
        return fields | self.describe_spaces()

    def describe_acting(self) -> dict[str, Any]:
        """The settings that acting depends on, which the policy's own file keeps."""
        return {}

    def restore_acting(self, description: Mapping[str, Any]) -> None:
        """The inverse of ``describe_acting``."""

    @classmethod
    def build(cls, description: Mapping[str, Any], weights: Mapping[str, th.Tensor]) -> Self:
        """The inverse of ``describe``, with ``weights``. Nothing is allocated unless the two agree in every shape."""
        arguments = build_space(description["observation_space"]), build_space(description["action_space"])
        options = cls.resolve_architecture(description["architecture"], is_saved=True)
        options = options | {"views": description.get("views")}
        with th.random.fork_rng(devices=[]):
            with th.device("meta"):
                expected = cls(*arguments, cls._dummy_schedule, **options).state_dict()
            for name in sorted(weights.keys() | {name for name in expected if not is_optional_weight(name)}):
                shapes = [tuple(one[name].shape) if name in one else None for one in (expected, weights)]
                if shapes[0] != shapes[1]:
                    raise ValueError(
                        f"The file is damaged: its settings give '{name}' the shape {shapes[0]}, not {shapes[1]}."
                    )
            policy = cls(*arguments, cls._dummy_schedule, **options)
        policy.load_state_dict(weights, strict=False)
        return policy

    def save(self, path: File) -> None:
        """Save the policy alone, without its optimiser."""
        with write_archive(path, ".zip", "policy", self.describe() | self.describe_acting()) as archive:
            write_tensors(archive, "policy", self.state_dict())

    @classmethod
    def load(cls, path: File, device: th.device | str = "auto") -> Self:
        """Load what :meth:`save` wrote. Call it on the saved policy's class."""
        with read_archive(path, ".zip", "policy") as (archive, header):
            description, weights = read_policy(archive, header, header["format_version"])
        if "." not in cls.get_saved_name() and description["class"] != cls.get_saved_name():
            raise ValueError(f"{path} holds a {description['class']}: call load() on that class.")
        policy = cls.build(description, weights)
        policy.restore_acting(description)
        return policy.to(choose_device(device))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        raise TypeError("This policy is recurrent: call predict(observation, state, episode_start).")
