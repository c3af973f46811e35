import os
import shutil
import sys
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# A first use compiles a kernel, so no example has a deadline.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Give the run a cache of its own, which its workers and child processes inherit."""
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
