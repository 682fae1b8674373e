"""The executor: applies a method to one tensor, in chunks of rows, with one compiled program a pass."""

import collections
import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from conversion.errors import InputError
from conversion.layout import Slot
from conversion.reader import aligned_bytes, split_range
from conversion.writer import is_finite, not_finite, round_to
from frism_jax.merging.algebra.combine import add_up
from frism_jax.merging.algebra.window import Matrix, Window, row_sums
from frism_jax.merging.alignment import Alignment, Roles

CHUNK_ENTRIES = 1 << 19
"""Chunks are padded with zeros to one size, at most this, so that tensors of every shape share one program a pass."""
_CHUNK_OVERHEAD = 1 << 16
"""A chunk takes as long to start as this many entries take to merge."""
_ROW_CHUNKS = 8
"""A method that needs true rows is compiled for each shape. Its chunks are this much larger, to save passes."""
_HELD_CHUNKS = 16
"""A tensor of up to this many chunks is held from pass to pass. A larger one is read again."""
_WORTH_TUNING = 10**8
_FLOAT32 = np.dtype(np.float32)


class Operands(NamedTuple):
    """One tensor of every model, in float32 and in the checkpoints' layout."""

    weight: Matrix
    """The VLM's."""
    deltas: list[Matrix]
    """Each donor's, less its base's."""
    vlm_delta: Matrix
    """The VLM's, less that of its own base."""


class TensorUpdate(NamedTuple):
    update: Callable[[Operands, Float[Array, ""], Any, Window], Matrix]
    """What to add to the VLM's weight, from the operands, the scale, the tensor's numbers and the window.

    Methods that are equal share compiled programs.
    """
    numbers: Callable[[Slot], Any]
    """The method's parameters for one tensor."""
    whole: bool = False
    """Whether `update` needs the whole matrix. It is then called as it is, and its numbers may be anything."""
    by_row: bool = False
    """Whether `update` needs the matrix's own rows. Otherwise entries come in any shape, padded with zeros."""


class SquaredNorms(NamedTuple):
    """Squared norms over a tensor or a part of it."""

    update: Any = 0.0
    surviving: Any = 0.0
    """Of the update, at the entries that rounding did not put back."""
    delta: Any = 0.0
    """Of the sum of the donors' deltas."""
    weight: Any = 0.0

    def plus(self, other: "SquaredNorms") -> "SquaredNorms":
        return SquaredNorms(*(float(a) + float(b) for a, b in zip(self, other, strict=True)))


def _operands(stored: Sequence[Array], roles: Roles) -> Operands:
    values = [value.astype(jnp.float32) for value in stored]
    return Operands(values[0], [values[donor] - values[base] for donor, base in roles[0]], values[0] - values[roles[1]])


def _settle(
    stored: Sequence[Array], update: Matrix, roles: Roles, dtype: np.dtype | None
) -> tuple[Array, SquaredNorms]:
    """The new weight, rounded once to `dtype`, or with no dtype the update itself; and its `SquaredNorms`."""
    weight, deltas, _ = _operands(stored, roles)
    exact, limits = weight + update, jnp.finfo(_FLOAT32 if dtype is None else dtype)
    moved = jax.lax.reduce_precision(exact, limits.nexp, limits.nmant) != weight
    totals = SquaredNorms(
        *(row_sums(x * x).sum() for x in (update, jnp.where(moved, update, 0), add_up(deltas), weight))
    )
    if dtype is None:
        return update, totals
    # Where nothing is added the stored bits are kept, since a sum would turn -0.0 into 0.0.
    return jnp.where(update == 0, stored[0].astype(dtype), exact.astype(dtype)), totals


class _Program(NamedTuple):
    update: Callable[..., Matrix]
    roles: Roles
    dtype: np.dtype | None
    alone: bool
    """Whether the chunk is the whole tensor, so that one pass will do."""


_UNUSED_PASSES = "cpu-parallel-task-assigner,dot-library-rewriter"
"""Tensors already run side by side, so a CPU does not split each small loop over threads as well. Nor does it hand sums
to a library, for which every operand would be written out in float32."""


@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_disable_hlo_passes": _UNUSED_PASSES})
def _pass(
    program: _Program, stored: Sequence[Array], start: Array, scale: Array, numbers: Any, known: Any, earlier: Array
) -> tuple[Any, tuple[Array, SquaredNorms] | None, list[Array]]:
    """Either this chunk's part of the next sums, or its result; and what it counted for the next chunk."""
    window = Window() if program.alone else Window(start, known, earlier)
    change = program.update(_operands(stored, program.roles), scale, numbers, window)
    if not program.alone and (wanted := window.wanted()) is not None:
        return wanted, None, window.counted
    return None, _settle(stored, change, program.roles, program.dtype), window.counted


_compiling: dict[Hashable, "threading.Lock | None"] = {}


@contextlib.contextmanager
def _first_alone(program: Hashable) -> Iterator[None]:
    """Holds other threads back until a program has been called once, or each of them would compile it."""
    with _compiling.setdefault(program, threading.Lock()) or contextlib.nullcontext():
        yield
        _compiling[program] = None


def _on(device: Any, steps: Iterator[Any]) -> Iterator[Any]:
    """Computes each of `steps` on `device`, without making that the default of whoever takes them."""
    while True:
        with jax.default_device(device):
            step = next(steps, None)
        if step is None:
            return
        yield step


_whole_operands = jax.jit(_operands, static_argnums=1)
_whole_settle = jax.jit(_settle, static_argnums=(2, 3))


def job_bytes(alignment: Alignment, whole: bool) -> int:
    """About what the largest tensor takes to merge: each model's rows as stored, and float32 intermediates."""
    largest = max(math.prod(alignment.vlm.spec(slot).shape) for slot in alignment.slots)
    stored, intermediates = 2 * len(alignment.models), 8 * len(alignment.pairs) + 16
    if whole:
        return largest * (stored + intermediates)
    return min(largest, _HELD_CHUNKS * CHUNK_ENTRIES) * stored + CHUNK_ENTRIES * intermediates


def _read(alignment: Alignment, slot: Slot, rows: range) -> list[np.ndarray]:
    stored = [model.read(slot, rows) for model in alignment.models]
    if (unshared := alignment.unshared(slot, rows)) is not None:
        for value in stored:
            value[unshared] = 0
    return stored


def _block(value: np.ndarray, entries: int) -> np.ndarray:
    """The entries in a matrix whose shape depends on `entries` alone, followed by zeros."""
    columns = math.gcd(entries, 1024)
    block = aligned_bytes(entries * value.itemsize).view(value.dtype)
    block[: value.size], block[value.size :] = value.reshape(-1), 0
    return block.reshape(-1, columns)


def read_operands(alignment: Alignment, slot: Slot, whole: bool) -> Iterator[Operands]:
    """A tensor's operands, whole or in chunks, for work that looks at the models without merging them."""
    spec = alignment.vlm.spec(slot)
    for rows in [range(spec.matrix[0])] if whole else spec.chunks(CHUNK_ENTRIES):
        stored = _read(alignment, slot, rows)
        alignment.check_finite(slot, stored)
        yield _whole_operands(stored, alignment.roles)


@dataclasses.dataclass(frozen=True)
class StreamingMerger:
    alignment: Alignment
    method: TensorUpdate

    @property
    def memory(self) -> int:
        return job_bytes(self.alignment, self.method.whole)

    def pieces(self, slot: Slot, scale: float, dtype: np.dtype | None) -> Iterator[tuple[np.ndarray, SquaredNorms]]:
        """The merged tensor's rows in `dtype`, a chunk at a time. With no dtype, the update's in float32."""
        alignment = self.alignment
        narrow = _FLOAT32 if dtype is not None and dtype.itemsize == 8 else dtype  # JAX has no float64 by default.
        # The totals show NaN in any model, but for a base of the VLM that has no other role.
        unseen = {alignment.roles[1]} - {0, *(place for pair in alignment.roles[0] for place in pair)}
        results = self._whole if self.method.whole else self._chunked
        for rows, stored, (result, totals) in _on(self._device(slot), results(slot, np.float32(scale), narrow)):
            piece, totals = np.asarray(result), SquaredNorms(*map(float, totals))
            if not (math.isfinite(sum(totals)) and is_finite(piece) and all(is_finite(stored[n]) for n in unseen)):
                alignment.check_finite(slot, stored)
                if math.isnan(totals.update):
                    raise InputError(f"The method gives NaN for {alignment.vlm.names[slot]}. Check its settings.")
                raise not_finite(alignment.vlm.names[slot], piece.dtype, overflow=True)
            if dtype is not None and (unshared := alignment.unshared(slot, rows)) is not None:
                own = round_to(alignment.vlm.names[slot], alignment.vlm.read(slot, rows), dtype)
                piece = np.where(unshared[:, None], own, piece)
            yield (piece if dtype is None else piece.astype(dtype, copy=False)), totals

    @functools.cached_property
    def _chunk_entries(self) -> int:
        """The size that wastes least on padding and on starting chunks."""
        shapes = collections.Counter(self.alignment.vlm.spec(slot).matrix for slot in self.alignment.slots)

        def work(size: int) -> int:
            chunks = sum(count * -(-rows // max(1, size // columns)) for (rows, columns), count in shapes.items())
            return chunks * (size + _CHUNK_OVERHEAD)

        # A small model takes the one size that every small model shares, and so finds its programs compiled.
        if work(CHUNK_ENTRIES) < _WORTH_TUNING:
            return CHUNK_ENTRIES
        return min(range(CHUNK_ENTRIES, CHUNK_ENTRIES // 2, -1024), key=work)

    @functools.cached_property
    def _positions(self) -> dict[Slot, int]:
        return {slot: position for position, slot in enumerate(self.alignment.slots)}

    def _device(self, slot: Slot) -> Any:
        """The caller's choice, or the host's devices in turn."""
        devices = jax.local_devices()
        return jax.default_device.value or devices[self._positions[slot] % len(devices)]

    def _chunked(self, slot: Slot, scale: np.float32, dtype: np.dtype | None) -> Iterator[Any]:
        spec, numbers, by_row = self.alignment.vlm.spec(slot), self.method.numbers(slot), self.method.by_row
        (height, columns), size = spec.matrix, _ROW_CHUNKS * CHUNK_ENTRIES if by_row else self._chunk_entries
        chunks = spec.chunks(size) if by_row else split_range(height, max(1, size // columns))
        program = _Program(self.method.update, self.alignment.roles, dtype, by_row and len(chunks) == 1)

        def read(rows: range) -> list[np.ndarray]:
            stored = _read(self.alignment, slot, rows)
            return stored if by_row else [_block(value, max(size, columns)) for value in stored]

        held = functools.cache(read) if height * columns <= _HELD_CHUNKS * CHUNK_ENTRIES else read
        known: list[Any] = []
        # Each NumPy scalar would be copied to the device at every call, which takes as long as a small kernel.
        (scale, numbers), device = jax.device_put((scale, numbers)), jax.default_device.value
        while True:
            sums, earlier = None, np.zeros(2 * len(self.alignment.pairs) + 2, np.int32)
            for rows in chunks:
                stored, start = held(rows), np.int32(rows.start * columns % 2**31)
                with _first_alone((program, device, len(known), *((x.shape, x.dtype) for x in stored))):
                    parts, result, counted = _pass(program, stored, start, scale, numbers, known, earlier)
                earlier = earlier.copy()
                earlier[: len(counted)] += np.array(jax.device_get(counted), np.int32)
                if result is not None:
                    piece = np.asarray(result[0]).reshape(-1)[: len(rows) * columns].reshape(-1, columns)
                    yield rows, stored, (piece, result[1])
                else:
                    parts = jax.tree.map(_widened, parts)
                    sums = parts if sums is None else jax.tree.map(np.add, sums, parts)
            if sums is None:
                return
            known.append(jax.device_put(sums))

    def _whole(self, slot: Slot, scale: np.float32, dtype: np.dtype | None) -> Iterator[Any]:
        rows, roles = range(self.alignment.vlm.spec(slot).matrix[0]), self.alignment.roles
        stored = _read(self.alignment, slot, rows)
        self.alignment.check_finite(slot, stored)
        arguments = jnp.asarray(scale), self.method.numbers(slot), Window()
        update = self.method.update(_whole_operands(stored, roles), *arguments)
        yield rows, stored, _whole_settle(stored, update, roles, dtype)


def _widened(part: Array) -> np.ndarray:
    """Float sums over many chunks are added up in float64."""
    return np.asarray(part, np.float64 if part.dtype == _FLOAT32 else None)
