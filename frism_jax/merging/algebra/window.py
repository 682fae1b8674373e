"""Lets one function serve a whole matrix and a matrix that arrives in row chunks.

A function asks its `Window` for each sum over the whole matrix. With the whole matrix at hand, the part is the
total. In chunks, the executor runs the function once for each sum that it asks for: a pass is told the totals
of the passes before it, and returns its chunk's part of the next one. XLA drops the rest of that pass.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Matrix = Float[Array, "rows columns"]
T = TypeVar("T")


class Window:
    """Rows from `start` on, of a matrix that has `rows`. It lives for one trace of the function."""

    def __init__(self, rows: int, start: Int[Array, ""] | int = 0, known: Sequence[Sequence[Any]] = ()) -> None:
        self.rows, self.start, self._known = rows, start, known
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

    def row_numbers(self, chunk: Matrix) -> Int[Array, "rows 1"]:
        return self.start + jnp.arange(len(chunk))[:, None]
