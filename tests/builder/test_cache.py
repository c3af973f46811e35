"""The cache of kernels that are compiled on demand."""

import dataclasses

import numpy as np
import pytest

import tvmopt
from tests.harness import refused
from tvmopt.builder import cache
from tvmopt.builder.logs import Schedule


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """The folder of an empty cache."""
    monkeypatch.setenv("TVMOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_loaded", {})
    return tmp_path / "cache" / "kernels"


def assert_steps():
    weight = np.zeros(100, np.float32)
    tvmopt.create("sgd", [weight], lr=2).step([np.ones(100, np.float32)])
    assert np.all(weight == -2)


@pytest.mark.parametrize("pattern", ["manifest.json", "*.so"])
def test_a_damaged_kernel_is_compiled_again(kernels, pattern):
    assert_steps()
    [path] = kernels.rglob(pattern)
    whole = path.read_bytes()
    path.unlink()  # this process has the module mapped
    path.write_bytes(whole[: len(whole) // 2])
    cache._loaded.clear()
    assert_steps()
    assert [len(found.read_bytes()) for found in kernels.rglob(pattern)] == [len(whole)]


def test_a_new_optimizer_takes_a_schedule_tuned_since_the_last(kernels, monkeypatch):
    assert_steps()
    assert_steps()
    assert len(list(kernels.iterdir())) == 1
    untuned = cache.schedule_for

    def tuned(*arguments):
        knobs = untuned(*arguments).knobs
        return Schedule(dataclasses.replace(knobs, unroll=2 if knobs.unroll == 1 else 1), "tuned")

    monkeypatch.setattr(cache, "schedule_for", tuned)
    assert_steps()
    assert len(list(kernels.iterdir())) == 2


def test_a_cache_that_cannot_be_written_says_how_to_move_it(kernels):
    kernels.parent.write_text("a file")
    with refused(OSError, "TVMOPT_CACHE", str(kernels)):
        assert_steps()
