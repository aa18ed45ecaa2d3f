"""Curves and a table from the evaluations in RL Zoo's log directories."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from sb3_caif.zoo.runs import format_differences, read_history
from sb3_caif.zoo.sweep import find_finished_runs

COLUMNS = ["task", "agent", "seed", "steps", "return"]
PANELS_PER_ROW = 4
UUID_SUFFIX = re.compile(r"_[0-9a-f-]{36}$")  # what the zoo's --uuid adds to a directory


def read_results(source: str | os.PathLike) -> pd.DataFrame:
    """One row per evaluation of each run, from a log directory or the ``results.csv`` of an earlier report.

    A run that no sweep made has its directory's number in place of a seed. A run and its ``-i`` continuations are one
    run. Where an algorithm's runs on a task differ in their settings, the agent's name shows the differences.
    """
    source = Path(source)
    if source.is_file():
        results = pd.read_csv(source, dtype={"seed": str})
        if missing := [column for column in COLUMNS if column not in results]:
            raise ValueError(f"{source} lacks the columns {missing}. Its first line should be {','.join(COLUMNS)}.")
        return results[COLUMNS].dropna(how="all").astype({"steps": int, "return": float})
    rows = list(_read_rows(source.resolve()))
    if not rows:
        raise ValueError(f"{source} holds no <algo>/<run>/evaluations.npz. Were the runs shorter than --eval-freq?")
    return pd.DataFrame(sorted(rows), columns=COLUMNS)


def _read_rows(log_directory: Path) -> Iterator[tuple[str, str, str, int, float]]:
    sweep_runs, groups = find_finished_runs(log_directory), defaultdict(list)
    histories = {file.parent: read_history(file.parent) for file in log_directory.glob("*/*/evaluations.npz")}
    continued = {directory for history in histories.values() for directory in history.ancestors}
    for directory in histories.keys() - continued:
        groups[UUID_SUFFIX.sub("", directory.name).rpartition("_")[0], directory.parent.name].append(directory)
    for (task, algo), directories in groups.items():
        for directory in directories:
            history, run = histories[directory], sweep_runs.get(directory)
            agent = algo + format_differences(history.settings, [histories[other].settings for other in directories])
            seed = str(run.seed) if run else f"run {directory.name.removeprefix(f'{task}_')}"
            yield from ((task, agent, seed, step, score) for step, score in history.evaluations)


def _pivot_by_seed(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns by step and seed, at the steps that every seed was evaluated at."""
    curves = runs.pivot(index="steps", columns="seed", values="return").dropna()
    if curves.empty:
        raise ValueError(f"The runs of {runs.agent.iloc[0]} on {runs.task.iloc[0]} share no evaluation step.")
    return curves


def format_table(results: pd.DataFrame) -> str:
    """Markdown: the last return of each agent on each task."""
    lines = ["| Task | Agent | Steps | Last return by seed | Mean | Standard deviation |", "| --- " * 6 + "|"]
    notes = []
    for (task, agent), runs in results.groupby(["task", "agent"]):
        last = _pivot_by_seed(runs).iloc[-1]
        *scores, mean, std = (
            f"{x:.0f}" if abs(x) >= 100 else f"{x:.3g}" for x in (*last, last.mean(), last.std(ddof=0))
        )
        final_steps = runs.groupby("seed").steps.max()
        if final_steps.max() > last.name:
            notes.append(f"\n{agent} on {task} is cut short to match its shortest run, {final_steps.idxmin()}.")
        lines.append(f"| {task} | {agent} | {last.name:,} | {', '.join(scores)} | {mean} | {std} |")
    return "\n".join(lines + notes)


def plot_curves(results: pd.DataFrame) -> Figure:
    """A panel per task: each agent's mean return, in a band from its worst seed to its best."""
    tasks, agents = results.groupby("task"), sorted(set(results.agent))
    columns, rows = min(len(tasks), PANELS_PER_ROW), math.ceil(len(tasks) / PANELS_PER_ROW)
    figure, lines = Figure((max(3.4 * columns, 6), 2.8 * rows + 0.4), layout="constrained"), {}
    for panel, (task, task_results) in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, columns, panel, title=task, xlabel="thousand steps", ylabel="return")
        for agent, runs in task_results.groupby("agent"):
            seeds, color = _pivot_by_seed(runs), f"C{agents.index(agent)}"
            steps = seeds.index / 1000
            (lines[agent],) = axes.plot(steps, seeds.mean(axis=1), ".-", color=color)
            axes.fill_between(steps, seeds.min(axis=1), seeds.max(axis=1), color=color, alpha=0.15, linewidth=0)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=PANELS_PER_ROW, frameon=False)
    return figure


def report(source: str | os.PathLike, out: str | os.PathLike = "report") -> str:
    """Write ``curves.png``, ``table.md`` and ``results.csv`` in the directory ``out``, and return the table."""
    results, out = read_results(source), Path(out)
    text = format_table(results)
    out.mkdir(parents=True, exist_ok=True)
    plot_curves(results).savefig(out / "curves.png")
    (out / "table.md").write_text(text + "\n", encoding="utf-8")
    if (out / "results.csv").resolve() != Path(source).resolve():
        results.to_csv(out / "results.csv", index=False)
    return text
