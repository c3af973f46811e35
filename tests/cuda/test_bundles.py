"""Bundles, wheels and source for CUDA targets."""

import json
import os
import platform
import struct
import sys
import zipfile

import numpy as np
import pytest

import tvmopt
from tests.cuda.support import needs_gpu, needs_nvcc, problem, run
from tests.deploy import tools
from tests.harness import refused
from tvmopt.compiler import targets
from tvmopt.compiler.cuda import nvcc

PLAIN_SGD = ["sgd", "--set", "momentum=false"]
PTX, MACHINE_CODE = 1, 2


def images(library):
    """The kind and the architecture of each entry in a module's fatbin."""
    data = library.read_bytes()
    start = data.index(struct.pack("<IH", 0xBA55ED50, 1))
    header, size = struct.unpack_from("<HQ", data, start + 6)
    place, found = start + header, set()
    while place < start + header + size:
        kind, _, entry_header, entry_size = struct.unpack_from("<HHIQ", data, place)
        found.add((kind, *struct.unpack_from("<I", data, place + 28)))
        place += entry_header + entry_size
    return found


def on_device(wheel, *arguments, **environment):
    """Runs a Python that has the wheel's package, and can import no compiler."""
    home = wheel.parent / "site"
    zipfile.ZipFile(wheel).extractall(home)
    (home / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(tvm=None, tvmopt=None, torch=None)"
    )
    env = {**os.environ, "PYTHONPATH": str(home), **environment}
    return tools.run(sys.executable, *arguments, cwd=home, env=env)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (" SM_90 ", "sm_90"),
        ("sm-89", "sm_89"),
        ("sm_90a", "sm_90"),
        ("sm_120_fast_math", "sm_120-fast-math"),
        ("Jetson_Orin", "jetson-orin"),
        ({"kind": "cuda", "arch": "sm_80"}, "sm_80"),
        ("nvidia/nvidia-h100", "sm_90"),
    ],
)
def test_target_names(given, name):
    assert targets.find(given).name == name


@pytest.mark.parametrize(
    ("given", "words"), [("sm_61", "too old"), ("sm_9", "sm_90"), ("jetson", "jetson-orin")]
)
def test_bad_target_names(given, words):
    with refused(ValueError, words):
        targets.find(given)


def test_no_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with refused(RuntimeError, "nvcc", "CUDA_HOME"):
        nvcc.find()


def test_cuda_home_wins_over_the_path(cli, tmp_path, monkeypatch):
    cli("build", *PLAIN_SGD, "-o", "out", "--target", "sm_90", "--emit-source")
    for home in ("chosen", "other"):
        (tmp_path / home / "bin").mkdir(parents=True)
        (tmp_path / home / "bin/nvcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "other/bin"), prepend=":")
    for home, found in ("chosen", "chosen"), ("absent", "other"):
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / home))
        assert nvcc.find() == str(tmp_path / found / "bin/nvcc")
        assert nvcc.find() in tools.run("make", "-n", "-C", tmp_path / "out", "kernels.fatbin")


@needs_nvcc
def test_a_gpu_newer_than_nvcc_gets_its_newest_ptx(cli, tmp_path):
    known = tools.run(nvcc.find(), "--list-gpu-arch").split()
    newest = max(int(name.removeprefix("compute_")) for name in known)
    cli("build", *PLAIN_SGD, "-o", "out", "--target", f"sm_{newest + 10}")
    [library] = (tmp_path / "out").glob("*.so")
    assert images(library) == {(PTX, newest)}


@needs_gpu
def test_older_ptx_alone_runs_on_hardware(cli, monkeypatch):
    monkeypatch.setattr(nvcc, "_ask", lambda *_: "compute_75")
    cli("build", *PLAIN_SGD, "-o", "out", "--target", "cuda")
    assert cli.json("verify", "out")["passed"]


def test_a_gpu_older_than_nvcc_is_refused_by_name(tmp_path, monkeypatch):
    (program := tmp_path / "bin/nvcc").parent.mkdir()
    program.write_text("#!/bin/sh\necho compute_100 compute_75\n")
    program.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with refused(RuntimeError, "sm_75 and later", "sm_70", "CUDA 12"):
        nvcc.write_image(tmp_path / "kernels.cu", targets.find("sm_70"), tmp_path / "image")


_LOAD = """
import gpu_sgd, tvm_ffi
for path in gpu_sgd.FOLDER.glob("*.so"):
    print(tvm_ffi.load_module(path).implements_function("sgd_f32_jobs"))
assert "libcudart" not in open("/proc/self/maps").read()
"""


@needs_nvcc
@pytest.mark.parametrize("numbers", [(80, 90), pytest.param((87, 89), marks=pytest.mark.slow)])
def test_a_bundle_holds_machine_code_and_ptx(cli, tmp_path, numbers):
    names = ",".join(f"sm_{number}" for number in numbers)
    cli("build", *PLAIN_SGD, "-o", "out", "--target", names, "--wheel", "gpu_sgd")
    for number in numbers:
        [library] = (tmp_path / "out").glob(f"sm_{number}-*.so")
        assert images(library) == {(MACHINE_CODE, number), (PTX, number)}
    [wheel] = (tmp_path / "out").glob("*.whl")
    assert on_device(wheel, "-c", _LOAD).split() == ["True"] * 2


@needs_nvcc
def test_source_for_a_jetson_builds(cli, tmp_path):
    cli("build", *PLAIN_SGD, "--rows", "-o", "the source", "--target", "jetson-orin", "--emit-source")
    folder = tmp_path / "the source"
    tools.run("make", "-C", folder, f"CC={tools.compiler('jetson-orin')}", f"PYTHON={sys.executable}")
    [library] = folder.glob("*.so")
    assert images(library) == {(MACHINE_CODE, 87), (PTX, 87)}
    assert library.read_bytes()[18:20] == struct.pack("<H", 183)  # ELF's number for aarch64
    [target] = cli.json("inspect", folder)["targets"]
    assert target["target"] == "jetson-orin"
    assert platform.machine() == "aarch64" or target["reason"] == "needs Linux on aarch64"


def test_a_bundle_made_from_source_runs(emulator, cli, rng, tmp_path):
    cli("build", "adamw", "--set", "amsgrad=false", "-o", "out", "--target", "sm_90", "--emit-source")
    folder = tmp_path / "out"
    emulator.write_image(folder / "kernels.cu", None, folder / "kernels.fatbin")
    tools.run("make", "-C", folder, f"PYTHON={sys.executable}")
    given = emulator, "adamw", *problem(rng, [300])
    assert run(*given, create=tvmopt.load(folder).create) == run(*given)


def test_source_replaces_nothing_of_the_users(cli, tmp_path):
    (tmp_path / "Makefile").write_text("mine")
    assert "Makefile" in cli.refusal("build", *PLAIN_SGD, "-o", ".", "--target", "sm_87", "--emit-source")
    assert "CUDA targets" in cli.refusal("build", *PLAIN_SGD, "-o", "out", "--emit-source")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("Makefile", "mine")]


def test_one_bundle_serves_both_devices_and_every_command(gpu, cli, tmp_path):
    cli("build", *PLAIN_SGD, "--rows", "-o", "out", "--target", "host,cuda", "--wheel", "both")
    weights = [np.ones(5, np.float32), gpu.put(np.ones(5, np.float32))]
    grads = [np.ones(5, np.float32), gpu.put(np.ones(5, np.float32))]
    tvmopt.load("out").create("sgd", weights, lr=0.25).step(grads)
    assert {*weights[0], *gpu.get(weights[1])} == {0.75}

    timed = cli.json("bench", "--bundle", "out", "--size", "4096")
    assert any(result["target"].startswith("sm_") and result["seconds"] > 0 for result in timed)

    [wheel] = (tmp_path / "out").glob("*.whl")
    report = json.loads(on_device(wheel, "-m", "both", "verify", "--json", **gpu.environment))
    assert [(x["status"], len(x["kernels"])) for x in report["targets"]] == [("passed", 3)] * 2


@pytest.mark.slow
@pytest.mark.heavy
def test_verify_passes_in_every_format(gpu, cli):
    variants = ["--dtype", "f32,bf16,f16", "--state", "f32,bf16,f16,8bit", "--set", "amsgrad=false", "--rows"]
    cli("build", "adamw", *variants, "-o", "out", "--target", "cuda")
    assert cli.json("verify", "out")["passed"]
