"""Ways to make one matrix's delta sparse. Each gives the same entries whole and in chunks."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jaxtyping import Array, Bool, Float, Int, UInt32

from frism_jax.merging.algebra.window import Matrix, Window

Rescale = Literal["l1", "density", "off"]
Mask = Bool[Array, "rows columns"]
Scalar = Float[Array, ""] | float
Key = UInt32[Array | np.ndarray, " 2"]

_LOW_BITS = 16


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
    running = jnp.cumsum(counts)
    before = running < wanted
    return before.sum(), wanted - jnp.sum(counts, where=before)


def largest(delta: Matrix, count: Int[Array, ""] | int, window: Window) -> Mask:
    """Exactly `count` entries of largest magnitude; among equals, the first in reading order.

    Nothing is sorted. Two histograms, of the magnitudes' high bits and then of the low ones, give the threshold.
    """
    ranks = 0x7FFFFFFF - _magnitudes(delta)  # The largest entry comes first.

    def histogram(digits: Array, bins: int) -> Array:
        return window.total(jnp.zeros(bins, jnp.int32).at[digits.ravel()].add(1, mode="promise_in_bounds"))

    high, wanted = _find(histogram(ranks >> _LOW_BITS, 1 << (31 - _LOW_BITS)), jnp.asarray(count))
    bins = 1 << _LOW_BITS
    low, wanted = _find(histogram(jnp.where(ranks >> _LOW_BITS == high, ranks % bins, bins), bins + 1)[:-1], wanted)
    threshold = (high << _LOW_BITS) | low

    tied = ranks == threshold
    by_row = jax.lax.dynamic_update_slice(jnp.zeros(window.rows, jnp.int32), tied.sum(axis=1), (window.start,))
    last_row, wanted = _find(window.total(by_row), wanted)
    # Only the chunk that holds the last row uses this; for the others the index is clamped.
    in_last_row = jnp.cumsum(tied[jnp.clip(last_row - window.start, 0, len(delta) - 1)]) <= wanted
    rows = window.row_numbers(delta)
    return (ranks < threshold) | (tied & ((rows < last_row) | ((rows == last_row) & in_last_row)))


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
    columns = delta.shape[1]
    index = window.row_numbers(delta).astype(jnp.uint32) * columns + jnp.arange(columns, dtype=jnp.uint32)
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
    before, after = window.total((jnp.abs(delta).sum(), jnp.abs(kept).sum()))
    return kept * safe_ratio(before, after)


def safe_ratio(top: Array, bottom: Array) -> Array:
    """Zero where `bottom` is."""
    return jnp.where(bottom != 0, top / jnp.where(bottom != 0, bottom, 1), 0)
