"""The default thread count."""

import sys
from types import SimpleNamespace

import pytest

from tvmopt.runtime.process import cpus

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, sys.maxsize),
        ("0::/pod/box\n", {"pod/cpu.max": "200000 100000\n", "pod/box/cpu.max": "800000 100000\n"}, 2),
        ("4:memory:/x\n3:cpu,cpuacct:/docker/1\n", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n"}, 4),
        ("3:cpu,cpuacct:/\n", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, sys.maxsize),
        ("", {}, sys.maxsize),
    ],
)
def test_the_quota_of_control_groups(memberships, files, expected, tmp_path):
    for name, text in {**files, "memberships": memberships}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.quota(tmp_path / "memberships", tmp_path) == expected


@pytest.mark.parametrize(
    ("torch_threads", "asked", "expected"),
    [(None, "", 3), (None, "8,2", 8), (64, "", 3), (2, "", 2), (8, "8", 8)],
)
def test_the_quota_holds_unless_the_environment_asks_for_more(torch_threads, asked, expected, monkeypatch):
    monkeypatch.setattr(cpus, "_quota", lambda: 3)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setitem(
        sys.modules, "torch", torch_threads and SimpleNamespace(get_num_threads=lambda: torch_threads)
    )
    assert cpus.default_threads() == expected
