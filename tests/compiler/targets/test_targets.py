"""Presets, TVM's own targets, and the choice of a module."""

import re

import numpy as np
import pytest
import tvm

import tvmopt
from tests.deploy import tools
from tests.deploy.programs import Case
from tests.harness import refused
from tvmopt.compiler import targets
from tvmopt.compiler.cpu.lowering import lower
from tvmopt.compiler.targets.tvm_targets import llvm_features
from tvmopt.runtime.devices import machine
from tvmopt.schedules import cpu

VECTOR_CODE = {
    "x86-64-v2": r"sqrtps.*xmm",
    "x86-64-v3": r"vsqrtps.*ymm",
    "x86-64-v4": r"vsqrtps.*zmm",
    "aarch64": r"fsqrt\s+v\d+\.4s",
    "cortex-a53": r"fsqrt\s+v\d+\.4s",
    "neoverse-v1": r"fsqrt\s+(v\d+\.4s|z\d+\.s)",
    "armv7-neon": r"vmul\.f32\s+q\d+",
    "riscv64-v": r"vfsqrt\.v",
}


def assembly(target):
    return lower(Case("adamw", {}).kernel, cpu.default(target.lanes), target, "k").inspect_source("s")


@pytest.mark.parametrize("name", VECTOR_CODE)
def test_presets_have_vector_code(name):
    assert re.search(VECTOR_CODE[name], assembly(targets.find(name)))


@pytest.mark.parametrize("target", targets.PRESETS.values(), ids=targets.PRESETS)
def test_presets_require_what_llvm_may_use(target):
    usable, known = llvm_features(target.config), machine.FEATURES[target.requires.arch]
    assert set(target.requires.features) == {name for name, x in known.items() if x.llvm in usable}


@pytest.mark.parametrize(
    ("typed", "name"), [(" X86_64_v3\n", "x86-64-v3"), ("Cortex-A72", "cortex-a72"), ("arm64", "aarch64")]
)
def test_names_as_typed(typed, name):
    assert targets.find(typed) is targets.PRESETS[name]


def test_every_form_of_a_tvm_target_means_the_same():
    config = {"kind": "llvm", "mtriple": "x86_64-pc-linux-gnu", "mcpu": "znver4"}
    target = tvm.target.Target(config)
    forms = [config, target, f"\ufeff{target}\r\n", "llvm -mtriple=x86_64-linux-gnu  -mcpu=znver4"]
    first, *others = map(targets.find, forms)
    assert others == [first] * 3
    assert first.requires == targets.PRESETS["x86-64-v4"].requires
    assert "gfni" in llvm_features(config) - llvm_features(first.config)  # no loader checks for it
    assert re.search(VECTOR_CODE["x86-64-v4"], assembly(first))


def test_tags_and_attributes():
    assert targets.find("raspberry-pi/4b-aarch64").config["mcpu"] == "cortex-a72"
    assert targets.find("riscv/licheepi3a").requires.features == ("v",)
    assert {targets.find(x).name for x in ("nvidia/nvidia-a100", "cuda -arch=sm_80")} == {"sm_80"}
    orin = targets.find("nvidia/jetson-agx-orin-64gb").requires
    assert (orin.cuda, orin.arch) == (87, "aarch64")
    arm = "llvm -mtriple=armv7l-linux-gnueabihf -mcpu=cortex-a7"
    assert targets.find(f"{arm} -mattr=-neon").requires.features == ()
    assert not re.search(r"vfma|[su]div\s", assembly(targets.find(arm)))


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("cortexa72", "cortex-a72"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=znver44", "znver4"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=i386", "64-bit"),
        ("llvm -mattr=+warp", "warp"),
        ("llvm -mattr=avx2", "+avx2"),
        ("llvm -fast-math", "fast-math"),
        ("llvm -mtriple=arm64-apple-macos", "aarch64-linux-gnu"),
        ("llvm -mtriple=armv7l-linux-gnueabihf -mfloat-abi=soft", "ABI"),
        ('{"kind": "llvm"', "JSON"),
        ({"kind": "opencl"}, "llvm"),
        ({"kind": "cuda", "arch": "sm_80", "host": {"mtriple": "riscv64-linux-gnu"}}, "built on riscv64"),
        ("sm90", "sm_90"),
        ("raspberry-pi/4b", "4b-aarch64"),
    ],
)
def test_bad_targets_are_refused(target, words):
    with refused(ValueError, words):
        targets.find(target)


def test_a_tvm_target_runs(tmp_path):
    weight = np.ones(50, np.float32)
    tvmopt.load(tools.small_bundle(tmp_path, "llvm")).create("sgd", [weight], lr=0.5).step([weight.copy()])
    assert (weight == 0.5).all()


@pytest.mark.parametrize(
    ("part", "like", "best"),
    [
        ("0xd08", "aarch64", "cortex-a72"),
        ("0xd04", "aarch64", "aarch64"),
        ("0xd0c", "cortex-a76", "neoverse-n1"),
        ("0xd4f", "neoverse-v2", "neoverse-v2"),
        ("0xd4f", "cortex-a76", "aarch64"),  # a virtual machine that hides SVE
    ],
)
def test_an_arm_host_gets_the_preset_for_its_core(part, like, best, monkeypatch):
    monkeypatch.setattr(machine.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(machine, "_cpuinfo", lambda field: [f" {part}"])
    monkeypatch.setattr(machine, "_features", lambda: targets.PRESETS[like].requires.features)
    assert targets.host().name == best
