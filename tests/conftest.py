import functools
import os
import zlib

import pytest
import torch as th
from helpers import VARIANTS, make_small_agent

os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa's threads would compete with the other test worker


@pytest.fixture(autouse=True, scope="session")
def use_one_thread():
    th.set_num_threads(1)


def pytest_generate_tests(metafunc):
    """A test that takes a `variant` runs on the default agent and on one of the four RSSM agents, chosen by its name.

    One that is marked `every_variant` runs on all five.
    """
    is_given = any("variant" in marker.args[0] for marker in metafunc.definition.iter_markers("parametrize"))
    if "variant" in metafunc.fixturenames and not is_given:
        default, *others = VARIANTS
        if not metafunc.definition.get_closest_marker("every_variant"):
            others = [others[zlib.crc32(metafunc.function.__name__.encode()) % len(others)]]
        metafunc.parametrize("variant", [default, *others])


@pytest.fixture
def agent(variant):
    return VARIANTS[variant]


@pytest.fixture
def make_agent(variant):
    """Builds a tiny one."""
    return functools.partial(make_small_agent, variant=variant)
