"""The `te.compute` stages of a rule's matrix operations. Shapes and loop counts are static here."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, cast

from tvm import te

from ..compiler.front.graph import Node, resolve
from ..compiler.front.matrices import OPERATIONS, TURNS, Shapes, is_elementwise
from ..runtime.abi.matrices import side_lengths
from . import expressions
from .expressions import Expr

Tensor = Any


class Matrices:
    """`element` gives a number, or a value of the weight's elements, at a row and a column.

    `counts` has the count of each loop by its hyperparameter's column, and `named` numbers the stages.
    """

    def __init__(
        self,
        shape: Sequence[Any],
        counts: Mapping[int, int],
        element: Callable[[Node, Expr, Expr], Expr],
        named: Callable[[str], str],
    ) -> None:
        self._shape, self._counts, self._element, self._named = shape, counts, element, named
        self._shapes = Shapes()
        self._made: dict[Node, Tensor] = {}

    def tensor(self, node: Node) -> Tensor:
        if node not in self._made:
            self._made[node] = self._new(node)
        return self._made[node]

    def _sides(self, node: Node) -> list[Any]:
        sizes = {int(size): size for size in self._shape}  # each keeps its integer type
        return [sizes[side_lengths(*map(int, self._shape))[side]] for side in self._shapes.sides(node)]

    def _new(self, node: Node) -> Tensor:
        if node.op == "repeat":
            return self._repeated(*node.args)
        if node.op != "matmul":
            return te.compute(self._sides(node), lambda i, j: self._value(node, i, j), self._named("matrix"))
        left, right = map(self._reader, node.args)
        k = te.reduce_axis((0, self._sides(node.args[0])[1]), "k")
        return te.compute(
            self._sides(node), lambda i, j: te.sum(left(i, k) * right(k, j), axis=k), self._named("product")
        )

    def _repeated(self, start: Node, carried: Node, body: Node, count: Node) -> Tensor:
        current, outside = self.tensor(start), self._made
        for _ in range(self._counts[cast(int, count.key)]):
            self._made = {**outside, carried: current}
            current = self.tensor(body)
        self._made = outside
        return current

    def _reader(self, node: Node) -> Callable[[Expr, Expr], Expr]:
        """A transpose needs no stage."""
        if node.op not in TURNS:
            return self.tensor(node)
        inner, (rows, columns) = self._reader(node.args[0]), map(int, self._shape)
        return (lambda i, j: inner(j, i)) if node.op == "transpose" or rows > columns else inner

    def _value(self, root: Node, i: Expr, j: Expr) -> Expr:
        def find(node: Node) -> Generator[Node, Expr, Expr]:
            if node.op in OPERATIONS or node in self._made:
                return self._reader(node)(i, j)
            if not is_elementwise(node):
                return self._element(node.args[0] if node.op == "hold" else node, i, j)
            args = []
            for arg in node.args:
                args.append((yield arg))
            return expressions.apply(node.op, *args)

        return resolve(root, find, {})
