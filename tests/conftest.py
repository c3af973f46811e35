import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# A first use compiles a kernel, so no example has a deadline.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="run only N of the selected cases")
    parser.addoption("--sample-seed", default="0", metavar="TEXT", help="decides which cases --sample takes")


def pytest_report_header(config):
    if config.option.sample is not None:
        return f"sampled with --sample {config.option.sample} --sample-seed {config.option.sample_seed}"
    return None


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    """The sample takes a case of each test before a second of any, so that no large grid crowds it."""
    if config.option.sample is None:
        return
    drawn = [item for item in items if not any(x.args[:1] == (True,) for x in item.iter_markers("skipif"))]
    random.Random(config.option.sample_seed).shuffle(drawn)
    seen, turns = Counter(), {}
    for item in drawn:
        seen[test := item.nodeid.partition("[")[0]] += 1
        turns[item] = seen[test]
    chosen = set(sorted(drawn, key=turns.get)[: config.option.sample])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_configure(config):
    """Give the run a cache of its own, which its workers and child processes inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore Ctrl-C
    if not os.environ.get("TVMOPT_CACHE"):
        cache = os.environ["TVMOPT_CACHE"] = tempfile.mkdtemp(prefix="tvmopt-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def adamw_bundle(tmp_path_factory):
    """The folder of a default float32 AdamW bundle. Tests must not change it."""
    import tvmopt

    return tvmopt.build(["adamw"], tmp_path_factory.mktemp("adamw") / "bundle")


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """A default AdamW build with its C library and its wheel. Tests must not change it."""
    import tvmopt

    return tvmopt.build("adamw", tmp_path_factory.mktemp("shipped") / "a folder", c=True, wheel="my_adamw")


@pytest.fixture(autouse=True)
def forget_own_rules(monkeypatch):
    """A rule that a test defines is gone from the registry afterwards."""
    registry = sys.modules.get("tvmopt.rules.registry")
    if registry:
        monkeypatch.setattr(registry, "_users", dict(registry._users))
