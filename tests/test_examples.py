"""The examples are real training runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
from PIL import Image
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_caif import ContrastiveAIF

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, directory, *arguments, is_success=True):
    environ = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, EXAMPLES / name, *arguments]
    result = subprocess.run(command, cwd=directory, env=environ, capture_output=True, text=True)
    assert (result.returncode == 0) == is_success, result.stdout + result.stderr
    return result.stdout + result.stderr * (not is_success)


def test_the_demo_solves_6x6(tmp_path):
    assert "Score: 0.9" in run_example("demo.py", tmp_path)
    model, env = ContrastiveAIF.load(tmp_path / "demo/agent.zip"), gym.make("caif/MiniGrid-Empty-6x6-v0")
    assert evaluate_policy(model, env, 1, deterministic=True, warn=False)[0] >= 0.9
    with Image.open(tmp_path / "demo/agent.gif") as gif:
        assert gif.n_frames >= 8


def test_the_digit_beliefs_move_to_the_digit_shown(tmp_path):
    lines = run_example("digits.py", tmp_path).splitlines()
    assert all(int(re.search(r"(\d+) as 2", line)[1]) >= 30 for line in lines[:2]) and "as 8" not in lines[2]
    assert (tmp_path / "digits.png").stat().st_size


def test_an_own_environment_reaches_its_picture(tmp_path):
    assert float(run_example("own_environment.py", tmp_path).split()[-1]) < 3


def test_an_exported_agent_reaches_its_picture_without_pytorch(tmp_path):
    output = run_example("onnx_robot.py", tmp_path)
    assert float(re.findall(r"([\d.]+) pixels", output)[-1]) < 5
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-c", (EXAMPLES / "onnx_robot.py").read_text()]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == output


def test_the_series_example_fails_with_an_untrained_agent(tmp_path):
    output = run_example("series_of_pictures.py", tmp_path, "--steps", "1008", is_success=False)
    assert "missed a pose" in output and max(map(int, re.findall(r"stopped (\d+) degrees", output))) > 20
    assert ContrastiveAIF.load(tmp_path / "explorer.zip")._n_updates > 0 and (tmp_path / "series.gif").stat().st_size
