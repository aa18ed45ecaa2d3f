"""Reading the runs in an RL Zoo log directory, with those resumed by ``-i`` joined to their beginnings."""

import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

ARGUMENT_SETTINGS = ("env_kwargs", "eval_env_kwargs")  # command-line arguments that change what is measured


class RunHistory(NamedTuple):
    """One run, from the first step of the earliest run that it continues."""

    evaluations: list[tuple[int, float]]  # the step and the mean return
    settings: dict[str, str]
    initial_step: int = 0
    ancestors: tuple[Path, ...] = ()  # the directories of the runs that it continues with the same settings


def read_history(directory: Path) -> RunHistory:
    """The history of the run in ``directory``. The zoo counts the steps of a resumed run from 0 again."""
    arguments, config = _read_yaml(directory, "args.yml"), _read_yaml(directory, "config.yml")
    config |= {name: arguments[name] for name in ARGUMENT_SETTINGS if arguments.get(name, "null") != "null"}
    settings = {name: _format_value(value) for name, value in config.items() if name != "n_timesteps"}
    evaluations = []
    if (path := directory / "evaluations.npz").is_file():
        with np.load(path) as log:
            evaluations = list(zip(log["timesteps"].tolist(), log["results"].mean(1).round(4).tolist(), strict=True))
    if not arguments.get("trained_agent"):
        return RunHistory(evaluations, settings)
    if (checkpoint := _find_checkpoint(directory, arguments)) is None:
        return RunHistory(evaluations, settings | {"resumed_from": arguments["trained_agent"]})
    parent = read_history(checkpoint.parent)
    with zipfile.ZipFile(checkpoint) as archive:
        initial_step = parent.initial_step + json.loads(archive.read("data"))["num_timesteps"]
    evaluations = [(initial_step + step, score) for step, score in evaluations]
    evaluations = [(step, score) for step, score in parent.evaluations if step <= initial_step] + evaluations
    if settings == {name: value for name, value in parent.settings.items() if not name.startswith("resumed_")}:
        return RunHistory(evaluations, parent.settings, initial_step, (*parent.ancestors, checkpoint.parent))
    return RunHistory(evaluations, settings | {"resumed_at": str(initial_step)}, initial_step)


def format_differences(settings: dict[str, str], all_settings: Sequence[dict[str, str]]) -> str:
    """The entries of ``settings`` that ``all_settings`` do not all share, as in ``" (gamma=0.9)"``."""
    entries = [
        f"{name}={value}" for name, value in settings.items() if any(one.get(name) != value for one in all_settings)
    ]
    return f" ({', '.join(entries)})" if entries else ""


def _format_value(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=2**30).strip()[1:-1].replace("'", "")


def _read_yaml(directory: Path, name: str) -> dict[str, Any]:
    """The zoo writes an ``OrderedDict`` with Python tags. ``BaseLoader`` reads it as strings, and runs no code."""
    path = next(directory.glob(f"*/{name}"), None)
    document = yaml.load(path.read_bytes(), yaml.BaseLoader) if path else {}
    return dict(document[0] if isinstance(document, list) else document)


def _find_checkpoint(directory: Path, arguments: dict[str, Any]) -> Path | None:
    """The file given with ``-i``, which was relative to a working directory that the zoo does not record."""
    given, log_folder, root = Path(arguments["trained_agent"]), arguments["log_folder"], directory.parents[1]
    candidates = [root / os.path.relpath(given, log_folder), given]
    if given.is_absolute() != os.path.isabs(log_folder) and given.parts[-4:-3] == (Path(log_folder).name,):
        candidates.append(root.joinpath(*given.parts[-3:]))
    return next((path.resolve() for path in candidates if path.is_file() and not path.parent.samefile(directory)), None)
