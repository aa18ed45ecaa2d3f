"""Changes to RL Zoo's scripts, which offer a plugin no other way in. Other algorithms' runs are unaffected."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import wrapt

from sb3_caif.settings import Weight, check_value
from sb3_caif.zoo.hyperparams import hyperparams_file
from sb3_caif.zoo.snapshot import Snapshot

ENV_KEYS = ("env_wrapper", "vec_env_wrapper", "env_kwargs")


def patch_training(algorithms: Mapping[str, Any]) -> None:
    """Patch ``rl_zoo3.train`` for these ``algorithms``, by their ``--algo`` names."""
    from rl_zoo3.exp_manager import ExperimentManager

    @wrapt.patch_function_wrapper(ExperimentManager, "__init__")
    def select_default_config(method: Callable, manager: Any, args: tuple, kwargs: dict) -> None:
        method(*args, **kwargs)
        # The zoo looks for YAML only inside its own directory.
        if manager.algo in algorithms and not inspect.signature(method).bind(*args, **kwargs).arguments.get("config"):
            manager.config = str(hyperparams_file(manager.algo))

    @wrapt.patch_function_wrapper(ExperimentManager, "_preprocess_hyperparams")
    def preprocess_hyperparams(method: Callable, manager: Any, args: tuple, kwargs: dict) -> Any:
        if manager.algo not in algorithms:
            return method(*args, **kwargs)
        (hyperparams,) = args
        names = [name for name in algorithms[manager.algo].rate_names if isinstance(hyperparams.get(name), str)]
        rates = {name: _parse_rate(name, hyperparams.pop(name)) for name in names}
        hyperparams, *wrappers_and_callbacks = method(hyperparams)
        if not manager._eval_env_kwargs_args:  # the zoo gives the YAML's env_kwargs only to the training environment
            manager.eval_env_kwargs = manager.env_kwargs
        return hyperparams | rates, *wrappers_and_callbacks

    @wrapt.patch_function_wrapper(ExperimentManager, "_save_config")
    def save_snapshot(method: Callable, manager: Any, args: tuple, kwargs: dict) -> None:
        method(*args, **kwargs)
        if manager.algo in algorithms:
            settings = [manager.env_kwargs, *map(args[0].get, ENV_KEYS)]
            gym_packages = getattr(manager.args, "gym_packages", ())
            Snapshot(manager.params_path).save(manager.env_name.gym_id, gym_packages, settings)


def patch_playback() -> None:
    """Make ``enjoy`` and ``record_video`` build the environment from a run's snapshot, if it has one."""
    import rl_zoo3.utils

    if not isinstance(rl_zoo3.utils.get_model_path, wrapt.FunctionWrapper):
        wrapt.wrap_function_wrapper(rl_zoo3.utils, "get_model_path", _get_model_path)
        wrapt.wrap_function_wrapper(rl_zoo3.utils, "create_test_env", _create_test_env)
        rl_zoo3.create_test_env = rl_zoo3.utils.create_test_env


def _parse_rate(name: str, text: str) -> float | Callable[[float], float]:
    from rl_zoo3 import linear_schedule

    try:
        rate = check_value(name, text.removeprefix("lin_"), Weight)
    except ValueError:
        raise ValueError(f"{name} must be a rate such as 1e-3 or a schedule such as lin_1e-3, not {text!r}.") from None
    return linear_schedule(rate) if text.startswith("lin_") else rate


def _get_model_path(function: Callable, instance: None, args: tuple, kwargs: dict) -> Any:
    """Both scripts call this before they look up the environment id."""
    result = function(*args, **kwargs)
    env_name = inspect.signature(function).bind(*args, **kwargs).arguments["env_name"]
    if (snapshot := Snapshot(os.path.join(result[2], env_name))).manifest_path.is_file():
        snapshot.register_env()
    return result


def _create_test_env(function: Callable, instance: None, args: tuple, kwargs: dict) -> Any:
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    if not arguments.get("stats_path") or not (snapshot := Snapshot(arguments["stats_path"])).manifest_path.is_file():
        return function(*args, **kwargs)
    hyperparams = snapshot.resolve_paths(arguments["hyperparams"])
    # record_video ignores the YAML's env_kwargs.
    env_kwargs = (hyperparams.get("env_kwargs") or {}) | snapshot.resolve_paths(arguments.get("env_kwargs") or {})
    is_enjoy = "vec_env_cls" in arguments  # record_video passes none
    if is_enjoy and arguments.get("should_render", True) and env_kwargs.get("render_mode") == "rgb_array":
        # An environment that is observed through render() keeps that mode, which SB3 can show only with OpenCV.
        wrappers = hyperparams.get("env_wrapper") or []
        wrappers = wrappers if isinstance(wrappers, list) else [wrappers]
        hyperparams["env_wrapper"] = [*wrappers, "gymnasium.wrappers.HumanRendering"]
    paths = {name: os.path.abspath(arguments[name]) for name in ("stats_path", "log_dir") if arguments.get(name)}
    with snapshot.enter_working_directory():
        return function(**arguments | paths | {"hyperparams": hyperparams, "env_kwargs": env_kwargs})
