"""Each kernel's single-tensor entry: TVM's generated argument checks, then a call to glue/tensors.c."""

import json
import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx

from ...runtime.abi.formats import BLOCK, ITEMSIZE
from ...schedules.cpu import Knobs
from ..front.kernel import Kernel
from ..targets import BASELINES, Target
from . import forms
from .lowering import generate

Shape = tuple[str | int, ...]


def _tensors(kernel: Kernel) -> list[tuple[str, str, Shape]]:
    """The name, dtype and shape of each tensor argument, in order."""
    spec, layout = kernel.spec, kernel.layout
    lead: Shape = ("rows",) if layout.by_row or spec.mode == "rows" else ()
    shapes: dict[str, Shape] = {"element": (*lead, "width"), "row": lead, "block": (*lead, "blocks")}
    gradient: dict[str, list[tuple[str, str, Shape]]] = {
        "dense": [("grad", spec.grad_dtype, shapes["element"])],
        "out": [(name, spec.grad_dtype, shapes["element"]) for name in ("grad", "out")],
        "rows": [("grad", spec.grad_dtype, ("count", "width")), ("indices", "int64", ("count",))],
    }
    return [
        ("weight", spec.dtype, shapes["element"]),
        *gradient[spec.mode],
        *((slot.name, slot.dtype, shapes[slot.per]) for slot in layout.slots),
        ("clock", "float64", (kernel.clock_size,)),
        ("hyper", "float64", (kernel.rule.signature.width,)),
    ]


def _scalars(kernel: Kernel) -> dict[str, str]:
    return {"seed": "int64", "threads": "int64"} | (
        {"sequential": "bool"} if kernel.spec.mode == "rows" else {}
    )


def convention(kernel: Kernel) -> dict[str, Any]:
    """How to call the entry, for the manifest."""
    return {
        "tensors": [
            {"name": name, "dtype": dtype, "shape": shape} for name, dtype, shape in _tensors(kernel)
        ],
        "scalars": list(_scalars(kernel)),
        "clock": [0.0, 0.0, *(initial for _, initial in kernel.layout.scalars)],
        "hyper": {label: None if math.isnan(value) else value for _, label, value in forms.columns(kernel)},
    }


def _function(kernel: Kernel) -> Any:
    sizes = {name: tirx.Var(name, "int64") for name in ("rows", "width", "count")}
    sizes["blocks"] = tirx.floordiv(sizes["width"] + (BLOCK - 1), BLOCK)
    tensors = _tensors(kernel)
    buffers = [
        tirx.decl_buffer(
            [sizes[x] if isinstance(x, str) else tirx.IntImm("int64", x) for x in shape],
            dtype,
            name,
            data_alignment=ITEMSIZE[dtype],
        )
        for name, dtype, shape in tensors
    ]
    scalars = [tirx.Var(name, dtype) for name, dtype in _scalars(kernel).items()]
    bound = {x for _, _, shape in tensors for x in shape}
    numbers = [
        sizes[name] if name in bound else tirx.IntImm("int64", absent)
        for name, absent in (("rows", 1), ("width", 0), ("count", 0))
    ]
    numbers += [tirx.Cast("int64", x) for x in (*scalars, tirx.IntImm("int32", 0))][:3]
    call = tirx.call_extern("int32", f"{kernel.spec.name}_call", *(x.data for x in buffers), *numbers)
    code = tirx.Var("code", "int32")
    body = [
        tirx.Bind(code, call),
        tirx.IfThenElse(code < 0, tirx.Evaluate(tirx.tvm_throw_last_error()), None),
        tirx.Return(tirx.EQ(code, 0)),
    ]
    return tirx.PrimFunc([*buffers, *scalars], tirx.SeqStmt(body), ret_type=tvm.ir.PrimType("bool"))


def lower_entries(kernels: Sequence[Kernel], target: Target) -> Any:
    """A TVM module of the entries. They are baseline code, since they run before the CPU is checked."""
    machine = tvm.target.Target(BASELINES[target.requires.arch])
    attributes = {"target": machine.with_host(machine)}
    functions = {
        kernel.spec.name: _function(kernel).with_attr({"global_symbol": kernel.spec.name, **attributes})
        for kernel in kernels
    }
    module, passes = tvm.IRModule(functions), tirx.transform
    # LLVM code generation crashes on a bfloat16 buffer that has not been legalised.
    for step in (
        passes.MakePackedAPI,
        passes.BF16StorageLegalize,
        passes.LowerTVMBuiltin,
        passes.LowerIntrin,
    ):
        module = step()(module)
    return generate(module, machine)


def source(kernel: Kernel, knobs: Knobs) -> str:
    """The C function that the entry calls. It follows the kernel's descriptor."""
    name, pointers = kernel.spec.name, [f"a{place}" for place in range(len(_tensors(kernel)))]
    refusals = [
        json.dumps(f"{name} takes {label} as {forms.domain(kernel, hyper).text}")
        for hyper, label, _ in forms.columns(kernel)
    ]
    numbers = ["rows", "width", "count", "seed", "threads", "sequential"]
    parameters = [*(f"void *{pointer}" for pointer in pointers), *(f"int64_t {x}" for x in numbers)]
    return (
        forms.form(kernel, knobs, name)
        + forms.array("char *const", f"{name}_refusals", refusals)
        + f"int {name}_call({', '.join(parameters)}) {{\n"
        + f"  void *arrays[] = {{{', '.join(pointers)}}};\n"
        + f"  return tvmopt_tensors(&{name}_form, {name}_refusals, arrays, {', '.join(numbers)});\n}}\n"
    )
