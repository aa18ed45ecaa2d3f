"""Runs benchmarks, one thread each, and writes the manual's tables from their results."""

import argparse
import itertools
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", LP_NUM_THREADS="0", SDL_VIDEODRIVER="dummy")

from agents import AGENTS
from results import RESULTS, RUN_KEY, read_results, write_rows
from tables import write_tables
from tasks import FULL_SUITE, QUICK_SUITE, TASKS
from timing import TIMINGS
from training import train_and_evaluate

SEEDS = {"quick": [0], "full": [311, 312, 313]}  # tune on seeds under 100, and never on those of the full suite
QUICK_RESULTS = Path(__file__).parents[1] / "logs" / "quick.csv"


def run_suite(options):
    pairs = QUICK_SUITE if options.suite == "quick" else FULL_SUITE
    if options.tasks or options.agents:
        pairs = list(itertools.product(options.tasks or dict(pairs), options.agents or ["caif"]))
    path = QUICK_RESULTS if options.suite == "quick" else RESULTS
    path.parent.mkdir(exist_ok=True)
    finished = set() if options.suite == "quick" else set(read_results(path)[RUN_KEY].itertuples(index=False))
    runs = [(*pair, seed) for seed in options.seeds or SEEDS[options.suite] for pair in pairs]
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        futures = [
            pool.submit(train_and_evaluate, *run, options.steps, options.gif) for run in runs if run not in finished
        ]
        for future in as_completed(futures):
            write_rows(rows := future.result(), path)
            last = ", ".join(f"{row.metric} {row.value:.4g}" for row in rows if row.steps == rows[-1].steps)
            print(*rows[0][:3], f"at {rows[-1].steps} steps: {last}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["quick", "full", "timing", "tables"], help="full skips the runs that it has")
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, *TIMINGS])
    parser.add_argument("--agents", nargs="+", choices=AGENTS)
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--steps", type=int, help="in place of each task's own budget")
    parser.add_argument("--gif", type=Path, help="for one run: where to save its first three evaluation episodes")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time (default: one per core)")
    options = parser.parse_args()
    if options.suite == "timing":
        for name in options.tasks or TIMINGS:
            if rows := list(TIMINGS[name]()):
                write_rows(rows)
                print(*(f"{row.task}, {row.agent}: {row.value:.4g} {row.metric}" for row in rows), sep="\n", flush=True)
    elif options.suite == "tables":
        write_tables()
    else:
        run_suite(options)


if __name__ == "__main__":
    main()
