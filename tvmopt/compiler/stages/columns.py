"""The stage that runs once for each column, in float64: the means, what follows from them, and the states."""

from functools import partial

from ..formats import storage
from ..front.graph import Node
from ..ir.emit import Cell, Value
from ..ir.evaluate import Evaluation
from .coefficients import Job
from .lines import Lines, Place
from .sums import Reader
from .workspace import Workspace


def compute_columns(job: Job, reader: Reader, stage: int) -> None:
    code, plan = job.code, job.kernel.columns
    with code.when(job.active()):
        space, lines = Workspace(job), Lines(job)
        values = [node for node in plan.values if node.stage == stage]
        states = plan.states if stage == plan.stages[-1] else {}
        with code.loop(0, space.matrices) as matrix:
            line = lines.merged(matrix * space.height)
            of_rows = {
                mean: _mean_of_rows(space, mean, line.row)
                for mean in plan.means
                if mean not in plan.summed and mean.stage <= stage
            }

            def given(place: Place, node: Node) -> Value | None:
                if node.is_coefficient:
                    return job.coefficient(node, "float64")
                if node.op == "state":
                    array = lines.arrays[lines.columns[str(node.key)]]
                    return array.load(matrix * space.width + place.offset, place.lanes).to("float64")
                return _mean_of_elements(space, node, place) if node in plan.summed else of_rows.get(node)

            def body(place: Place) -> None:
                evaluate = Evaluation(code, "float64", partial(given, place))
                index = matrix * space.width + place.offset
                for node in values:
                    space.store_value(node, index, evaluate(node).spread(place.lanes))
                for name, value in [(name, evaluate(node)) for name, node in states.items()]:
                    array = lines.arrays[lines.columns[name]]
                    array.store(index, storage.flushed(value.to(array.dtype)).spread(place.lanes))

            reader.sweep(line, body)


def _mean_of_rows(space: Workspace, mean: Node, first: Value) -> Value:
    total = Cell(first.code.value(0.0, "float64"))
    with first.code.loop(first, first + space.height) as row:
        total.set(total.get() + space.rows[mean].load(row))
    return total.get() / space.height.to("float64")


def _mean_of_elements(space: Workspace, mean: Node, place: Place) -> Value:
    code, first = place.offset.code, place.line.row
    total = Cell(code.value(0.0, "float64", place.lanes))
    with code.loop(space.piece(first), space.piece(first + space.height - 1) + 1) as piece:
        total.set(total.get() + space.sums[mean].load(piece * space.width + place.offset, place.lanes))
    return total.get() / space.height.to("float64")
