"""What the library takes of a small device: instructions, stack, flash and RAM."""

import re
import shutil
from pathlib import Path

import pytest

import tvmopt
from tests.deploy import programs, tools
from tests.deploy.programs import Case, every_rule_and_format
from tests.harness import ROOT

# As docs/c-library.md states them: without 8-bit state, and with it.
STACK = {"cortex-m": (2560, 5120), "other": (6144, 10240)}


def measured(cases, target, folder, what):
    """The numbers that costs.h prints for each case."""
    programs.write_library(cases, target, folder)
    unique, text = {case.kernel.spec.name: case for case in cases}, ""
    for name, case in unique.items():
        stem = f"tvmopt_{case.rule.replace('.', '_')}"
        macros = {
            "KERNEL": f"tvmopt_{name}",
            "HYPER": f"{stem}_hyper",
            "DEFAULTS": f"{stem.upper()}_DEFAULTS",
        }
        macros |= {"SETTINGS": case.settings, "LISTED": int(case.mode == "rows")}
        text += "".join(f"#undef {x}\n#define {x} {y}\n" for x, y in macros.items()) + '#include "costs.h"\n'
    calls = "".join(f'tvmopt_{name}_print_{what}(), puts("");' for name in unique)
    (folder / "main.c").write_text(f"{text}int main(void) {{{calls}}}\n")
    flags = ["-static", "-O1", "-fno-defer-pop", f"-I{Path(__file__).parent}", "-I.", "-o", "main"]
    tools.run(*tools.linker(target), *flags, "main.c", "libcases.a", "-lm", cwd=folder)
    printed = tools.run(*(() if target == "host" else tools.emulator(target, "max")), "./main", cwd=folder)
    return {name: [*map(int, line.split())] for name, line in zip(unique, printed.splitlines(), strict=True)}


def test_a_further_tensor_takes_under_2000_instructions_on_a_cortex_m4(tmp_path):
    counts = measured([Case("adamw", {}), Case("nadam", {})], "cortex-m4", tmp_path, "instructions")
    print(counts)
    assert 500 < counts["adamw_f32"][1] < 2000
    for first, further, first_clipped, further_clipped in counts.values():
        assert further < first / 8 and further_clipped < first_clipped / 6


def few():
    return [Case("adamw", {"amsgrad": True}), Case("lamb", {}, "bfloat16", "split", "8bit", "rows")]


def all_of_them():
    narrow = [Case(x, {"momentum": 0.9}, "float16", "master", "8bit") for x in ("rmsprop", "muon", "normuon")]
    return [*every_rule_and_format(), *few(), *narrow, Case("muon", {}), Case("ademamix", {}, state="8bit")]


@pytest.mark.parametrize(
    ("target", "cases"),
    [
        *(pytest.param(target, few, marks=pytest.mark.slow) for target in ("cortex-m4", "host")),
        *(
            pytest.param(target, all_of_them, marks=[pytest.mark.slow, pytest.mark.heavy])
            for target in ("cortex-m4", "cortex-m55", "cortex-a53", "host")
        ),
    ],
)
def test_the_stack_stays_within_the_stated_bound(target, cases, tmp_path):
    used = measured(cases(), target, tmp_path, "stack")
    print(sorted(used.items(), key=lambda item: item[1])[-14:])
    bounds = STACK["cortex-m" if target.startswith("cortex-m") else "other"]
    assert {name: size for name, [size] in used.items() if not 500 < size <= bounds["8bit" in name]} == {}


def test_the_bare_metal_example_trains_in_64_kb_of_flash_and_32_kb_of_ram(tmp_path):
    make, example = tools.need("make"), shutil.copytree(ROOT / "examples/cortex-m", tmp_path / "example")
    tools.need("qemu-system-arm")
    tvmopt.build("adamw", example, "cortex-m4", c=True, switches={"amsgrad": False})
    printed = tools.run("sh", "-c", f"{make} run TVMOPT_DIR=. 2>&1", cwd=example)
    code, data, zeroed = map(int, tools.run("arm-none-eabi-size", example / "calibrate.elf").split()[6:9])
    print(code + data, data + zeroed)
    assert code + data < 64_000 and data + zeroed < 32_000
    assert not re.search("alloc|sbrk", tools.run("arm-none-eabi-nm", example / "calibrate.elf"))
    skipped, raw, corrected = map(int, re.findall(r"(?m)^(?:skipped|error).*: (\d+)", printed))
    assert skipped == 3 and corrected < raw / 5
