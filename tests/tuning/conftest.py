import pytest

from tvmopt.builder import logs as schedules
from tvmopt.runtime.tools import rounds


@pytest.fixture(autouse=True)
def quick_and_apart(monkeypatch, tmp_path):
    """Small workloads, and no logs but the test's own."""
    monkeypatch.setattr(rounds, "FOOTPRINT", 1 << 20)
    monkeypatch.setattr(rounds, "FINAL_TURNS", 5)
    monkeypatch.setattr(schedules, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(schedules, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(rounds, "default_threads", lambda: 1)
