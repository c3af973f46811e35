"""The design space of the tile that matrix products are made of, and its untuned schedule.

The tile has a block "sum", with the loops i, j and k, and a block "after" that adds each sum to the result.
No schedule here changes a result: tiling splits k, but never reorders it.
"""

from collections.abc import Sequence
from typing import Any

from tvm.s_tir import meta_schedule as ms

_UNROLLED = [16, 64, 512]  # the most statements that unrolling may make
_ROWS, _VECTORS = 4, 2  # eight sums hide a multiply-add's latency, and fit the registers of every target


def space(native_lanes: int) -> Any:
    """MetaSchedule's own tiling, vectorizing and unrolling, with its own mutations."""
    rules, widest = ms.schedule_rule, 4 * native_lanes
    return ms.space_generator.PostOrderApply(
        sch_rules=[
            rules.MultiLevelTiling(
                "SRSRS",  # its usual outermost level is for threads, which take whole tiles here
                max_innermost_factor=64,
                reuse_write=rules.ReuseType(req="may", levels=[1], scope="global"),
            ),
            rules.ParallelizeVectorizeUnroll(
                max_jobs_per_core=-1,
                max_vectorize_extent=max(16, widest),
                unroll_max_steps=_UNROLLED,
                unroll_explicit=True,
            ),
        ],
        postprocs=[ms.postproc.RewriteParallelVectorizeUnroll(), ms.postproc.RewriteReductionBlock()],
        mutator_probs={ms.mutator.MutateTileSize(): 0.9, ms.mutator.MutateUnroll(): 0.1},
    )


def sketches(found: Sequence[Any]) -> list[Any]:
    """Those that add each sum to the result at once. The others write all sums out first."""
    return [each for each in found if any(inst.kind.name == "ReverseComputeAt" for inst in each.trace.insts)]


def decisions(trace: Any) -> dict[str, str]:
    """What a trace in JSON has drawn, for people to read: how each loop is split, and the unrolling."""
    *splits, unroll = (drawn for _, drawn in trace[1])
    loops = {loop: "x".join(map(str, split)) for loop, split in zip("ijk", splits, strict=True)}
    return loops | {"unroll": str(_UNROLLED[unroll])}


def default(schedule: Any, native_lanes: int) -> None:
    """Keep a few rows of a few vectors in registers for all of k."""
    block, after = schedule.get_sblock("sum"), schedule.get_sblock("after")
    i, j, k = schedule.get_loops(block)
    down, rows = schedule.split(i, [None, _ROWS])
    across, columns = schedule.split(j, [None, _VECTORS * native_lanes])
    schedule.reorder(across, down, k, rows, columns)
    schedule.reverse_compute_at(after, down)
    for each in (block, after):
        *_, rows, columns = schedule.get_loops(each)
        schedule.unroll(rows)
        schedule.vectorize(columns)
    schedule.decompose_reduction(block, k)
