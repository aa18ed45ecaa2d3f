"""Checkpoints: SB3's zip, with plain JSON and tensors in it. Nothing is pickled, and loading runs no code."""

import threading
import zipfile
from collections.abc import Iterable
from typing import Any, ClassVar, Self, cast

import numpy as np
import stable_baselines3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info

from sb3_caif.sb3.policy import RecurrentPolicy, read_policy
from sb3_caif.settings import Count, Flag, Number, Size, Weight, check_value
from sb3_caif.storage.archive import File, read_archive, read_tensors, to_json, write_archive, write_tensors
from sb3_caif.storage.migrations import is_optional_weight, read_data
from sb3_caif.storage.portable import build_schedule, build_space, describe_schedule, describe_space

SUFFIX = ".zip"
OPTIMIZER = "policy.optimizer"
SB3_KEYWORDS = ("stats_window_size", "verbose", "seed")
MACHINE_KEYWORDS = ("tensorboard_log", "cuda_graph", "background_training")  # like the device, never from a file
COUNTERS = {
    "num_timesteps": Count,
    "_total_timesteps": Count,
    "_episode_num": Count,
    "_current_progress_remaining": Number,
    "_update_credit": Weight,
    "n_envs": Size,
    "_has_inferred_actions": Flag,
}


class SavableAlgorithm(OffPolicyAlgorithm):
    """Replaces SB3's ``save`` and ``load``, which pickle whatever is not JSON."""

    algorithm_name: ClassVar[str]
    rate_names: ClassVar[tuple[str, ...]] = ("learning_rate",)
    policy: RecurrentPolicy
    _has_inferred_actions = False  # the action space is the range of a dataset, which an environment's may exceed
    _raw_space: spaces.Space | None = None  # the environment's own, before SB3 transposes its images
    _rng: np.random.Generator  # of the updates
    _weights_lock: threading.RLock  # held while the weights or the optimiser change, or are read as a whole

    def _get_settings(self) -> Any:
        """Every setting, by name."""
        raise NotImplementedError

    def _set_policy(self, policy: Any, saved_settings: dict[str, Any]) -> None:
        """Finish construction around ``policy``. The constructor's keywords override ``saved_settings``."""
        raise NotImplementedError

    def _attach_env(self, env: GymEnv) -> None:
        """Check ``env`` against the policy, and train on it from now on."""
        raise NotImplementedError

    def _seed_generators(self, seed: int | None) -> None:
        """Seed the generators that the agent and its environment own, and no global one."""
        raise NotImplementedError

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", OPTIMIZER], []

    def _describe_keywords(self) -> dict[str, Any]:
        settings = {name: value for name, value in self._get_settings().items() if name not in MACHINE_KEYWORDS}
        settings |= {name: describe_schedule(settings[name]) for name in self.rate_names}
        return settings | {"stats_window_size": self._stats_window_size, "verbose": self.verbose, "seed": self.seed}

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the weights, the optimiser and the settings. A failed save leaves the old file intact.

        :param exclude: Hyperparameters to leave out, which then load as their defaults.
        :param include: Attributes of your own to save as well. They must be JSON values.
        """
        excluded = set(exclude or ())
        keywords = {name: value for name, value in self._describe_keywords().items() if name not in excluded}
        data = {name: getattr(self, name) for name in (*COUNTERS, *(include or ()))} | keywords
        with self._weights_lock:
            header = {"policy": self.policy.describe(), "sampling_generator": self._rng.bit_generator.state}
            header["raw_space"] = describe_space(self._raw_space or self.policy.get_used_space())
            with write_archive(path, SUFFIX, f"{self.algorithm_name} agent", header) as archive:
                archive.writestr("data", to_json(data))
                for name, state in self.get_parameters().items():
                    # torch.compile puts this prefix on the weights of a module that it wraps.
                    write_tensors(archive, name, {key.replace("_orig_mod.", ""): part for key, part in state.items()})
                archive.writestr("_stable_baselines3_version", stable_baselines3.__version__)
                archive.writestr("system_info.txt", get_system_info(print_info=False)[1])

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load an agent, ready to predict or, given an environment, to go on learning.

        :param custom_objects: Saved values to replace. Names that were not saved are ignored, as in SB3.
        :param force_reset: Has no effect: the environment is always reset before learning.
        :param kwargs: Constructor keywords to change. Pass ``policy`` if the agent used a class of your own.
        """
        with read_archive(path, SUFFIX, f"{cls.algorithm_name} agent") as (archive, header):
            description, parameters = _read_parameters(archive, header)
            data, generator_state = read_data(archive, header), header["sampling_generator"]
            if print_system_info:
                print("== CURRENT SYSTEM INFO ==", get_system_info(print_info=False)[1], sep="\n")
                print("== SAVED MODEL SYSTEM INFO ==", archive.read("system_info.txt").decode(), sep="\n")
        custom = custom_objects or {}
        data = {name: build_schedule(value) if name in cls.rate_names else value for name, value in data.items()}
        data = {name: custom.get(name, value) for name, value in data.items() if name not in MACHINE_KEYWORDS}
        keywords = {name: data.pop(name) for name in SB3_KEYWORDS if name in data}
        keywords |= {name: custom[name] for name in MACHINE_KEYWORDS if name in custom} | kwargs
        policy_class = cls._find_policy_class(keywords.pop("policy", custom.get("policy_class")), description, path)
        changes = keywords.pop("policy_kwargs", None) or custom.get("policy_kwargs") or {}

        keywords["_init_setup_model"] = False
        model = cls(policy_class, cast(GymEnv, None), device=device, **keywords)
        policy = cast(type[RecurrentPolicy], model.policy_class).build(description, parameters["policy"])
        if policy.architecture | changes != policy.architecture:
            raise ValueError(f"policy_kwargs cannot change on loading. The saved ones are {policy.architecture}.")
        model._raw_space = build_space(header["raw_space"]) if "raw_space" in header else None
        model.policy_kwargs = dict(policy.architecture)
        model._set_policy(policy, data)
        model.set_parameters(parameters)
        model._restore_attributes({name: value for name, value in data.items() if name not in model._get_settings()})
        if env is not None:
            model._attach_env(maybe_make_env(env, model.verbose))
        if "seed" in kwargs:
            model._seed_generators(model.seed)
        else:  # the saved seed would repeat the first run's episodes
            progress = model.seed, model.num_timesteps, model._n_updates
            model._seed_generators(None if model.seed is None else hash(progress) % 2**31)
            model._rng.bit_generator.state = generator_state
        return model

    @classmethod
    def _find_policy_class(cls, given: Any, description: dict[str, Any], path: File) -> Any:
        aliases = {known.__name__: alias for alias, known in cls.policy_aliases.items()}
        if given is None and (name := str(description["class"])) not in aliases:
            raise ValueError(
                f"{path} was saved with the policy class {name}, which is your own and is not in the file. "
                f"Import it, and call load(path, policy={name.rpartition('.')[2]})."
            )
        return given or aliases[description["class"]]

    def _restore_attributes(self, attributes: dict[str, Any]) -> None:
        """Set the counters and a user's own attributes, which must not replace any other part of the agent."""
        for name, value in attributes.items():
            if name in COUNTERS:
                value = check_value(name, value, COUNTERS[name])
            elif hasattr(self, name):
                if isinstance(vars(self).get(name), int | float) and isinstance(value, int | float):
                    continue  # one of the agent's own numbers, which it has derived again
                raise ValueError(f"The file sets '{name}', which is part of the agent and not a saved attribute.")
            vars(self)[name] = value

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            with read_archive(load_path_or_dict, SUFFIX, f"{self.algorithm_name} agent") as (archive, header):
                parameters = _read_parameters(archive, header)[1]
        if exact_match and parameters.keys() != {"policy", OPTIMIZER}:
            raise ValueError(f"Expected the parameters 'policy' and '{OPTIMIZER}', but got {list(parameters)}.")
        if "policy" in parameters:
            absent = {
                name: th.zeros_like(part) for name, part in self.policy.state_dict().items() if is_optional_weight(name)
            }
            parameters = parameters | {"policy": (absent if exact_match else {}) | parameters["policy"]}
        self._check_shapes(parameters, exact_match)
        with self._weights_lock:
            super().set_parameters(parameters, exact_match, self.device)
            self._n_updates = self.policy.count_updates()

    def _check_shapes(self, parameters: dict[str, Any], exact_match: bool) -> None:
        """PyTorch would load the weights that fit before it reports one that does not, and never checks Adam's."""
        own, given = self.policy.state_dict(), parameters.get("policy", {})
        names = own.keys() | given.keys() if exact_match else own.keys() & given.keys()
        misfits = [
            name for name in names if name not in own or name not in given or own[name].shape != given[name].shape
        ]
        weights = [weight for group in self.policy.optimizer.param_groups for weight in group["params"]]
        for index, moments in parameters.get(OPTIMIZER, {}).get("state", {}).items():
            shapes = {moment.shape for name, moment in moments.items() if name != "step"}
            if index not in range(len(weights)) or shapes != {weights[index].shape}:
                misfits.append(f"{OPTIMIZER}.{index}")
        if misfits:
            raise ValueError(f"These parameters do not fit the agent's architecture: {sorted(misfits)[:5]}.")


def _read_parameters(archive: zipfile.ZipFile, header: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    description, weights = read_policy(archive, header["policy"], header["format_version"])
    return description, {"policy": weights, OPTIMIZER: read_tensors(archive, OPTIMIZER)}
