"""A tile: a block of sums that stays in registers, as LLVM IR.

Every sum is made of chains of products that begin at fixed indices and run in order, whatever the shape of the tile
that holds it. That is why a token's bits depend neither on its batch nor on the processor.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numba.core import cgutils

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import I32, offset
from trueodds.ops.cpu.products import FLOATS, FP32, Product, add_halves
from trueodds.ops.cpu.target import LANES, REGISTERS

MOST_SUMS = REGISTERS * 3 // 4  # The other registers hold the factors.


class Sums:
    """[rows][vectors] sums, from 0, which belong at the pointer `memory`, in rows of floats `row_bytes` apart."""

    def __init__(
        self,
        builder: Any,
        rows: int,
        vectors: int,
        memory: Any,
        row_bytes: Any,
        product: Product = FP32,
        kind: Any = FLOATS,
    ) -> None:
        self._builder, self._rows, self._memory, self._row_bytes = builder, rows, memory, row_bytes
        self._product = product
        self._cells = {
            (row, vector): cgutils.alloca_once(builder, kind) for row in range(rows) for vector in range(vectors)
        }
        self.start(lambda row: kind(None))

    def start(self, of_row: Callable[[int], Any]) -> None:
        for (row, _), cell in self._cells.items():
            self._builder.store(of_row(row), cell)

    def store(self) -> None:
        for index, cell in self._cells.items():
            emit.write(self._builder, self._place(*index), self._builder.load(cell))

    def merge(self, combine: Callable[[Any, Any, int, int], Any]) -> None:
        """Replaces what memory holds by combine(held, sum, row, vector)."""
        if len(self._cells) > MOST_SUMS // 2:  # Otherwise there are registers for what memory holds too.
            emit.forget_memory(self._builder)
        for index, cell in self._cells.items():
            held = emit.read(self._builder, self._place(*index), FLOATS)
            emit.write(self._builder, self._place(*index), combine(held, self._builder.load(cell), *index))

    def fold(self) -> None:
        """Adds the sums to what memory holds, and starts them again."""
        self.merge(lambda held, own, *_: self._builder.fadd(held, own))
        self.start(lambda row: FLOATS(None))

    def add(self, column: Any, row_bytes: Any, vectors: Sequence[Any], first: int = 0) -> None:
        """Adds the outer product of the 32-bit words at the pointer `column` and `vectors`, from vector `first` on."""
        for row in range(self._rows):
            word = self._broadcast(column, row, row_bytes)
            for index, vector in enumerate(vectors, first):
                self._add_product(row, index, word, vector)

    def add_reading_twice(self, columns: tuple[Any, Any], row_bytes: Any, vectors: Sequence[Any], first: int) -> None:
        """As `add`, for two vectors and two pointers to one column. Every other row's word is read through both.

        A word that is used once becomes its product's operand, and takes no instruction of its own. For all rows,
        that would be more reads than a core can make.
        """
        for row in range(self._rows):
            for index, vector in enumerate(vectors):
                self._add_product(row, first + index, self._broadcast(columns[index & row], row, row_bytes), vector)

    def add_run(self, column: Any, row_bytes: Any, steps: Sequence[Sequence[Any]], starts: Any, first: int) -> None:
        """As `add` for each of several `steps`, with a product that sums in halves from the column at `starts`."""
        builder = self._builder
        for row in range(self._rows):
            for index, vectors in enumerate(zip(*steps, strict=True), first):
                halves, cell = self._broadcast(starts, row, row_bytes), self._cells[row, index]
                for step, vector in enumerate(vectors):
                    word = self._broadcast(offset(builder, column, 4 * step), row, row_bytes)
                    halves = self._product.add(builder, halves, vector, word)
                builder.store(add_halves(builder, builder.load(cell), halves), cell)

    def add_from(self, column: Any, row_bytes: Any, read: Callable[[Any], Any], pointers: Sequence[Any]) -> None:
        """As `add`, for vectors in memory. Where they would not all fit in registers, the column stays instead."""
        if len(self._cells) + len(pointers) < REGISTERS:
            self.add(column, row_bytes, list(map(read, pointers)))
            return
        words = [self._broadcast(column, row, row_bytes) for row in range(self._rows)]
        for index, vector in enumerate(map(read, pointers)):
            for row, word in enumerate(words):
                self._add_product(row, index, word, vector)

    def _place(self, row: int, vector: int) -> Any:
        return offset(self._builder, self._memory, (row, self._row_bytes), 4 * LANES * vector)

    def _broadcast(self, column: Any, row: int, row_bytes: Any) -> Any:
        builder = self._builder
        return emit.broadcast(builder, emit.read(builder, offset(builder, column, (row, row_bytes)), I32), LANES)

    def _add_product(self, row: int, index: int, word: Any, vector: Any) -> None:
        builder, cell = self._builder, self._cells[row, index]
        builder.store(self._product.add(builder, builder.load(cell), vector, word), cell)
