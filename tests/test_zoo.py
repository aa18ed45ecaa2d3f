"""RL Zoo's own scripts, run as subprocesses from an empty folder."""

import os
import subprocess
import sys
import warnings

import gymnasium as gym
import optuna
import pytest

from sb3_caif import ContrastiveAIF
from sb3_caif.zoo.hyperparams import hyperparams_file
from sb3_caif.zoo.registration import ALGORITHMS
from sb3_caif.zoo.search import sample_hyperparams

QUICK = ("-n", "64", "--num-threads", "1", "-params", "learning_starts:32", "batch_size:4")


@pytest.fixture
def python(tmp_path):
    def run(*arguments, **environ):
        environ = os.environ | {"SDL_VIDEODRIVER": "dummy"} | environ
        result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environ, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def zoo(python):
    return lambda script, *arguments: python("-m", f"rl_zoo3.{script}", "--algo", "caif", *arguments)


def test_the_bare_command_balances_cartpole(zoo, tmp_path):
    output = zoo("train", "--seed", "0", "--num-threads", "1", "--eval-freq", "10000")
    assert float(output.split("episode_reward=")[-1].split()[0]) >= 475
    assert "Episode Reward" in zoo("enjoy", "-f", "logs", "-n", "500", "--no-render")


@pytest.mark.parametrize("task", ["caif/MiniGrid-Empty-6x6-v0", "caif/Reacher-Hard-v0"])
def test_train_enjoy_and_record(zoo, task, tmp_path):
    zoo("train", "--env", task, *QUICK)
    assert "Loading logs" in zoo("enjoy", "--env", task, "-f", "logs", "-n", "5")
    zoo("record_video", "--env", task, "-f", "logs", "-n", "5")
    assert next(tmp_path.rglob("*.mp4")).stat().st_size > 0


@pytest.mark.parametrize("task", ["caif/MiniGrid-Empty-8x8-v0", "caif/Reacher-Easy-v0"])
def test_subprocess_environments_then_resuming_with_replay(zoo, task, tmp_path):
    quick = (*QUICK, "updates_per_step:0.25")
    zoo("train", "--env", task, "--vec-env", "subproc", "--save-replay-buffer", "--eval-freq", "-1", *quick, "n_envs:2")
    (first,) = tmp_path.rglob("*.zip")
    assert "Loading replay buffer" in zoo("train", "--env", task, "-i", str(first), *quick)
    (second,) = set(tmp_path.rglob("*.zip")) - {first}
    assert [ContrastiveAIF.load(path)._n_updates for path in (first, second)] == [16, 32]  # no second warm-up


def test_optimize(zoo, tmp_path):
    assert "Best trial" in zoo("train", "-optimize", "--n-trials", "2", "--no-optim-plots", *QUICK)
    assert "params_horizon" in next(tmp_path.rglob("report*.csv")).read_text()


@pytest.mark.parametrize("algo", ["likelihood_aif", "contrastive_dreamer", "dreamer"])
def test_the_other_agents_train_on_the_zoos_default_task(python, algo, tmp_path):
    python("-m", "rl_zoo3.train", "--algo", algo, *QUICK)
    assert ALGORITHMS[algo].load(next(tmp_path.rglob("*.zip")))._n_updates == 12


def test_pixel_ai_trains_and_is_enjoyed(python):
    task = ("--algo", "pixel_ai", "--env", "caif/Arm-Pose-v0", "--num-threads", "1")
    python(
        "-m", "rl_zoo3.train", *task, "-n", "128", "--vec-env", "subproc", "-params", "learning_starts:64", "n_envs:2"
    )
    assert "Episode Reward" in python("-m", "rl_zoo3.enjoy", *task, "-f", "logs", "-n", "200", "--no-render")


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_search_space_gives_valid_keywords(algo):
    trial = optuna.create_study().ask()
    keywords = sample_hyperparams(ALGORITHMS[algo], trial, 4, 1, {})
    with gym.make("caif/Arm-Pose-v0") as env, warnings.catch_warnings(action="ignore"):
        model = ALGORITHMS[algo]("CnnPolicy", env, **keywords)
    assert {name: getattr(model, name) for name in keywords} == trial.params
    assert ("reward_weight" in keywords) == algo.endswith("dreamer")


def test_conf_selects_the_paper_preset(zoo):
    conf = ("-conf", str(hyperparams_file("caif", "paper")))
    assert "'encoder': 'paper'" in zoo("train", "--env", "caif/MiniGrid-Empty-6x6-v0", *conf, "-n", "10")


def test_the_hook_imports_nothing_heavy(python):
    python(
        "-c",
        "import sys; assert {'sb3_caif_zoo_hook', 'numpy', 'sb3_caif'} & set(sys.modules) == {'sb3_caif_zoo_hook'}",
    )


def test_the_hook_can_be_turned_off_and_register_respects_the_zoo(python):
    code = """
from rl_zoo3 import ALGOS
assert "caif" not in ALGOS
import sb3_caif.zoo
ALGOS["caif"] = dict
sb3_caif.zoo.register()
assert ALGOS.pop("caif") is dict
sb3_caif.zoo.register()
assert ALGOS["caif"] is sb3_caif.ContrastiveAIF
"""
    assert "already has an algorithm 'caif'" in python("-c", code, SB3_CAIF_ZOO_HOOK="0")


def test_a_broken_install_warns_and_leaves_the_zoo_usable(python):
    assert "could not register" in python("-c", "import sys; sys.modules['sb3_caif'] = None; import rl_zoo3")
