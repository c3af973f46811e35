"""What the package loads, and what it leaves in the caller's process."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import WITHOUT_TORCH, python

HEAVY = "import sys; print(*filter(sys.modules.get, ['tvm', 'xgboost', 'torch', 'rich', 'typer']))"


def test_importing_the_package_loads_no_compiler():
    assert python("-c", f"import tvmopt; {HEAVY}").split() == []


def test_a_bundle_steps_without_any_compiler(adamw_bundle):
    script = f"""
import sys, numpy as np, tvmopt
weight = np.zeros(3, np.float32)
tvmopt.load(sys.argv[1]).create("adamw", [weight], lr=2).step([np.ones(3, np.float32)])
assert np.allclose(weight, -2)
{HEAVY}
"""
    env = {**os.environ, "PATH": "", "CC": "absent"}
    assert python("-c", WITHOUT_TORCH + script, adamw_bundle, env=env).split() == []


UNDISTURBED = """
import logging, os
import numpy as np

def surroundings():
    tiny = np.array([1e-40], np.float32) * np.float32(0.5)  # zero if subnormals are flushed
    root = logging.getLogger()
    return tiny.tobytes(), os.sched_getaffinity(0), {**os.environ}, os.getcwd(), root.level, root.handlers[:]

before = surroundings()
import tvmopt
weight = np.zeros(1 << 21, np.float32)
tvmopt.create("sgd", [weight], lr=1, threads=2).step([np.ones_like(weight)])
assert np.all(weight == -1)
assert surroundings() == before, [(a, b) for a, b in zip(before, surroundings()) if a != b]
"""


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_two_processes_fill_one_cold_cache_and_are_left_as_found(tmp_path):
    # A fresh environment, since this process may already hold whatever an import would add.
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "CC") if name in os.environ}
    env["TVMOPT_CACHE"] = str(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: python("-c", WITHOUT_TORCH + UNDISTURBED, env=env), range(2))) == [
            "",
            "",
        ]
    assert any(tmp_path.iterdir())
