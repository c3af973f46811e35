"""The tile: one block of a product, as a `te.compute` of static shape that schedule primitives transform."""

import json
from typing import Any

import tvm
from tvm import s_tir, te, tirx

from ...runtime.abi.formats import ITEMSIZE
from ...runtime.abi.matrices import TILE
from ...schedules import products
from ..ir.emit import Code, Lowering
from ..targets import Target

# Of TVM's standard pipeline, what takes a scheduled function to flat vector code. Its simplifier finds
# nothing to rewrite in a sum of products, and LowerIntrin makes each term one multiply-add.
_LOWERING = (
    s_tir.transform.LowerInitBlock,
    s_tir.transform.PlanAndUpdateBufferAllocationLocation,
    s_tir.transform.ConvertBlocksToOpaque,
    s_tir.transform.CompactBufferAllocation,
    s_tir.transform.StmtSimplify,
    s_tir.transform.LowerOpaqueBlock,
    tirx.transform.FlattenBuffer,
    tirx.transform.VectorizeLoop,
    tirx.transform.UnrollLoop,
    tirx.transform.StmtSimplify,
    tirx.transform.RemoveNoOp,
    tirx.transform.LowerIntrin,
)


def lanes_of(target: Target, dtype: str) -> int:
    return max(1, target.lanes * 4 // ITEMSIZE[dtype])


def definition(dtype: str, left_transposed: bool) -> Any:
    """after = before + left @ right. Both forms have the same loops, so that one trace schedules either."""
    left, right, before = (te.placeholder((TILE, TILE), dtype, name) for name in ("left", "right", "before"))
    k = te.reduce_axis((0, TILE), "k")

    def term(i: Any, j: Any) -> Any:
        return te.sum((left[k, i] if left_transposed else left[i, k]) * right[k, j], axis=k)

    total = te.compute((TILE, TILE), term, "sum")
    after = te.compute((TILE, TILE), lambda i, j: before[i, j] + total[i, j], "after")
    return tvm.IRModule({"main": te.create_prim_func([left, right, before, after])})


def scheduled(dtype: str, left_transposed: bool, trace: str | None, lanes: int) -> Any:
    """The schedule that a trace in JSON describes, or the untuned one."""
    schedule = s_tir.Schedule(definition(dtype, left_transposed))
    if trace is None:
        products.default(schedule, lanes)
    else:
        s_tir.Trace.apply_json_to_schedule(json.loads(trace), schedule)
    return schedule


def trace_of(schedule: Any) -> str:
    return json.dumps(schedule.trace.as_json(), default=lambda number: number.value)


def in_place(module: Any, machine: Any) -> Any:
    """A flat function of three addresses, for a scheduled tile: result += left @ right."""
    module = tirx.transform.BindTarget(machine)(module)
    for step in _LOWERING:
        module = step()(module)
    function, code = module["main"], Code(Lowering())
    left, right, result = code.parameters("left", "right", "result")
    for buffer, address in zip(function.params, (left, right, result, result), strict=True):
        code.declare(buffer, address)
    code.add(function.body)
    return code.function()
