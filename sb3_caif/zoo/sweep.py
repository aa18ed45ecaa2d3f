"""Training agents x tasks x seeds through RL Zoo, on local processes or a Ray cluster."""

import argparse
import dataclasses
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Event
from typing import Any, cast

import yaml
from tqdm import tqdm

from sb3_caif.zoo.hyperparams import zoo_config
from sb3_caif.zoo.registration import ALGORITHMS

RECORD_FILE = "sweep.json"  # in the directory of each finished run
OUTPUT_FILE = "output.txt"
RESERVED_ARGUMENTS = ("--algo", "--env", "--seed", "-f", "--log-folder", "-optimize", "--optimize-hyperparameters")


@dataclasses.dataclass(frozen=True)
class Run:
    """One call of ``rl_zoo3.train``."""

    algo: str
    env: str
    seed: int
    preset: str
    arguments: list[str]
    conf: str = ""  # what a file given with -conf said about this environment

    @property
    def env_name(self) -> str:
        """The zoo's name for the environment."""
        return self.env.replace("/", "-")

    def __str__(self) -> str:
        return f"{self.algo}_{self.env_name}_seed{self.seed}"


def train_run(run: Run, directory: Path, stop: Event) -> bool:
    """Run the zoo in a process of its own, with its logs and output in ``directory``. Returns whether it finished."""
    config = zoo_config(run.algo, run.env, run.preset)
    command = [sys.executable, "-m", "rl_zoo3.train", "--algo", run.algo, "--env", run.env, "--seed", str(run.seed)]
    command += ["-f", str(directory), "--num-threads", "1", *(("-conf", str(config)) if config else ()), *run.arguments]
    environ = {"LP_NUM_THREADS": "0"} | os.environ | {"SB3_CAIF_ZOO_HOOK": "1", "PYTHONUNBUFFERED": "1"}
    with (directory / OUTPUT_FILE).open("wb") as output:
        # In a session of its own: the zoo takes Ctrl-C for the end of training, saves, and reports success.
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environ, start_new_session=True)
    try:
        while process.poll() is None and not stop.wait(0.2):
            pass
    finally:
        process.kill()
    return process.wait() == 0


def _train_and_archive(run: Run) -> tuple[bool, bytes]:
    """What a Ray worker does. It may share no disk with the caller."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := Path(temporary_directory) / "run").mkdir()
        finished = train_run(run, directory, Event())
        return finished, Path(shutil.make_archive(str(directory), "zip", directory)).read_bytes()


def _train_on_ray(run: Run, directory: Path, stop: Event) -> bool:
    import ray

    result = ray.remote(num_cpus=1)(_train_and_archive).remote(run)
    while not ray.wait([result], timeout=0.5)[0]:
        if stop.is_set():
            ray.cancel(result)
            return False
    finished, archive = ray.get(result)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(directory)
    return finished


def find_finished_runs(logs: Path) -> dict[Path, Run]:
    """The directory of each run that a sweep has finished in ``logs``."""
    return {file.parent: Run(**json.loads(file.read_text())) for file in logs.glob(f"*/*/{RECORD_FILE}")}


def sweep(
    algos: Sequence[str],
    envs: Sequence[str],
    seeds: Sequence[int],
    logs: str | os.PathLike = "logs",
    preset: str = "default",
    arguments: Sequence[str] = (),
    jobs: int | None = None,
    ray_address: str | None = None,
) -> list[Run]:
    """Train every combination that has not finished in ``logs`` yet, and return the runs that failed.

    :param arguments: Passed on to ``rl_zoo3.train``.
    :param jobs: Runs at a time. The default is one per core, or as many as the Ray cluster takes.
    :param ray_address: A Ray cluster's address, or ``"local"`` to start one on this machine.
    """
    logs = Path(logs).resolve()
    combinations = dict.fromkeys(itertools.product(seeds, envs, algos))
    runs = [
        Run(algo, env, seed, preset, list(arguments), _read_conf_entry(arguments, env))
        for seed, env, algo in combinations
    ]
    finished = find_finished_runs(logs)
    _check_runs(runs, finished, jobs)
    missing = [run for run in runs if run not in finished.values()]
    if missing and ray_address:
        _connect_to_ray(ray_address)
    trainer, failed, stop = _train_on_ray if ray_address else train_run, [], Event()

    def attempt_run(run: Run) -> tuple[Run, Path, bool]:
        (logs / "unfinished").mkdir(parents=True, exist_ok=True)
        directory = Path(tempfile.mkdtemp(prefix=f"{run}_", dir=logs / "unfinished"))
        try:
            return run, directory, trainer(run, directory, stop)
        except Exception as error:  # such as a lost Ray worker; the other runs go on
            (directory / OUTPUT_FILE).write_text(f"{error!r}\n")
            return run, directory, False

    worker_count = jobs or (max(1, len(missing)) if ray_address else _count_cores())
    with (
        ThreadPoolExecutor(worker_count) as pool,
        tqdm(total=len(runs), initial=len(runs) - len(missing), unit="run") as bar,
    ):
        try:
            for future in as_completed([pool.submit(attempt_run, run) for run in missing]):
                run, directory, succeeded = future.result()
                if succeeded:
                    bar.write(f"{time.strftime('%X')} finished {run}: {_publish_run(run, directory, logs)}")
                else:
                    failed.append(run)
                    last_line = (directory / OUTPUT_FILE).read_text(errors="replace").strip().rpartition("\n")[2]
                    bar.write(f"{time.strftime('%X')} FAILED {run}: {last_line}\n  see {directory / OUTPUT_FILE}")
                bar.update()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            stop.set()
    return failed


def _read_conf_entry(arguments: Sequence[str], env: str) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-conf", "--conf-file", type=Path)
    file = parser.parse_known_args(arguments)[0].conf_file
    if file is None or not file.is_file():  # it may be a module, or exist only on Ray's workers
        return ""
    if file.suffix == ".py":
        return file.read_text(encoding="utf-8")
    try:
        entries = yaml.safe_load(file.read_bytes())
        return yaml.safe_dump(entries.get(env, entries.get("default")))
    except (yaml.YAMLError, AttributeError) as error:
        raise ValueError(f"{file} is not a YAML file with an entry for each environment: {error}") from error


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _connect_to_ray(address: str) -> None:
    try:
        import ray
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "A sweep on Ray needs Python 3.14 and `pip install ray` or `uv pip install ray`."
        ) from error
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(address, ignore_reinit_error=True)


def _check_runs(runs: list[Run], finished: dict[Path, Run], jobs: int | None) -> None:
    from rl_zoo3 import ALGOS

    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, but it is {jobs}.")
    for run in runs:
        if run.algo not in (known := sorted({*ALGOS, *ALGORITHMS})):
            raise ValueError(f"Unknown algorithm '{run.algo}'. The algorithms are: {', '.join(known)}.")
        if run.seed < 0:
            raise ValueError(f"Seeds must not be negative, because the zoo would draw a random one: {run.seed}.")
        if reserved := {argument.partition("=")[0] for argument in run.arguments} & set(RESERVED_ARGUMENTS):
            raise ValueError(f"A sweep cannot pass {sorted(reserved)} on to the zoo.")
        zoo_config(run.algo, run.env, run.preset)
        for directory, other in finished.items():
            if (other.algo, other.env) == (run.algo, run.env) and dataclasses.replace(other, seed=run.seed) != run:
                raise ValueError(
                    f"{directory} was trained with another preset, arguments or -conf entry; see its {RECORD_FILE}. "
                    "Plots would average it with these runs, so choose another log directory."
                )


def _publish_run(run: Run, directory: Path, logs: Path) -> Path:
    """Give a finished run the zoo's next number. Until then, plots do not see it."""
    from rl_zoo3.utils import get_latest_run_id

    (trained,) = (directory / run.algo).iterdir()
    (directory / OUTPUT_FILE).rename(trained / OUTPUT_FILE)
    (trained / RECORD_FILE).write_text(json.dumps(dataclasses.asdict(run)))
    (logs / run.algo).mkdir(exist_ok=True)
    number = get_latest_run_id(str(logs / run.algo), cast(Any, run.env_name)) + 1
    published = trained.rename(logs / run.algo / f"{run.env_name}_{number}")
    shutil.rmtree(directory)
    return published
