"""The one results format: a CSV file with a row for each measured value."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

RESULTS = Path(__file__).with_name("results.csv")
RUN_KEY = ["task", "agent", "seed"]


class Row(NamedTuple):
    task: str
    agent: str
    seed: int
    steps: int
    metric: str
    value: float


def read_results(path=RESULTS):
    return pd.read_csv(path) if path.exists() else pd.DataFrame(columns=Row._fields)


def write_rows(rows, path=RESULTS):
    """Replace the runs that ``rows`` belong to."""
    old, new = read_results(path), pd.DataFrame(rows).astype({"value": float})
    is_kept = ~old.set_index(RUN_KEY).index.isin(new.set_index(RUN_KEY).index)
    table = pd.concat([old[is_kept], new]) if is_kept.any() else new
    table.sort_values([*RUN_KEY, "steps", "metric"]).to_csv(path, index=False, float_format="%.4g")
