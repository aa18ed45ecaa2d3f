"""The manual's tables, generated from the results. Each replaces the lines between two comments that name it."""

import re
from pathlib import Path

from results import read_results
from tasks import TASKS

from sb3_caif import ContrastiveAIF, Dreamer
from sb3_caif.agents.keywords import describe_agent
from sb3_caif.sb3.documentation import format_default

ROOT = Path(__file__).parents[1]
HEADLINE_TASKS = ["robot-push", "pendulum", "ball-in-cup", "push", "clutter", "reacher-hard", "door-key", "fetch-reach"]
COMPARED_AGENTS = ["caif-rssm", "likelihood-aif", "contrastive-dreamer", "dreamer"]
COMPARED_STEPS = {"empty-6x6": 8000, "empty-8x8": 10_000, "reacher-easy": 12_500, "reacher-hard": 12_500}
PEERS = ["ppo", "sac-her"]


def format_table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def format_value(value, metric):
    if metric in ("success", "arrival", "agreement"):
        return f"{value:.0%}"
    return (
        f"{value:,.0f}"
        if abs(value) >= 100
        else f"{value:.2f}"
        if metric == "return" and abs(value) < 10
        else f"{value:.3g}"
    )


def select_last(results, task, agent, metric=None):
    """Each seed's last value."""
    rows = results[
        (results.task == task) & (results.agent == agent) & (results.metric == (metric or TASKS[task].metric))
    ]
    return rows.sort_values("steps").groupby("seed").last()


def format_mean(last):
    return format_value(last.value.mean(), last.metric.iloc[0]) if len(last) else ""


def format_seeds(last):
    return ", ".join(format_value(row.value, row.metric) for row in last.itertuples())


def make_default_table(results):
    rows = []
    for name, task in TASKS.items():
        if len(last := select_last(results, name, "caif")):
            others = [
                select_last(results, name, "caif-planning"),
                *(select_last(results, name, "caif", one) for one in ("agreement", "seconds")),
            ]
            rows.append(
                [
                    f"`{name}`",
                    f"{last.steps.max():,}",
                    task.metric,
                    format_seeds(last),
                    *map(format_mean, (last, *others)),
                ]
            )
    return format_table(
        ["Task", "Steps", "Metric", "By seed", "Mean", "With planning", "Arrival agreement", "Seconds"], rows
    )


def make_headline_table(results):
    rows = [
        [TASKS[name].title, f"{last.steps.max():,}", f"{TASKS[name].metric} {format_mean(last)}", len(last)]
        for name in HEADLINE_TASKS
        if len(last := select_last(results, name, "caif"))
    ]
    return format_table(["Task, with no reward and no settings", "Steps", "Mean result", "Seeds"], rows)


def make_other_table(results):
    agents = ["caif-offline", "caif-demonstrations", "caif-controllable", "caif-paper", "pixel-ai"]
    rows = [
        [
            f"`{name}`",
            f"`{agent}`",
            f"{last.steps.max():,}",
            task.metric,
            format_seeds(last),
            format_mean(select_last(results, name, agent, "seconds")),
        ]
        for agent in agents
        for name, task in TASKS.items()
        if len(last := select_last(results, name, agent))
    ]
    return format_table(["Task", "Agent", "Steps online", "Metric", "By seed", "Seconds"], rows)


def make_comparison_table(results):
    rows = [
        [
            f"`{name}`",
            f"{steps:,}",
            *(format_seeds(select_last(results[results.steps == steps], name, agent)) for agent in COMPARED_AGENTS),
        ]
        for name, steps in COMPARED_STEPS.items()
    ]
    return format_table(["Task", "Steps", *(f"`{agent}`" for agent in COMPARED_AGENTS)], rows)


def find_solving_times(results, name, agent):
    """Each seed's seconds until every later evaluation has the task's ``solved_score``; NaN if the last has not."""
    task, runs = TASKS[name], results[(results.task == name) & (results.agent == agent)]
    table = runs.pivot(index=["seed", "steps"], columns="metric", values="value")
    worst_later_score = table[task.metric][::-1].groupby("seed").cummin()[::-1]
    return table[worst_later_score >= task.solved_score].seconds.groupby("seed").min().reindex(runs.seed.unique())


def make_solving_table(results):
    rows = []
    is_compared = results.agent.isin(PEERS) & results.task.isin(results[results.agent == "caif"].task)
    for name, peer in results[is_compared][["task", "agent"]].drop_duplicates().itertuples(index=False):
        ours, theirs = (find_solving_times(results, name, agent) for agent in ("caif", peer))
        cells = [", ".join(f"{value:.0f}" for value in times).replace("nan", "never") for times in (ours, theirs)]
        ratio = f"{theirs.mean(skipna=False) / ours.mean(skipna=False):.1f}".replace("nan", "")
        rows.append([f"`{name}`", TASKS[name].solved_score, cells[0], f"`{peer}`", cells[1], ratio])
    return format_table(
        ["Task", "Solved at", "`caif`, seconds by seed", "Peer", "Its seconds by seed", "Ratio of means"], rows
    )


def make_timing_table(results):
    rows = [
        [
            task,
            "; ".join(f"{row.agent}: {format_value(row.value, row.metric)} {row.metric}" for row in group.itertuples()),
        ]
        for task, group in results[~results.task.isin(TASKS)].groupby("task")
    ]
    return format_table(["Work", "Measured"], rows)


def make_keyword_table(keywords):
    rows = [[f"`{name}`", format_default(default), description] for name, (_, default, description) in keywords.items()]
    return format_table(["Name", "Default", "Meaning"], rows).replace("``", "`")


def make_rssm_keyword_table(index):
    """Those of every RSSM agent. Where two agents differ, the default is ContrastiveAIF's."""
    tables = [
        describe_agent(Dreamer),
        describe_agent(ContrastiveAIF, encoder="controllable"),
        describe_agent(ContrastiveAIF, world_model="rssm"),
    ]
    return make_keyword_table(tables[0][index] | tables[1][index] | tables[2][index])


TABLES = {
    "keywords": lambda _: make_keyword_table(describe_agent(ContrastiveAIF)[0]),
    "architecture": lambda _: make_keyword_table(describe_agent(ContrastiveAIF)[1]),
    "rssm_keywords": lambda _: make_rssm_keyword_table(0),
    "rssm_architecture": lambda _: make_rssm_keyword_table(1),
    "default": make_default_table,
    "headline": make_headline_table,
    "other": make_other_table,
    "comparison": make_comparison_table,
    "solving": make_solving_table,
    "timing": make_timing_table,
}
PAGES = [ROOT / "README.md", ROOT / "docs/results.md", ROOT / "docs/keywords.md"]


def render_page(page, results):
    """The page's text with every table up to date."""
    pattern = r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)"
    text = page.read_text(encoding="utf-8")
    return re.sub(
        pattern, lambda match: f"{match[1]}\n{TABLES[match[2]](results)}\n\n{match[3]}", text, flags=re.DOTALL
    )


def write_tables():
    for page in PAGES:
        page.write_text(render_page(page, read_results()), encoding="utf-8")
