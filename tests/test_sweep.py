"""The sweep and report commands, through RL Zoo's real training."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil
import pytest

from sb3_caif import Dreamer
from sb3_caif.__main__ import main
from sb3_caif.zoo.report import read_results, report
from sb3_caif.zoo.sweep import find_finished_runs

GRID, ENV_NAME = "caif/MiniGrid-Empty-6x6-v0", "caif-MiniGrid-Empty-6x6-v0"
SHORT_RUN = ["--", "-n", "32", "--eval-freq", "16", "--eval-episodes", "1"]


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_sweep_survives_a_failure_skips_what_is_done_and_is_read_by_the_zoo(tmp_path, capsys):
    sweep = ["sweep", "--algos", "dreamer", "--jobs", "1", "--envs"]
    assert main([*sweep, "Misspelt-v0", GRID, "--seeds", "5", *SHORT_RUN]) == 1
    assert "FAILED dreamer_Misspelt-v0_seed5: ValueError: Misspelt-v0 not found" in capsys.readouterr().out
    first = tmp_path / f"logs/dreamer/{ENV_NAME}_1/{ENV_NAME}.zip"
    written = first.stat().st_mtime_ns
    assert main([*sweep, GRID, "--seeds", "5", "7", *SHORT_RUN]) == 0
    assert {directory.name[-1]: run.seed for directory, run in find_finished_runs(tmp_path / "logs").items()} == {
        "1": 5,
        "2": 7,
    }
    assert first.stat().st_mtime_ns == written and Dreamer.load(first).seed == 5

    assert main([*sweep, GRID, "--seeds", "9", "--", "-n", "64"]) == 1
    assert "choose another log directory" in capsys.readouterr().err
    assert main(["report"]) == 0
    assert f"| {ENV_NAME} | dreamer | 32 |" in capsys.readouterr().out
    assert set(pd.read_csv("report/results.csv").seed) == {5, 7}

    plot = "from rl_zoo3.plots.all_plots import all_plots; all_plots()"
    arguments = ["-a", "dreamer", "-e", ENV_NAME, "-f", "logs", "--no-display", "-print"]
    output = subprocess.check_output([sys.executable, "-c", plot, *arguments], env=os.environ | {"MPLBACKEND": "agg"})
    assert f"{ENV_NAME}-DREAMER-logs: 2".encode() in output  # its count of runs


def test_ppo_and_recurrent_ppo_are_entries(tmp_path):
    command = ["sweep", "--algos", "ppo", "ppo_lstm", "--envs", GRID, "--seeds", "0", "--jobs", "1"]
    assert main([*command, *SHORT_RUN, "-params", "n_steps:4", "batch_size:32", "n_epochs:1"]) == 0
    assert set(read_results("logs").agent) == {"ppo", "ppo_lstm"}


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="no Ray")
def test_results_come_back_from_a_real_ray(tmp_path):
    command = [sys.executable, "-m", "sb3_caif", "sweep", "--algos", "caif", "--envs", GRID, "--seeds", "3"]
    subprocess.run([*command, "--ray", "local", *SHORT_RUN], check=True)
    (directory,) = find_finished_runs(tmp_path / "logs")
    assert {f"{ENV_NAME}.zip", "evaluations.npz", "0.monitor.csv"} <= {file.name for file in directory.iterdir()}
    assert "Log path" in (output := (directory / "output.txt").read_text()) and str(tmp_path) not in output


def test_an_interrupted_run_is_stopped_and_not_counted_as_finished(tmp_path):
    command = [sys.executable, "-m", "sb3_caif", "sweep", "--algos", "caif", "--envs", GRID, "--jobs", "1"]
    process = psutil.Popen(command, stderr=subprocess.DEVNULL)
    while not list(tmp_path.rglob("args.yml")):
        assert process.poll() is None
        time.sleep(0.1)
    children = [child for child in process.children() if "rl_zoo3.train" in child.cmdline()]
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130 and children and not any(child.is_running() for child in children)
    assert not find_finished_runs(tmp_path / "logs") and not (tmp_path / "logs/caif").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--algos", "cafe"], "Unknown algorithm"), (["--seeds", "-1"], "negative"), (["--", "--seed=1"], "cannot pass")],
)
def test_a_wrong_sweep_is_refused_before_it_starts(arguments, cause, capsys, tmp_path):
    assert main(["sweep", "--envs", GRID, *arguments]) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_an_edited_configuration_is_not_taken_for_the_finished_one(tmp_path, capsys):
    (directory := tmp_path / f"logs/caif/{ENV_NAME}_1").mkdir(parents=True)
    run = {"algo": "caif", "env": GRID, "seed": 0, "preset": "default", "arguments": ["-conf", "my.yml"]}
    (directory / "sweep.json").write_text(json.dumps(run | {"conf": "gamma: 0.9\n"}))
    for text, status in (("default: {gamma: 0.9}  # a comment", 0), ("default: {gamma: 0.5}", 1)):
        (tmp_path / "my.yml").write_text(text)
        assert main(["sweep", "--algos", "caif", "--envs", GRID, "--seeds", "0", "--", "-conf", "my.yml"]) == status
    assert "-conf entry" in capsys.readouterr().err


def test_the_report_compares_seeds_at_the_same_step_and_reads_its_own_csv(tmp_path):
    for number, results in ((1, [[0, 0], [1, 3], [9, 9]]), (2, [[0, 0], [4, 4]])):
        (directory := tmp_path / f"logs/sac/My_Task-v0_{number}").mkdir(parents=True)
        np.savez(directory / "evaluations.npz", timesteps=[1000, 2000, 3000][: len(results)], results=results)
    table = report("logs")
    assert table.splitlines()[2] == "| My_Task-v0 | sac | 2,000 | 2, 4 | 3 | 1 |"
    assert table.endswith("its shortest run, run 2.")
    saved = tmp_path / "report/results.csv"
    saved.write_text(saved.read_text() + ",,,,\n", encoding="utf-8-sig", newline="\r\n")  # as a spreadsheet would
    assert report(saved, "again") == table and (tmp_path / "again/curves.png").stat().st_size
    with pytest.raises(ValueError, match="holds no"):
        report("nowhere")
