"""Orders a rule's matrix operations as statements, and gives their results places in the workspace.

A statement makes one matrix. It starts from a product or from a moved matrix, and applies any arithmetic on
single elements to each block while that is in the cache. A product's right side must be stored as it is
used, so a matrix may be stored transposed where that spares a move.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from ...runtime.errors import RuleError
from .graph import CONDITIONS, Node, Trace, resolve
from .matrices import (
    IF_TALL,
    OPERATIONS,
    PLAIN,
    TRANSPOSED,
    TURNS,
    WEIGHT_SIDES,
    Shapes,
    between,
    described,
    is_elementwise,
    operands,
    results,
    turned,
)

MOST_OPERATIONS = 128
_ESCAPED = "the matrix that repeat() passes to its step can't be summed, averaged or used outside the step"


@dataclass(eq=False)
class Matrix:
    sides: str
    flat: bool = False  # row after row, as passes over the elements have it; the others are in blocks
    place: int = -1  # among the workspace's matrices


@dataclass(frozen=True)
class Product:
    left: Matrix
    right: Matrix
    left_transposed: bool

    @property
    def depth(self) -> str:
        return self.right.sides[0]


@dataclass(frozen=True)
class Move:
    matrix: Matrix
    turn: int


@dataclass
class Statement:
    """`result` is `node`, computed from `source`, which is the value of `origin`, and from `loads`."""

    stage: int
    result: Matrix
    node: Node
    symmetric: bool = False
    source: Product | Move | None = None
    origin: Node | None = None
    loads: dict[Node, Matrix] = field(default_factory=dict)

    @property
    def reads(self) -> list[Matrix]:
        match self.source:
            case Product(left, right):
                return [left, right, *self.loads.values()]
            case Move(matrix):
                return [matrix, *self.loads.values()]
        return list(self.loads.values())


@dataclass(frozen=True)
class Loop:
    """After each turn, the last statement's result and `carried` trade places."""

    stage: int
    count: int  # which of the hyperparameters' numbers
    carried: Matrix
    body: list[Statement]


@dataclass(frozen=True)
class Program:
    steps: list[Statement | Loop]
    held: dict[Node, Matrix]  # what passes over the elements write, by their "hold" nodes
    results: dict[Node, Matrix]  # and what they read
    places: tuple[str, ...]  # the sides of each

    @property
    def statements(self) -> list[Statement]:
        return [each for step in self.steps for each in _statements(step)]


def program(trace: Trace) -> Program:
    """Empty for a rule without matrix operations."""
    if sum(node.op in OPERATIONS for node in trace.nodes) > MOST_OPERATIONS:
        raise RuleError(f"it has more products and transposes than the limit of {MOST_OPERATIONS}")
    roots = [trace.amount, trace.weight, *trace.states.values(), *trace.scalars.values()]
    wanted = sorted(results(roots), key=lambda node: node.stage)
    best = min((_Planner(trace, wanted, turn) for turn in (PLAIN, TRANSPOSED)), key=_Planner.size)
    return Program(best.steps, best.held, best.results, _place(best))


def _statements(step: Statement | Loop) -> list[Statement]:
    return step.body if isinstance(step, Loop) else [step]


class _Planner:
    """`usual` is the turn in which a matrix is stored where nothing asks for another."""

    def __init__(self, trace: Trace, wanted: Sequence[Node], usual: int) -> None:
        self._shapes, self._usual = Shapes(), usual
        self.steps: list[Statement | Loop] = []
        self.held = {node: Matrix(WEIGHT_SIDES, flat=True) for node in trace.nodes if node.op == "hold"}
        self.results: dict[Node, Matrix] = {}
        self._stored: dict[tuple[Node, int], Matrix] = {}
        self._users = self._count_users(wanted)
        for node in wanted:
            self._release(node)

    def size(self) -> int:
        return sum(len(_statements(step)) for step in self.steps)

    def _count_users(self, wanted: Sequence[Node]) -> Counter[Node]:
        used = [wanted, *(operands(node) for node in between(wanted) if node.op not in TURNS)]
        return Counter(self._shapes.unturned(node)[0] for each in used for node in each)

    def _release(self, node: Node) -> None:
        if node.op == "carried":
            raise RuleError(_ESCAPED)
        if (sides := self._shapes.sides(node)) != WEIGHT_SIDES:
            raise RuleError(
                f"a matrix of {described(sides)} is summed, averaged, returned or mixed with the weight's "
                "elements; only a matrix of the weight's own rows and columns can be"
            )
        self._stage = node.stage
        move = self._moved(*self._shapes.unturned(node))
        self.results[node] = Matrix(WEIGHT_SIDES, flat=True)
        self.steps.append(Statement(self._stage, self.results[node], node, source=move, origin=node))

    def _matrix(self, node: Node, turn: int) -> Matrix:
        """The blocks of this turn of `node`, which are computed if they are not there yet."""
        key = node, turn = self._shapes.unturned(node, turn)
        if key not in self._stored:
            made = self._repeated(node) if node.op == "repeat" and turn == self._usual else self._new(*key)
            self._stored[key] = made
        return self._stored[key]

    def _turns_stored(self, node: Node) -> list[int]:
        return [turn for turn in range(4) if (node, turn) in self._stored]

    def _moved(self, node: Node, turn: int) -> Move:
        if node.op == "hold":
            return Move(self.held[node], turn)
        if node.op == "carried" and not self._turns_stored(node):
            raise RuleError(_ESCAPED)
        have = next(iter(self._turns_stored(node)), self._shapes.unturned(node, self._usual)[1])
        return Move(self._matrix(node, have), turn ^ have)

    def _new(self, node: Node, turn: int) -> Matrix:
        node, turn = self._shapes.unturned(node, turn)
        result = Matrix(turned(self._shapes.sides(node), turn))
        made = Statement(self._stage, result, node, self._shapes.symmetric(node))
        for leaf in self._leaves(node, turn):
            key = self._shapes.unturned(leaf, turn)
            alone = self._users[key[0]] == 1 and key[0].op != "repeat" and not is_elementwise(key[0])
            if leaf is node or (alone and not made.source and key not in self._stored):
                made.source, made.origin = self._source(*key), leaf
            else:
                made.loads[leaf] = self._matrix(*key)
        self.steps.append(made)
        return result

    def _leaves(self, root: Node, turn: int) -> list[Node]:
        """Where the arithmetic on single elements that gives `root` starts."""
        leaves = []

        def visit(node: Node) -> Generator[Node, None, None]:
            shared = node is not root and self._users[node] > 1 and node.op not in CONDITIONS
            if is_elementwise(node) and not shared and not self._turns_stored(node):
                yield from operands(node)
            else:
                leaves.append(node)

        resolve(root, visit, {})
        return leaves

    def _source(self, node: Node, turn: int) -> Product | Move:
        if node.op != "matmul" or turn & IF_TALL or self._turns_stored(node):
            return self._moved(node, turn)
        left, right = reversed(node.args) if turn else node.args
        stored_right = self._matrix(right, turn)
        keys = [self._shapes.unturned(left, turn ^ flip) for flip in (PLAIN, TRANSPOSED)]
        flip = min((0, 1), key=lambda f: (keys[f] not in self._stored, keys[f][1] & 1 != self._usual))
        return Product(self._matrix(*keys[flip]), stored_right, bool(flip))

    def _repeated(self, node: Node) -> Matrix:
        start, passed, body, count = node.args
        carried = self._new(start, self._usual)
        outside = self.steps, self._stored
        self.steps, self._stored = [], {**self._stored, (passed, self._usual): carried}
        self._new(body, self._usual)
        inside, (self.steps, self._stored) = self.steps, outside
        if any(isinstance(step, Loop) for step in inside):
            raise RuleError("the step of a repeat() can't use the result of another one")
        self.steps.append(Loop(self._stage, cast(int, count.key), carried, cast(list[Statement], inside)))
        return carried


def _events(plan: _Planner) -> Iterator[tuple[list[Matrix], list[Matrix]]]:
    """What each part of a step writes and reads, in order."""
    for stage in sorted({node.stage for node in plan.held} | {step.stage for step in plan.steps}):
        yield [matrix for node, matrix in plan.held.items() if node.stage == stage], []
        for step in (step for step in plan.steps if step.stage == stage):
            yield from (([each.result], each.reads) for each in _statements(step))
            if isinstance(step, Loop):  # the next turn reads these again
                again = {x for each in step.body for x in each.reads} - {each.result for each in step.body}
                yield [], [*again, step.carried, step.body[-1].result]
    yield [], list(plan.results.values())


def _place(plan: _Planner) -> tuple[str, ...]:
    """Give each matrix the first place of its size that holds nothing which is still to be read."""
    events = list(_events(plan))
    last = {matrix: time for time, (written, read) in enumerate(events) for matrix in (*written, *read)}
    places: list[tuple[str, int]] = []  # each with the time until which it is taken
    for time, (written, _) in enumerate(events):
        for matrix in written:
            size = matrix.sides if matrix.sides[0] == matrix.sides[1] else WEIGHT_SIDES
            free = (place for place, (own, until) in enumerate(places) if own == size and until < time)
            matrix.place = next(free, len(places))
            places[matrix.place : matrix.place + 1] = [(size, last[matrix])]
    return tuple(size for size, _ in places)
