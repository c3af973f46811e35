"""Runs the same cases on a port and on x86, whose bits the port must give."""

import functools
import tempfile
from pathlib import Path

from tests.deploy import programs, tools
from tests.deploy.programs import Case
from tests.reference import CASES
from tvmopt.compiler import targets


def few():
    return [
        Case("adamw", CASES["adamw"][1]),
        Case("adagrad", CASES["adagrad"][0], "float16", "stochastic", "8bit", "rows", steps=1),
    ]


def results(cases, target, folder):
    programs.build(cases, target, folder, "-static", "-Wl,--fatal-warnings,-z,noexecstack")
    here = not targets.find(target).requires.missing()
    assert programs.run(cases, folder, () if here else tools.emulator(target, "max")) == ""
    return cases


@functools.cache
def on_x86(cases, preset):
    with tempfile.TemporaryDirectory() as folder:
        return results(cases(), preset, Path(folder))


def assert_same_bits(cases, twins):
    for case, twin in zip(cases, twins, strict=True):
        case.check()
        for name, array in twin.result.items():
            assert case.result[name].tobytes() == array.tobytes(), (case.kernel.spec.name, name)
