"""Lets a merge method be written once, for a whole matrix and for a matrix that is read in chunks.

Most of a method works entry by entry, and so works on a chunk as it is. The exceptions are sums over the whole matrix,
such as a norm or a histogram. A method computes such a sum over the entries that it has, and passes it through
`Window.total`:

    def normalize(delta, window):
        squared_norm = window.total(jnp.sum(delta * delta))
        return delta / jnp.sqrt(squared_norm)

With the whole matrix at hand, `total` returns its argument. In chunks, the executor (`merging/streaming.py`) runs the
method over all chunks several times, and each run is called a pass:

- In pass 0 no total is known. `total` notes the chunk's partial sum, and returns it as a placeholder. The executor
  takes only `Window.pending_sums()` from the compiled program, so XLA deletes all that depends on the placeholder.
  The executor adds up the partial sums of all chunks.
- In pass 1, the first call of `total` returns that finished sum. If the method calls `total` again, that partial sum
  is the pass's output, and so on. If it does not, the method's result is right, and is written.

So a method that needs n sums, one after another, takes n + 1 passes. `Window.map` lets independent sums, such as one
per donor, share a pass.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Matrix = Float[Array, "rows columns"]
Count = Int[Array, ""]
Sums = TypeVar("Sums")
Result = TypeVar("Result")

_ROW_SEGMENTS = 8
_MIN_COLUMNS_TO_SEGMENT = 1024


class Window:
    """A chunk's view of the rest of its matrix. `Window()` is that of a whole matrix.

    A window counts the calls made to it, so make a new one for each call of a method.

    Attributes:
        start: The index of the chunk's first entry in the flattened matrix.
        counts: This chunk's argument to each call of `total_before`. The executor adds them to `earlier_counts` for
            the next chunk.
    """

    def __init__(
        self,
        start: Count | int = 0,
        totals: Sequence[Sequence[Any]] = (),
        earlier_counts: Int[Array, " counts"] | None = None,
    ) -> None:
        """`totals[p]` lists the sums that pass p finished, in the order in which the method asks for them."""
        self.start = start
        self.counts: list[Count] = []
        self._totals = totals
        self._earlier_counts = earlier_counts
        # This chunk's partial sums, laid out like `totals`, and the pass in which the next one is finished.
        self._partial_sums: list[list[Any]] = []
        self._next_pass = 0

    def total(self, partial_sum: Sums) -> Sums:
        """Returns the sum of `partial_sum` over all chunks. It is an array or a tree of arrays."""
        pass_index = self._next_pass
        self._next_pass += 1
        if pass_index == len(self._partial_sums):
            self._partial_sums.append([])
        position = len(self._partial_sums[pass_index])
        self._partial_sums[pass_index].append(partial_sum)
        is_finished = pass_index < len(self._totals)
        return self._totals[pass_index][position] if is_finished else partial_sum

    def total_before(self, count: Count) -> Count | int:
        """Returns the sum of `count` over the chunks before this one. Chunks run in order, so this takes no pass."""
        may_depend_on_placeholder = self._next_pass > len(self._totals)
        if self._earlier_counts is None or may_depend_on_placeholder:
            return 0
        position = len(self.counts)
        self.counts.append(count)
        return self._earlier_counts[position]

    def map(self, function: Callable[..., Result], *iterables: Iterable[Any]) -> list[Result]:
        """Returns `list(map(function, *iterables))`, and has the calls share passes.

        No call may depend on the result of another.
        """
        first_pass = self._next_pass
        results = []
        for arguments in zip(*iterables, strict=True):
            self._next_pass = first_pass
            results.append(function(*arguments))
        self._next_pass = len(self._partial_sums)
        return results

    def pending_sums(self) -> list[Any] | None:
        """Returns this chunk's part of the first sums that are not finished yet, or None if all are.

        The executor calls this after the method has run. None means that the method's result is right.
        """
        current_pass = len(self._totals)
        return self._partial_sums[current_pass] if current_pass < len(self._partial_sums) else None


def row_sums(matrix: Matrix) -> Float[Array, " rows"]:
    """Returns `matrix.sum(axis=1)`, in an order that is faster on a CPU.

    There, XLA writes a sum's operand to memory first. Adding up eight segments of each row, entry by entry, fuses with
    the computation of the operand, and leaves an eighth as much to write.
    """
    columns = matrix.shape[1]
    if columns >= _MIN_COLUMNS_TO_SEGMENT and columns % _ROW_SEGMENTS == 0:
        matrix = functools.reduce(operator.add, jnp.split(matrix, _ROW_SEGMENTS, axis=1))
    return matrix.sum(axis=1)


def flat_indices(chunk: Matrix) -> Int[Array, "rows columns"]:
    """Returns each entry's index in the flattened chunk."""
    row = jax.lax.broadcasted_iota(jnp.int32, chunk.shape, 0)
    column = jax.lax.broadcasted_iota(jnp.int32, chunk.shape, 1)
    return row * chunk.shape[1] + column
