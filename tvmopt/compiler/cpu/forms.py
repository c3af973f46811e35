"""Describes a kernel to the C glue, as C text."""

import hashlib
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...runtime.abi.formats import BLOCK, ITEMSIZE
from ...runtime.abi.job import FLAT_WIDTH, SEGMENT, Clock, Column, GateWord, partial_width
from ...runtime.abi.options import MOST_THREADS
from ...runtime.abi.passes import Phase
from ...runtime.abi.signature import Hyper
from ...runtime.abi.spec import Slot
from ...runtime.devices.machine import FEATURES
from ...schedules.cpu import Knobs
from ..front.kernel import Kernel
from ..targets import Target

GLUE = Path(__file__).parent / "glue"


def glue_flags(target: Target) -> list[str]:
    """Gives the glue the job table's numbers and what the target needs."""
    needs = [0, 0, 0]
    for name in target.requires.features:
        feature = FEATURES[target.requires.arch][name]
        needs[feature.word] |= 1 << feature.bit
    values = {
        **vars(Column),
        **vars(Phase),
        "STEPS_TAKEN": Clock.STEP,
        "FRESH": Clock.FRESH,
        "SCALARS": Clock.SCALARS,
        **{f"GATE_{name}": word for name, word in vars(GateWord).items()},
        "SEGMENT": SEGMENT,
        "FLAT_WIDTH": FLAT_WIDTH,
        "BLOCK": BLOCK,
        "MOST_THREADS": MOST_THREADS,
        "CHECKS_CPU": int(any(needs)),
        "NEEDS": ",".join(map(hex, needs)),
        "NEON32": int(target.flushes),
    }
    return [f"-I{GLUE}", *(f"-DTVMOPT_{name}={value}" for name, value in values.items() if name.isupper())]


def number(value: float) -> str:
    """A C literal, which may need math.h."""
    if math.isfinite(value):
        return repr(float(value))
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def array(kind: str, name: str, items: list[str]) -> str:
    return f"static const {kind} {name}[] = {{{', '.join(items) or '0'}}};\n"  # C has no empty array


def descriptor(kernel: Kernel, symbol: str) -> str:
    """Declares the functions of a kernel's passes, and gathers them into `<symbol>_kernel`."""
    layout, text, rows = kernel.layout, "", []
    for each in layout.passes:
        kind = "segment" if each.reads else "table"
        text += f"tvmopt_{kind}_fn {symbol}_{each.name};\n"
        rows.append(f"{{{each.bit}, .{kind} = {symbol}_{each.name}, .adds = {int(each.kind == 'total')}}}")
    fields: dict[str, object] = {
        "words": layout.words,
        "sums": layout.sums,
        "partial_width": partial_width(layout.sums),
    }
    fields |= {"passes": f"{symbol}_passes", "pass_count": len(rows)}
    if kernel.spec.mode == "rows":
        text += f"tvmopt_group_fn {symbol}_group;\n"
        fields["group"] = f"{symbol}_group"
    return (
        text
        + array("tvmopt_pass", f"{symbol}_passes", rows)
        + struct("tvmopt_kernel", f"{symbol}_kernel", fields)
    )


def struct(kind: str, name: str, fields: dict[str, object]) -> str:
    return f"static const {kind} {name} = {{{', '.join(f'.{k} = {v}' for k, v in fields.items())}}};\n"


@dataclass(frozen=True)
class Domain:
    """The values that one kernel takes for one float64 hyperparameter."""

    low: float
    high: float
    flags: tuple[str, ...]
    text: str


def domain(kernel: Kernel, name: str) -> Domain:
    """Where Python would choose another kernel, this one refuses the value."""
    signature, on = kernel.rule.signature, kernel.spec.switches
    hyper = signature.hypers[name]
    switches = [switch for key, switch in signature.switches.items() if key in on]
    if hyper.switch == "given" and name not in on:
        return Domain(1, 0, ("MAY_BE_NAN",), "NaN")
    if (hyper.switch == "nonzero" and name not in on) or any(name in switch.excludes for switch in switches):
        return Domain(0, 0, (), "0")
    nonzero = hyper.switch == "nonzero" or any(name in switch.needs for switch in switches)
    if isinstance(hyper.default, bool):
        return Domain(int(nonzero), 1, ("ZERO_OR_ONE",), "1" if nonzero else "0 or 1")
    if hyper.skips:
        return Domain(
            -math.inf, math.inf, ("MAY_BE_NAN", "SKIPS"), "any number; 0, infinity or NaN skips the step"
        )
    optional = hyper.optional and hyper.switch != "given"
    flags = ("NOT_ZERO",) * nonzero + ("MAY_BE_NAN",) * optional
    text = Hyper(0.0, low=hyper.low, above=hyper.above, high=hyper.high, below=hyper.below).domain
    return Domain(*_bounds(hyper), flags, text + ", not 0" * nonzero + ", or NaN for none" * optional)


def _bounds(hyper: Hyper) -> tuple[float, float]:
    top = math.inf if hyper.optional and not hyper.switch else sys.float_info.max
    above = None if hyper.above is None else math.nextafter(hyper.above, math.inf)
    below = None if hyper.below is None else math.nextafter(hyper.below, -math.inf)
    return (
        max(x for x in (-sys.float_info.max, hyper.low, above) if x is not None),
        min(x for x in (top, hyper.high, below) if x is not None),
    )


def columns(kernel: Kernel) -> Iterator[tuple[str, str, float]]:
    """For each float64 that a kernel reads: its hyperparameter, its label and its default."""
    for name, hyper in kernel.rule.signature.hypers.items():
        for place, default in enumerate(hyper.parse(name, hyper.default)):
            yield name, f"{name}[{place}]" if isinstance(hyper.default, tuple) else name, default


def by_row(kernel: Kernel) -> bool:
    """Whether the kernel's state is laid out by rows."""
    return kernel.layout.by_row or (kernel.spec.mode == "rows" and kernel.layout.blocked)


def form(kernel: Kernel, knobs: Knobs | None, symbol: str) -> str:
    """`<symbol>_form`, which follows the descriptor. A kernel that runs on a GPU has no `knobs` here."""
    layout, spec = kernel.layout, kernel.spec
    domains = [domain(kernel, name) for name, _, _ in columns(kernel)]
    rows = [
        f"{{{number(d.low)}, {number(d.high)}, {' | '.join(f'TVMOPT_{flag}' for flag in d.flags) or 0}}}"
        for d in domains
    ]
    identity = hashlib.sha256(repr((spec.rule, spec.dtype, layout.slots, layout.scalars)).encode())
    fields = {
        "kernel": f"&{symbol}_kernel",
        **({"start": f"{symbol}_start", "tile": knobs.tile, "grain": knobs.grain} if knobs else {}),
        "identity": f"0x{identity.hexdigest()[:16]}u",
        "mode": f"TVMOPT_MODE_{spec.mode.upper()}",
        "by_row": int(by_row(kernel)),
        "sequential": int(kernel.rule.signature.duplicates == "sequential"),
        "weight_size": ITEMSIZE[spec.dtype],
        "grad_size": ITEMSIZE[spec.grad_dtype],
        "slot_count": len(layout.slots),
        "hyper_count": len(domains),
        "scalar_count": len(layout.scalars),
        **{part: f"{symbol}_{part}" for part in ("slots", "domains", "scalars")},
    }
    return (
        f"tvmopt_start_fn {symbol}_start;\n"
        + array("tvmopt_slot", f"{symbol}_slots", [_slot(kernel, slot) for slot in layout.slots])
        + array("tvmopt_domain", f"{symbol}_domains", rows)
        + array("double", f"{symbol}_scalars", [number(initial) for _, initial in layout.scalars])
        + struct("tvmopt_form", f"{symbol}_form", fields)
    )


def _slot(kernel: Kernel, slot: Slot) -> str:
    start = next((state.initial for state in kernel.layout.states if state.name == slot.name), 0)
    source = kernel.rule.signature.columns[start] if isinstance(start, str) else -1
    return f"{{{json.dumps(slot.name)}, {ITEMSIZE[slot.dtype]}, TVMOPT_PER_{slot.per.upper()}, {source}}}"
