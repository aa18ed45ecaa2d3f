"""``python -m sb3_caif``: train, evaluate, export, sweep and report."""

import argparse
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym

from sb3_caif import commands
from sb3_caif.agents.named import AGENTS
from sb3_caif.zoo.hyperparams import PRESETS
from sb3_caif.zoo.report import report
from sb3_caif.zoo.sweep import sweep


def _add_dataset_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    train = add_parser("train", help="learn from recordings")
    evaluate = add_parser("evaluate", help="play episodes, or draw what an agent imagines")
    export = add_parser("export", help="write an agent as an ONNX graph")
    for parser in (evaluate, export):
        parser.add_argument("agent", type=Path, help="a saved ContrastiveAIF")
    for parser in (train, evaluate):
        parser.add_argument("--dataset", required=parser is train, help="a Minari id or a LeRobot v3 directory")
        parser.add_argument("--goal", type=Path, help="a goal picture; with a dataset, a GIF is saved beside the agent")
        parser.add_argument("--mask", type=Path, help="a picture that is white where the goal matters")
        parser.add_argument("--seed", type=int)
    train.add_argument("-o", "--output", type=Path, default="agent.zip", help="default: agent.zip")
    train.add_argument("--updates", type=int, default=4000, help="gradient steps (default: 4000)")
    train.add_argument("--goal-keys", nargs="+", help="the keys that goals will be for (default: every camera)")
    train.add_argument(
        "--set", nargs="+", action="extend", default=[], dest="settings", metavar="NAME=VALUE", help="keywords"
    )
    train.add_argument("--device", default="auto")
    evaluate.add_argument("--env", dest="env_id", help="a Gymnasium id")
    evaluate.add_argument("--episodes", type=int, default=20, help="default: 20")
    evaluate.add_argument("--gym-packages", nargs="+", default=[], help="modules that register the environment")
    export.add_argument("-o", "--output", type=Path, help="default: the agent's name, with .onnx")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m sb3_caif")
    subparsers = parser.add_subparsers(dest="command", required=True)
    _add_dataset_commands(subparsers.add_parser)
    train = subparsers.add_parser(
        "sweep", help="train agents x tasks x seeds", epilog="Arguments after -- are passed on to rl_zoo3.train."
    )
    ours = [agent.algorithm_name for agent in AGENTS]
    train.add_argument("--algos", nargs="+", default=ours, help=f"RL Zoo names (default: {' '.join(ours)})")
    train.add_argument("--envs", nargs="+", required=True, help="Gymnasium ids")
    train.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    train.add_argument("-f", "--logs", default="logs", help="the log folder (default: logs)")
    train.add_argument("--preset", choices=PRESETS, default="default")
    train.add_argument("--jobs", type=int, help="runs at a time (default: one per core)")
    train.add_argument("--ray", metavar="ADDRESS", dest="ray_address", help="run on this Ray cluster, or on 'local'")
    summary = subparsers.add_parser("report", help="turn a sweep's logs into curves and a table")
    summary.add_argument("source", nargs="?", default="logs", help="a log folder, or an earlier results.csv")
    summary.add_argument("-o", "--out", default="report", help="the folder to write to (default: report)")
    return parser


def main(arguments: list[str]) -> int:
    """Run a command and return its exit status."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = vars(_build_parser().parse_args(arguments[:split]))
    command = options.pop("command")
    try:
        if command in ("train", "evaluate", "export"):
            getattr(commands, command)(**options)
        elif command == "report":
            print(report(**options))
        elif failed := sweep(**options, arguments=arguments[split + 1 :]):
            raise ValueError(
                f"{len(failed)} run(s) failed: {', '.join(map(str, failed))}. The same command retries them."
            )
    except (ValueError, OSError, ModuleNotFoundError, gym.error.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = " The same command goes on with the unfinished runs." if command == "sweep" else ""
        print(f"Interrupted.{hint}", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, signal.default_int_handler)  # so that the runs end too
    sys.exit(main(sys.argv[1:]))
