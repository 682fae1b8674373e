"""Ways to make one matrix's delta sparse. Each gives the same entries whole and in chunks."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jaxtyping import Array, Bool, Float, Int, UInt32

from frism_jax.merging.algebra.window import Matrix, Window, indices, row_sums

Rescale = Literal["l1", "density", "off"]
Mask = Bool[Array, "rows columns"]
Scalar = Float[Array, ""] | float
Key = UInt32[Array | np.ndarray, " 2"]

_LOW_BITS = 16
_SHORT = 256


def trim_counts(entries: int, density: float, gamma: float) -> tuple[int, int]:
    """How many of the largest entries to drop, and how many to keep after them.

    `density` has the first claim. Plain trimming, with no `gamma`, keeps at least one entry.
    """
    kept = max(math.floor(density * entries), int(density > 0 and not gamma))
    return min(math.floor(gamma * entries), entries - kept), kept


def _magnitudes(delta: Matrix) -> Int[Array, "rows columns"]:
    """Integers that sort as the entries' absolute values do."""
    return jax.lax.bitcast_convert_type(delta, jnp.int32) & 0x7FFFFFFF


def _find(counts: Int[Array, " bins"], wanted: Int[Array, ""]) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The bin in which the running count reaches `wanted`, and how many are still wanted from that bin."""
    if len(counts) > _SHORT:  # Running counts are slow, so a run of bins is found first.
        runs = jnp.pad(counts, (0, -len(counts) % _SHORT)).reshape(-1, _SHORT)
        run, wanted = _find(runs.sum(axis=1), wanted)
        place, wanted = _find(runs[run], wanted)
        return run * _SHORT + place, wanted
    before = jnp.sum(jnp.tri(len(counts), dtype=jnp.int32) * counts, axis=1) < wanted
    return before.sum(), wanted - jnp.sum(counts, where=before)


def largest(delta: Matrix, count: Int[Array, ""] | int, window: Window) -> Mask:
    """Exactly `count` entries of largest magnitude; among equals, the first in reading order.

    Nothing is sorted. Two histograms, of the magnitudes' high bits and then of the low ones, give the threshold.
    """
    ranks, bins = 0x7FFFFFFF - _magnitudes(delta), 1 << _LOW_BITS  # The largest entry comes first.

    def histogram(digits: Array) -> Array:
        counts = jnp.zeros(bins, jnp.int32).at[digits.ravel()].add(1, mode="drop", wrap_negative_indices=False)
        return window.total(counts)

    high, wanted = _find(histogram(ranks >> _LOW_BITS), jnp.asarray(count))
    low, wanted = _find(histogram(ranks - high * bins), wanted)
    threshold = high * bins + low

    # Sums of floats are faster, and exact up to 2²⁴.
    by_row = row_sums((ranks == threshold).astype(jnp.float32 if delta.shape[1] <= 2**24 else int)).astype(int)
    wanted -= window.before(by_row.sum())
    last_row, in_row = _find(by_row, wanted)
    last_column, _ = _find((ranks[jnp.minimum(last_row, len(delta) - 1)] == threshold).astype(int), in_row)
    end = jnp.where(wanted > by_row.sum(), delta.size, last_row * delta.shape[1] + last_column + (wanted > 0))
    return ranks - (indices(delta) < end) < threshold  # One comparison an entry, which XLA vectorises.


def between(delta: Matrix, dropped: Int[Array, ""] | int, kept: Int[Array, ""] | int, window: Window) -> Mask:
    """The `kept` entries that follow the `dropped` largest."""
    top, both = window.each(lambda count: largest(delta, count, window), (dropped, dropped + kept))
    return both & ~top


def random_key(seed: int, name: str, donor: int) -> Key:
    return np.frombuffer(xxhash.xxh3_64_digest(f"{seed}/{donor}/{name}".encode()), "<u4")


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: every bit of the input reaches every bit of the output."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def at_random(delta: Matrix, chance: Matrix | Scalar, key: Key, window: Window) -> Mask:
    """Each entry with its `chance`. A draw is a hash of the key and the entry's index, so chunks do not matter."""
    index = (window.start + indices(delta)).astype(jnp.uint32)
    draws = _mix(_mix(index + key[0]) ^ key[1]) >> 8
    return draws.astype(jnp.int32).astype(jnp.float32) * 2.0**-24 < chance


def chance_by_rank(delta: Matrix, density: Scalar, epsilon: Scalar) -> Matrix:
    """DELLA's chances: from `density - epsilon` for a row's smallest entry to `density + epsilon` for its largest."""
    rows, columns = delta.shape
    # A sort of one operand is several times faster than argsort, so the column takes the magnitude's last bits.
    place = (1 << (columns - 1).bit_length()) - 1
    order = jnp.sort((_magnitudes(delta) & ~place) | jnp.arange(columns), axis=1, stable=False) & place
    steps = jnp.broadcast_to(jnp.linspace(-1, 1, columns) if columns > 1 else jnp.zeros(1), delta.shape)
    ranked = jnp.zeros_like(delta).at[jnp.arange(rows)[:, None], order].set(steps, mode="promise_in_bounds")
    return density + epsilon * ranked


def keep(delta: Matrix, mask: Mask, rescale: Rescale, chance: Matrix | Scalar, window: Window) -> Matrix:
    """The masked entries, scaled to the delta's L1 norm (`l1`), divided by their chance (`density`) or as they are."""
    kept = jnp.where(mask, delta, 0)
    if rescale == "off":
        return kept
    if rescale == "density":
        return jnp.where(mask, delta / chance, 0)
    before, after = window.total((row_sums(jnp.abs(delta)).sum(), row_sums(jnp.abs(kept)).sum()))
    return kept * safe_ratio(before, after)


def safe_ratio(top: Array, bottom: Array) -> Array:
    """Zero where `bottom` is."""
    return jnp.where(bottom != 0, top / jnp.where(bottom != 0, bottom, 1), 0)
