"""Lets one function serve a whole matrix and a matrix that arrives in chunks.

A function asks its `Window` for each sum over the whole matrix. With the whole matrix at hand, the part is the
total. In chunks, the executor runs the function once for each sum that it asks for: a pass is told the totals
of the passes before it, and returns its chunk's part of the next one. XLA drops the rest of that pass.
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
T = TypeVar("T")
_FOLDS, _FOLDED_FROM = 8, 1024


class Window:
    """The entries from `start` on, in reading order; by default a whole matrix. It lives for one trace."""

    def __init__(
        self, start: Count | int = 0, known: Sequence[Sequence[Any]] = (), earlier: Int[Array, " counts"] | None = None
    ) -> None:
        self.start, self._known, self._earlier = start, known, earlier
        self.counted: list[Count] = []
        """What the executor is to add to `earlier` for the next chunk."""
        self._asked: list[list[Any]] = []
        self._level = 0

    def total(self, part: T) -> T:
        """The sum over all chunks of `part`, an array or a tree of arrays."""
        level = self._level
        self._level += 1
        if level == len(self._asked):
            self._asked.append([])
        self._asked[level].append(part)
        return self._known[level][len(self._asked[level]) - 1] if level < len(self._known) else part

    def before(self, count: Count) -> Count | int:
        """The sum of `count` over the chunks before this one. It needs no pass of its own."""
        if self._earlier is None or self._level > len(self._known):
            return 0
        self.counted.append(count)
        return self._earlier[len(self.counted) - 1]

    def each(self, function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
        """Like `map`, for calls that do not depend on one another, whose sums can then share passes."""
        first, results = self._level, []
        for arguments in zip(*columns, strict=True):
            self._level = first
            results.append(function(*arguments))
        self._level = len(self._asked)
        return results

    def wanted(self) -> list[Any] | None:
        """After the function has run: the parts of the first sums that were not known, if any."""
        return self._asked[len(self._known)] if len(self._asked) > len(self._known) else None


def row_sums(x: Matrix) -> Float[Array, " rows"]:
    """A CPU writes out whatever it is to sum. Adding eighths of each row first makes that eight times smaller."""
    if x.shape[1] >= _FOLDED_FROM and x.shape[1] % _FOLDS == 0:
        x = functools.reduce(operator.add, jnp.split(x, _FOLDS, axis=1))
    return x.sum(axis=1)


def indices(chunk: Matrix) -> Int[Array, "rows columns"]:
    """Each entry's place in the chunk, in reading order."""
    rows, columns = (jax.lax.broadcasted_iota(jnp.int32, chunk.shape, axis) for axis in (0, 1))
    return rows * chunk.shape[1] + columns
