"""What RL Zoo's scripts get from a run's YAML, and from its directory afterwards."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from PIL import Image
from rl_zoo3.train import train

from sb3_caif import ContrastiveAIF
from sb3_caif.zoo.report import read_results

QUICK = {"policy": "CnnPolicy", "n_timesteps": 20, "learning_starts": 16, "batch_size": 4}
CARTPOLE = QUICK | {"policy": "MlpPolicy", "env_wrapper": [{"sb3_caif.GoalVectorWrapper": {"goal": [0, 0, 0, 0]}}]}
ENV_SOURCE = """
from pathlib import Path
import gymnasium as gym, numpy as np
from .rewards import compute_reward

TOKEN_FILE = "token.txt"

class Lamp(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1000}
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, reward, render_mode=None):
        self.reward, self.render_mode = reward, render_mode
        self.frame = np.load("assets/frame.npy") + np.load(Path(__file__).parent / "offset.npy")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, compute_reward(self.reward), False, False, {}

    def render(self):
        return self.frame.copy()
"""


@pytest.fixture
def train_cartpole(tmp_path, monkeypatch):
    def run_training(*arguments, **hyperparams):
        (tmp_path / "my.yml").write_text(yaml.safe_dump({"default": CARTPOLE | hyperparams}))
        options = ["--algo", "caif", "-conf", "my.yml", "--eval-freq", "10", "--eval-episodes", "1"]
        monkeypatch.setattr(sys, "argv", ["train", *options, *arguments])
        train()

    monkeypatch.chdir(tmp_path)
    return run_training


def run_zoo(directory, script, *arguments):
    command = [sys.executable, "-m", f"rl_zoo3.{script}", "--algo", "caif", "--env", "me/Lamp-v0", *arguments]
    environ = os.environ | {"SDL_VIDEODRIVER": "dummy"}
    result = subprocess.run(command, cwd=directory, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_run_plays_back_after_its_sources_are_deleted(tmp_path):
    project, other_directory = tmp_path / "project", tmp_path / "other"
    for directory in (project / "lamps", project / "assets", other_directory):
        directory.mkdir(parents=True)
    (project / "lamps/__init__.py").write_text(
        "import gymnasium; gymnasium.register('me/Lamp-v0', 'lamps.env:Lamp', max_episode_steps=5)"
    )
    (project / "lamps/env.py").write_text(ENV_SOURCE)
    (project / "lamps/rewards.py").write_text("compute_reward = float")
    (project / "token.txt").write_text("private")
    np.save(project / "assets/frame.npy", np.random.default_rng(0).integers(240, size=(32, 32, 3), dtype=np.uint8))
    np.save(project / "lamps/offset.npy", np.uint8(9))
    goals = [project / "goal.png", tmp_path / "goal.png"]
    for path in goals:
        Image.new("RGB", (64, 64), "red").save(path)
    wrappers = ["sb3_caif.RenderedPixels", {"sb3_caif.GoalImageWrapper": {"goal": ["goal.png", str(goals[1])]}}]
    entry = QUICK | {"env_wrapper": wrappers, "env_kwargs": {"reward": 3, "render_mode": "rgb_array"}}
    (project / "my.yml").write_text(yaml.safe_dump({"me/Lamp-v0": entry}))
    output = run_zoo(project, "train", "--gym-packages", "lamps", "-conf", "my.yml", "--eval-freq", "20")
    assert "episode_reward=15.00" in output

    shutil.move(project / "logs", other_directory / "moved")
    shutil.rmtree(project)
    goals[1].unlink()
    (other_directory / "goal.png").write_text("an unrelated file")
    assert "Episode Reward: 15.00" in run_zoo(other_directory, "enjoy", "-f", "moved", "-n", "5")
    run_zoo(other_directory, "record_video", "-f", "moved", "-n", "5", "-o", "videos")
    assert next(other_directory.glob("videos/*.mp4")).stat().st_size > 0
    assert not list(other_directory.rglob("token.txt"))


@pytest.mark.parametrize(("arguments", "sign"), [((), -1), (("--eval-env-kwargs", "sutton_barto_reward:False"), 1)])
def test_evaluation_gets_the_yamls_env_kwargs_unless_it_has_its_own(train_cartpole, arguments, sign):
    train_cartpole(*arguments, env_kwargs={"sutton_barto_reward": True})
    assert set(np.sign(read_results("logs")["return"])) == {sign}


def test_every_rate_takes_a_schedule_or_an_exponent(train_cartpole):
    train_cartpole(learning_rate="3e-4", behaviour_learning_rate="lin_1e-3")
    model = ContrastiveAIF.load("logs/caif/CartPole-v1_1/CartPole-v1.zip")
    assert model.learning_rate == 3e-4 and model.behaviour_learning_rate(0.25) == pytest.approx(2.5e-4)


@pytest.mark.parametrize("name", ["learning_rate", "behaviour_learning_rate"])
@pytest.mark.parametrize("value", ["cos_1e-3", "lin_-1"])
def test_an_invalid_schedule_is_refused_by_name(train_cartpole, name, value):
    with pytest.raises(ValueError, match=f"^{name} must .*lin_1e-3"):
        train_cartpole(**{name: value})


def test_the_report_joins_resumed_runs_and_separates_other_settings(train_cartpole, tmp_path, monkeypatch):
    train_cartpole()
    train_cartpole("-i", "logs/caif/CartPole-v1_1/CartPole-v1.zip", "--save-freq", "10")
    train_cartpole("-i", str(tmp_path / "logs/caif/CartPole-v1_2/rl_model_10_steps.zip"), "-n", "30")
    train_cartpole(gamma=0.5)
    train_cartpole("-i", "logs/caif/CartPole-v1_4/CartPole-v1.zip", gamma=0.6)
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    results = read_results((tmp_path / "logs").rename(tmp_path / "other/moved"))
    assert results.groupby(["agent", "seed"]).steps.agg(list).to_dict() == {
        ("caif", "run 3"): [10, 20, 30, 40, 50, 60],
        ("caif (gamma=0.5)", "run 4"): [10, 20],
        ("caif (gamma=0.6, resumed_at=20)", "run 5"): [10, 20, 30, 40],
    }
