"""Runs the checks of ranks.py in two processes, which meet through a file and talk over loopback."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.harness import ROOT


def test_two_processes(tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.torch.ranks"]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path], cwd=ROOT, env=env) for rank in range(2)]
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in ranks:
                process.wait(600)
        failures = [
            f"rank {rank} {'hung' if process.poll() is None else f'ended with status {process.returncode}'} "
            f"in {progress.read_text() if (progress := tmp_path / f'rank{rank}').exists() else 'its start'}"
            for rank, process in enumerate(ranks)
            if process.poll() != 0
        ]
    finally:
        for process in ranks:
            process.kill()
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
