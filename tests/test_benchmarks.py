"""The benchmark runner runs, and the manual's tables are those of its results."""

import pytest
from results import read_results, write_rows
from tables import PAGES, render_page
from training import train_and_evaluate


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_tables_are_up_to_date(page):
    assert page.read_text(encoding="utf-8") == render_page(page, read_results()), "run benchmarks/run.py tables"


def test_a_run_replaces_its_own_rows_only(tmp_path):
    rows, path = train_and_evaluate("cartpole-vector", "caif", 0, steps=32), tmp_path / "results.csv"
    for seed in (0, 1, 0):
        write_rows([row._replace(seed=seed) for row in rows], path)
    expected = [[seed, 32, metric] for seed in (0, 1) for metric in ("return", "seconds")]
    assert read_results(path)[["seed", "steps", "metric"]].values.tolist() == expected
