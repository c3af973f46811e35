"""Joins a traced rule to its storage formats, and lays out the job that its code reads."""

from dataclasses import dataclass, replace

from ...rules import Rule, Scalar, State
from ...rules.contract import Widened
from ...runtime.abi.formats import FORMATS, HALF, MINIFLOAT
from ...runtime.abi.job import Clock
from ...runtime.abi.passes import passes_for
from ...runtime.abi.spec import HIDDEN, Layout, Spec, StoredState
from .graph import Trace
from .statements import Program, program
from .tracing import trace


@dataclass(frozen=True)
class Kernel:
    rule: Rule
    trace: Trace
    states: dict[str, State]
    layout: Layout
    program: Program

    @property
    def spec(self) -> Spec:
        return self.layout.spec

    @property
    def narrow(self) -> bool:
        """Whether all that it reads is bfloat16 or a window onto it."""
        formats = {self.spec.dtype, self.spec.grad_dtype, *(state.format for state in self.layout.states)}
        if self.layout.workspace:
            return False
        return formats <= {"bfloat16", MINIFLOAT.name} and self.spec.weights not in HIDDEN

    @property
    def earlier(self) -> "Kernel | None":
        """The same kernel with the first release's slots, where those differ.

        Callers from C and through TVM hold their own arrays, which must go on working.
        """
        states = {name: _unwidened(state) for name, state in self.states.items()}
        kernel = _laid_out(self.rule, self.spec, self.trace, states)
        return None if kernel.layout == self.layout else kernel

    @property
    def clock_size(self) -> int:
        return Clock.SCALARS + len(self.layout.scalars)

    @property
    def past_column(self) -> int:
        """Where a job keeps the clock as it was before this step."""
        return self.layout.hyper_column + self.rule.signature.width

    @property
    def coefficient_column(self) -> int:
        return self.past_column + self.clock_size

    @property
    def matrix_column(self) -> int:
        """Where a job keeps the addresses of the workspace's matrices."""
        return self.layout.words - len(self.layout.workspace)


def _unwidened(state: State) -> State:
    return replace(state, min_bits=8) if isinstance(state, Widened) else state


def describe(rule: Rule, spec: Spec) -> Kernel:
    declared = rule.states(set(spec.switches))
    arrays = {name: state for name, state in declared.items() if isinstance(state, State)}
    return _laid_out(rule, spec, trace(rule, set(spec.switches)), arrays)


def _laid_out(rule: Rule, spec: Spec, traced: Trace, arrays: dict[str, State]) -> Kernel:
    switches = set(spec.switches)
    declared = rule.states(switches)
    always = rule.states(switches - set(rule.signature.hypers))
    stored = tuple(
        StoredState(
            name, _format(state, spec), state.nonnegative, state.per_row, state.initial, name not in always
        )
        for name, state in arrays.items()
    )
    scalars = tuple(
        (name, float(state.initial)) for name, state in declared.items() if isinstance(state, Scalar)
    )
    matrices = not traced.operations.isdisjoint(("height", "width", "hold"))
    by_row = matrices or bool(traced.means) or any(state.per_row for state in stored)
    products = program(traced)
    passes = passes_for(max((node.stage for node in (*traced.sums, *products.held)), default=0))
    takes_rows = rule.rows and not matrices
    layout = Layout(spec, stored, scalars, len(traced.sums), by_row, 0, passes, matrices, takes_rows)
    if spec.mode == "rows":
        layout.check_takes_rows()
    unsized = Kernel(rule, traced, arrays, layout, products)
    words = unsized.coefficient_column + len(traced.coefficients) + len(products.places)
    return replace(unsized, layout=replace(unsized.layout, words=words, workspace=products.places))


def _format(state: State, spec: Spec) -> str:
    least = 32 if state.per_row else state.min_bits
    if spec.state == "float32" or least == 32:
        return spec.compute_dtype
    fits = FORMATS[spec.state].bits >= least and not (state.wide_range and spec.state == HALF.name)
    return spec.state if fits else "bfloat16"
