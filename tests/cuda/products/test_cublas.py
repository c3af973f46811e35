"""Rules with matrix products. In the emulator, three plain loops stand in for cuBLAS."""

import subprocess

import numpy as np
import pytest

import tvmopt
from tests.harness import normal, refused
from tests.products.reference import STEPS
from tvmopt.builder import cache
from tvmopt.runtime.devices.cuda import driver

SHAPES = [(5, 40), (33, 7), (1, 3), (0, 2)]


@pytest.mark.parametrize(
    ("rule", "dtype", "options"),
    [
        ("muon", np.float32, {"ns_steps": 3}),
        pytest.param("normuon", np.float32, {}, marks=pytest.mark.slow),
        pytest.param("muon_adamw", np.float64, {"ns_steps": 4}, marks=pytest.mark.slow),
    ],
)
def test_against_float64(gpu, rng, rule, dtype, options):
    starts = [normal(rng, shape, dtype, 0.1) for shape in SHAPES + [(9,)] * (rule == "muon_adamw")]
    weights = [gpu.put(start.T).T if i == 1 else gpu.put(start) for i, start in enumerate(starts)]
    opt = tvmopt.create(rule, weights, lr=0.1, skip_nonfinite=True, **options)
    expected, states = [start.astype(np.float64) for start in starts], [{} for _ in starts]
    for _ in range(2):
        grads = [normal(rng, start.shape, dtype) for start in starts]
        assert not opt.step([gpu.put(grad * np.inf) for grad in grads])
        assert opt.step([gpu.put(grad) for grad in grads])
        for i in (i for i, grad in enumerate(grads) if grad.size):
            expected[i] = STEPS[rule](expected[i], grads[i].astype(np.float64), states[i], lr=0.1, **options)
    for weight, answer in zip(weights, expected, strict=True):
        np.testing.assert_allclose(gpu.get(weight), answer, 0, 3e-6 if dtype == np.float32 else 1e-13)


def test_the_products_go_to_cublas_on_the_caller_s_stream_without_a_wait(emulator, rng):
    weight, grad = (emulator.put(normal(rng, (6, 9))) for _ in range(2))
    opt = tvmopt.create("muon", [weight])
    opt.step([grad])
    before = emulator.variable("products").value
    with emulator.never_waiting(), emulator.other_stream():
        opt.step([grad])
    assert emulator.variable("products").value == before + 15


@pytest.mark.slow
def test_a_cublas_that_is_loaded_wins_over_a_newer_one(emulator, rng, monkeypatch, tmp_path):
    unusable = tmp_path / "newer.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", unusable], input=b"int nothing;", check=True)
    monkeypatch.setattr(driver, "BLAS", (str(unusable), *driver.BLAS))
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setenv("TVMOPT_CACHE", str(tmp_path))
    weight, grad = (emulator.put(normal(rng, (6, 9))) for _ in range(2))
    before = emulator.variable("products").value
    tvmopt.create("muon", [weight]).step([grad])
    emulator.get(weight)
    assert emulator.variable("products").value == before + 15


@pytest.mark.slow
def test_without_cublas_nothing_is_written(emulator, rng, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "BLAS", (str(tmp_path / "absent.so"),))
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setenv("TVMOPT_CACHE", str(tmp_path))
    starts = [normal(rng, 5), normal(rng, (5, 5))]
    weights = [*map(emulator.put, starts)]
    with refused(tvmopt.Error, "muon_adamw", "cuBLAS"):
        tvmopt.create("muon_adamw", weights).step([*map(emulator.put, starts)])
    for weight, start in zip(weights, starts, strict=True):
        np.testing.assert_array_equal(emulator.get(weight), start)
