import math

import pytest

from tvmopt.builder import logs as schedules
from tvmopt.runtime.tools import rounds
from tvmopt.tuning import session


@pytest.fixture(autouse=True)
def quick_and_apart(monkeypatch, tmp_path):
    """Small workloads, and no logs but the test's own."""
    monkeypatch.setattr(rounds, "FOOTPRINT", 1 << 20)
    monkeypatch.setattr(rounds, "FINAL_TURNS", 5)
    monkeypatch.setattr(rounds, "SHARE_TURNS", 3)
    monkeypatch.setattr(rounds, "_SHORTEST", 1e-9)
    monkeypatch.setattr(session, "AT_THE_LIMIT", math.inf)
    monkeypatch.setattr(schedules, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(schedules, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(rounds, "default_threads", lambda: 1)
