"""The benchmark and `check-gpu`, as far as they go with no GPU."""

import os
import re
import shlex
import subprocess

import pytest
import torch

from benchmarks import cuda
from tests.harness import ROOT


def test_the_benchmark_runs_every_case_and_judges_it(capsys, monkeypatch):
    monkeypatch.setattr(cuda, "interleave", lambda runners, *_: {"ours": [1.0], "rival": [2.0]})
    assert not cuda.report(cuda.cases(1024, [(3, 5), (7,)]), "cpu", rounds=1)
    verdicts = re.findall(r"\| ([\d.]+) \(.*, (\w+) \|", capsys.readouterr().out)
    assert verdicts == [("7.00", "met"), ("2.00", "met"), *[("2.00", "missed")] * 2, ("2.00", "met")]


def test_the_benchmark_times_steps_that_move_the_weights():
    row, _ = cuda.compare(next(cuda.cases(1024, [])), "cpu", rounds=1)
    assert float(row.split("|")[2]) > 0
    with pytest.raises(SystemExit, match="left some weights"):
        cuda._optimizer(torch.optim.SGD, [(3,)], "cpu", lr=0)


@pytest.fixture
def check_gpu(tmp_path):
    """Runs it with programs that record their arguments, and fail if those have some word."""

    def run(failing):
        for name in ("python3", "nvcc", "compute-sanitizer"):
            record = f'echo "${{@@Q}}" >> {shlex.quote(str(tmp_path / "calls"))}'
            (tmp_path / name).write_text(f'#!/usr/bin/env bash\n{record}\n[[ "$*" != *{failing}* ]]\n')
            (tmp_path / name).chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run(
            ROOT / "tests/cuda/check-gpu", env=env, capture_output=True, text=True, check=False
        )
        return done, list(map(shlex.split, (tmp_path / "calls").read_text().splitlines()))

    return run


def test_it_stops_at_once_with_no_gpu(check_gpu):
    done, calls = check_gpu("is_available")
    assert (done.returncode, len(calls)) == (2, 1) and "need a GPU" in done.stderr


def test_it_goes_on_after_a_failure_and_reports_it(check_gpu):
    done, calls = check_gpu("memcheck")
    assert done.returncode == 1 and re.findall("FAILED: (.*)", done.stdout) == ["memcheck"]
    assert sum("tests/cuda/graphs" in call for call in calls) == 2
    assert calls[-1] == ["-m", "benchmarks.cuda"]


def test_its_tuning_commands_are_understood(check_gpu, cli):
    done, calls = check_gpu("nothing")
    commands = [call[2:] for call in calls if call[:3] == ["-m", "tvmopt", "tune"]]
    assert done.returncode == 0 and len(commands) == 2
    for command in commands:
        # The times are the last thing that it looks at.
        offline = ["sm_90" if word == "cuda" else word for word in command]
        assert "absent.json" in cli.refusal(*offline, "--import", "absent.json")
