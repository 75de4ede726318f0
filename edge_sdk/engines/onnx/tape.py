"""Write a graph of fixed shapes, and the graph of its gradients by reverse-mode differentiation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from fedfit_core.model.tensors import Shape
from fedfit_export import protos

Table = NDArray[np.integer[Any]]
"""Row numbers, in which `NO_ROW` stands for a row of zeros."""
NO_ROW = -1

_CONTRIB = "com.microsoft"


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Pullback = Callable[[Value], Value]
"""From the gradient of an operation's result to that of one of its inputs."""


class Tape:
    """`raw` writes an operation that has no gradient. The other methods record theirs."""

    def __init__(self) -> None:
        self._file = protos.new_model()
        self._file.opset_import.add(domain=_CONTRIB, version=1)
        self._graph = self._file.graph
        self._constants: dict[tuple[Shape, str, bytes], Value] = {}
        self._reshaped_from: dict[Value, Value] = {}
        self._learning = set[Value]()
        self._records: list[tuple[Value, list[tuple[Value, Pullback]]]] = []

    def content(self) -> bytes:
        """Without the operations that no output needs."""
        nodes, needed = self._graph.node, {output.name for output in self._graph.output}
        for index in reversed(range(len(nodes))):
            if needed.isdisjoint(nodes[index].output):
                del nodes[index]
            else:
                needed.update(nodes[index].input)
        return bytes(self._file.SerializeToString())

    def input(self, name: str, shape: Shape, dtype: str = "float32", learns: bool = False) -> Value:
        protos.add_value(self._graph.input, name, dtype, shape)
        value = Value(name, shape)
        if learns:
            self._learning.add(value)
        return value

    def output(self, value: Value) -> str:
        """Returns the name to ask for."""
        if all(known.name != value.name for known in self._graph.output):
            protos.add_value(self._graph.output, value.name, "float32", value.shape)
        return value.name

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> Value:
        array = np.asarray(values, dtype)
        if (key := (array.shape, array.dtype.name, array.tobytes())) not in self._constants:
            self._constants[key] = Value(f"/c{len(self._constants)}", array.shape)
            protos.add_tensor(self._graph, self._constants[key].name, array)
        return self._constants[key]

    def integers(self, *values: int) -> Value:
        return self.constant(values, np.int64)

    def raw(
        self, op: str, *inputs: Value | float, shape: Shape | None = None, **attributes: Any
    ) -> Value:
        """Without a `shape`, the inputs' shapes broadcast."""
        values = [one if isinstance(one, Value) else self.constant(one) for one in inputs]
        name = f"/{len(self._graph.node)}{op}"
        protos.add_operation(self._graph, op, [one.name for one in values], name, **attributes)
        self._graph.node[-1].name = name
        if shape is None:
            shape = np.broadcast_shapes(*(one.shape for one in values))
        return Value(name, tuple(map(int, shape)))

    def learns(self, value: Value) -> bool:
        return value in self._learning

    def record(self, result: Value, *paths: tuple[Value, Pullback]) -> Value:
        if needed := [path for path in paths if self.learns(path[0])]:
            self._learning.add(result)
            self._records.append((result, needed))
        return result

    def gradients(self, result: Value, gradient: Value) -> dict[Value, Value]:
        """Of each input that learns. Nothing is recorded after this."""
        found, self._learning = {result: gradient}, set()
        for output, paths in reversed(self._records):
            if arriving := found.pop(output, None):
                for source, pullback in paths:
                    part = pullback(arriving)
                    found[source] = (
                        self.raw("Add", found[source], part) if source in found else part
                    )
        return found

    def reshape(self, x: Value, *shape: int) -> Value:
        known = -math.prod(shape)
        if (shape := tuple(x.size // known if one < 0 else one for one in shape)) == x.shape:
            return x
        source = self._reshaped_from.get(x, x)
        y = self.raw("Reshape", source, self.integers(*shape), shape=shape)
        self._reshaped_from[y] = source
        return self.record(y, (x, lambda dy: self.reshape(dy, *x.shape)))

    def transpose(self, x: Value, *axes: int) -> Value:
        y = self.raw("Transpose", x, shape=tuple(x.shape[axis] for axis in axes), perm=axes)
        return self.record(y, (x, lambda dy: self.transpose(dy, *np.argsort(axes).tolist())))

    def sum(self, x: Value, axis: int = 0) -> Value:
        """The axis stays, with a length of one."""
        if x.shape[axis] == 1:
            return x
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        if axis == len(shape) - 2:
            # The runtime multiplies by ones several times faster than it adds up.
            y = self.raw("MatMul", self.constant(np.ones((1, x.shape[axis]))), x, shape=shape)
        else:
            y = self.raw("ReduceSum", x, self.integers(axis), shape=shape)
        return self.record(y, (x, lambda dy: self.expand(dy, *x.shape)))

    def sum_of_squares(self, x: Value) -> Value:
        """Of each column of a matrix."""
        y = self.raw("ReduceSumSquare", x, shape=(1, x.shape[1]), axes=[0])
        return self.record(y, (x, lambda dy: self.multiply(x, self.scale(dy, 2))))

    def expand(self, x: Value, *shape: int) -> Value:
        if shape == x.shape:
            return x
        y = self.raw("Expand", x, self.integers(*shape), shape=shape)
        return self.record(y, (x, lambda dy: self._summed_to(dy, x)))

    def add(self, a: Value, b: Value) -> Value:
        """Like `multiply`, it takes values with equally many axes."""
        return self.record(
            self.raw("Add", a, b),
            (a, lambda dy: self._summed_to(dy, a)),
            (b, lambda dy: self._summed_to(dy, b)),
        )

    def multiply(self, a: Value, b: Value) -> Value:
        return self.record(
            self.raw("Mul", a, b),
            (a, lambda dy: self._summed_to(self.raw("Mul", dy, b), a)),
            (b, lambda dy: self._summed_to(self.raw("Mul", dy, a), b)),
        )

    def scale(self, x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        return self.record(self.raw("Mul", x, factor), (x, lambda dy: self.scale(dy, factor)))

    def inverse_root(self, x: Value, epsilon: float) -> Value:
        y = self.raw("Reciprocal", self.raw("Sqrt", shifted := self.raw("Add", x, epsilon)))
        return self.record(
            y, (x, lambda dy: self.raw("Div", self.scale(self.raw("Mul", dy, y), -0.5), shifted))
        )

    def product(self, a: Value, b: Value, flip_a: bool = False, flip_b: bool = False) -> Value:
        """Of two matrices, or of two equally long stacks of them. To flip is to transpose."""
        shape = (*a.shape[:-2], a.shape[-1 if flip_a else -2], b.shape[-2 if flip_b else -1])
        y = self.raw("FusedMatMul", a, b, shape=shape, transA=int(flip_a), transB=int(flip_b))
        self._graph.node[-1].domain = _CONTRIB

        def towards_a(dy: Value) -> Value:
            if flip_a:
                return self.product(b, dy, flip_b, True)
            return self.product(dy, b, False, not flip_b)

        def towards_b(dy: Value) -> Value:
            if flip_b:
                return self.product(dy, a, True, flip_a)
            return self.product(a, dy, not flip_a)

        return self.record(y, (b, towards_b), (a, towards_a))

    def mix(self, matrix: NDArray[Any], x: Value) -> Value:
        """Each row of the result is a fixed mixture of the rows of a matrix, or of a stack's."""
        shape = (*x.shape[:-2], len(matrix), x.shape[-1])
        y = self.raw("MatMul", self.constant(matrix), x, shape=shape)
        return self.record(y, (x, lambda dy: self.mix(matrix.T, dy)))

    def rows(self, x: Value, table: Table) -> Value:
        """Some rows of a matrix. The gradient gathers too, as the runtime scatters slowly."""
        table, (count, length) = np.ravel(table), x.shape
        if np.array_equal(table, np.arange(count)):
            return x
        y = self.gather(self.with_zero_row(x) if table.min() == NO_ROW else x, table)

        def towards_x(dy: Value) -> Value:
            readers = readers_of(table, count)
            copies = self.reshape(self.rows(dy, readers), len(readers), count * length)
            return self.reshape(self.sum(copies), count, length)

        return self.record(y, (x, towards_x))

    def gather(self, x: Value, table: Table) -> Value:
        """With no gradient."""
        shape = (table.size, *x.shape[1:])
        return self.raw("Gather", x, self.constant(np.ravel(table), np.int32), shape=shape)

    def with_zero_row(self, x: Value) -> Value:
        """With no gradient. It is the last row, which is where `NO_ROW` points."""
        count, length = x.shape
        return self.raw("Concat", x, self.zeros(1, length), shape=(count + 1, length), axis=0)

    def zeros(self, *shape: int) -> Value:
        return self.raw("ConstantOfShape", self.integers(*shape), shape=shape)

    def join(self, matrices: Sequence[Value]) -> Value:
        """Side by side."""
        ends = np.cumsum([one.shape[1] for one in matrices]).tolist()
        y = self.raw("Concat", *matrices, shape=(matrices[0].shape[0], ends[-1]), axis=1)

        def towards(x: Value, end: int) -> tuple[Value, Pullback]:
            span = (end - x.shape[1], end, 1)
            return x, lambda dy: self.raw("Slice", dy, *map(self.integers, span), shape=x.shape)

        return self.record(y, *map(towards, matrices, ends))

    def _summed_to(self, gradient: Value, x: Value) -> Value:
        for axis, length in enumerate(x.shape):
            if length == 1:
                gradient = self.sum(gradient, axis)
        return gradient


def readers_of(table: Table, count: int) -> Table:
    """A column for each of `count` rows, with the places in the table that name it."""
    places = np.flatnonzero(table != NO_ROW)
    places = places[np.argsort(table[places], kind="stable")]
    rows = table[places]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    readers = np.full((ranks.max(initial=0) + 1, count), NO_ROW)
    readers[ranks, rows] = places
    return readers
