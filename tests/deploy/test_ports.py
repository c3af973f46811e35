"""The C library on targets that get no bundle."""

import functools

import pytest

from tests.deploy import programs, tools
from tests.deploy.programs import Case
from tests.reference import CASES

# Each target, and the x86 preset that fuses a multiply and an add as it does.
TWINS = {"cortex-m4": "x86-64", "cortex-m7": "x86-64-v3", "cortex-m33": "x86-64", "cortex-m55": "x86-64-v3"}


def few():
    return [
        Case("adamw", CASES["adamw"][1]),
        Case("adagrad", CASES["adagrad"][0], "float16", "stochastic", "8bit", "rows", steps=1),
    ]


def results(cases, target, folder):
    programs.build(cases, target, folder)
    assert programs.run(cases, folder, tools.emulator(target) if target in TWINS else ()) == ""
    return cases


@pytest.fixture(scope="module")
def on_x86(tmp_path_factory):
    return functools.cache(lambda cases, twin: results(cases(), twin, tmp_path_factory.mktemp(twin)))


@pytest.mark.parametrize("target", TWINS)
def test_the_bits_are_those_of_x86(target, on_x86, tmp_path):
    for case, twin in zip(results(few(), target, tmp_path), on_x86(few, TWINS[target]), strict=True):
        case.check()
        for name, array in twin.result.items():
            assert case.result[name].tobytes() == array.tobytes(), (case.kernel.spec.name, name)


@pytest.mark.parametrize("target", tools.BOARDS)
def test_a_board_counts_instructions_and_stack(target, tmp_path):
    tools.run(*tools.linker(target), tools.BOARD / "measured.c", "-o", tmp_path / "main")
    instructions, stack = map(int, tools.run(*tools.emulator(target), tmp_path / "main").split())
    assert 19_950 <= instructions <= 20_200
    assert 1000 <= stack <= 1050
