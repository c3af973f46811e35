"""Compilers and emulators for the deployment tests."""

import os
import platform
import shutil
import subprocess

import pytest

from tvmopt.builder import bundle
from tvmopt.builder.logs import Schedule
from tvmopt.compiler import targets
from tvmopt.compiler.front.kernel import describe
from tvmopt.rules import registry
from tvmopt.runtime.abi.spec import Spec
from tvmopt.schedules import cpu

_PLAIN = Spec("sgd")
_SYSTEMS = {
    "x86_64": ("x86_64-linux-gnu", "qemu-x86_64"),
    "aarch64": ("aarch64-linux-gnu", "qemu-aarch64"),
    "armv7l": ("arm-linux-gnueabihf", "qemu-arm"),
    "riscv64": ("riscv64-linux-gnu", "qemu-riscv64"),
}


def absent(reason):
    (pytest.fail if os.environ.get("TVMOPT_REQUIRE_TOOLS") == "1" else pytest.skip)(reason)


def need(program):
    return shutil.which(program) or absent(f"{program} is not installed")


def compiler(target):
    arch = targets.find(target).requires.arch
    return need("cc" if arch == platform.machine() else f"{_SYSTEMS[arch][0]}-gcc")


def emulator(target, cpu):
    return [need(_SYSTEMS[targets.find(target).requires.arch][1]), "-cpu", cpu]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, f"status {done.returncode}: {done.stdout}{done.stderr}"
    return done.stdout


def small_bundle(folder, *names, spec=_PLAIN):
    """One kernel, for each target."""
    kernel, machines = describe(registry.find(spec.rule), spec), map(targets.find, names or ["host"])
    bundle.write([(x, [(kernel, Schedule(cpu.default(x.lanes), "default"))]) for x in machines], folder)
    return folder


only_on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 Python")
