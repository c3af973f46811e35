"""The three routes to a tuning log. The emulator's times mean nothing, so no test looks at them."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from tests.cuda.test_bundles import PLAIN_SGD
from tests.tuning.test_rpc import farm  # noqa: F401
from tvmopt.compiler import targets
from tvmopt.runtime.devices.cuda import driver
from tvmopt.runtime.tools import rounds
from tvmopt.schedules import cuda
from tvmopt.tuning import rpc

TUNE = ["tune", *PLAIN_SGD, "--target", "cuda", "--logs", "logs", "--trials", "2"]
SMALL = """
rounds._workloads = lambda *_: dict.fromkeys(rounds.SHARES, [(2, 256)])
rounds._AWKWARD, rounds.FINAL_TURNS = rounds._AWKWARD[:-1], 3
"""


@pytest.fixture(autouse=True)
def small_workloads(monkeypatch):
    for name in ("_workloads", "_AWKWARD", "FINAL_TURNS"):
        monkeypatch.setattr(rounds, name, getattr(rounds, name))
    exec(SMALL)


def check_log(result):
    log = json.loads(Path(result["log"]).read_text())
    assert (result["target"], result["trials"], result["failed"]) == (targets.find("cuda").name, 2, 0)
    assert log["hardware"] == [driver.description(0)]
    assert log["winner"]["knobs"].keys() == asdict(cuda.default(4)).keys()


def test_on_the_local_gpu(gpu, cli):
    check_log(*cli.json(*TUNE))
    cli("build", *PLAIN_SGD, "--target", "cuda", "--logs", "logs", "-o", "out")
    [target] = cli.json("inspect", "out")["targets"]
    assert target["kernels"][0]["schedule"]["source"].startswith("tuned")


def test_in_an_exported_round(gpu, cli):
    cli(*TUNE, "--export", "round")
    cli("time", "round")
    check_log(*cli.json(*TUNE, "--import", "round"))


@pytest.mark.slow
def test_over_rpc(gpu, cli, monkeypatch, request, tmp_path):
    for name, value in gpu.environment.items():
        monkeypatch.setenv(name, value)
    program = shutil.copytree(rpc._HERE, tmp_path / "tuning") / "worker.py"
    program.write_text(f"from tvmopt.runtime.tools import rounds\n{SMALL}\n{program.read_text()}")
    monkeypatch.setattr(rpc, "_HERE", program.parent)
    check_log(*cli.json(*TUNE, "--rpc", request.getfixturevalue("farm").address))
