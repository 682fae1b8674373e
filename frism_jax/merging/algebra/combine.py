"""Ways to combine several models' versions of one matrix."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from frism_jax.merging.algebra.sparsify import Scalar, safe_ratio
from frism_jax.merging.algebra.window import Matrix, Window, row_sums

_PARALLEL = 0.9995


def add_up(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _weighted(deltas: Sequence[Matrix], weights: Sequence[Scalar]) -> list[Matrix]:
    """The minimum keeps XLA from fusing a product into a sum, where terms that should cancel would leave a rest."""
    return [jnp.minimum(w * d, jnp.finfo(jnp.float32).max) for w, d in zip(weights, deltas, strict=True)]


def weighted_sum(deltas: Sequence[Matrix], weights: Sequence[Scalar], normalize: bool) -> Matrix:
    total = add_up(_weighted(deltas, weights))
    return total / _nonzero(add_up(map(jnp.asarray, weights))) if normalize else total


def _nonzero(divisor: Array) -> Array:
    return jnp.where(divisor == 0, 1, divisor)


def elect(
    deltas: Sequence[Matrix], weights: Sequence[Scalar], normalize: bool, voters: Sequence[Matrix] = ()
) -> Matrix:
    """Sums the weighted entries that have the sign of the weighted sum, which is plus in a tie.

    `normalize` divides by the weights of those that agree. `voters` count in the vote but add nothing.
    """
    weighted = _weighted(deltas, weights)
    positive = add_up([*weighted, *voters]) >= 0
    agrees = [jnp.where(positive, entries > 0, entries < 0) for entries in weighted]
    total = add_up(jnp.where(mask, entries, 0) for mask, entries in zip(agrees, weighted, strict=True))
    if not normalize:
        return total
    return total / _nonzero(add_up(jnp.where(mask, w, 0) for mask, w in zip(agrees, weights, strict=True)))


def _cosines(matrices: Sequence[Matrix], window: Window) -> list[Array]:
    """The cosine of each pair; zero where a matrix is."""
    pairs = list(itertools.combinations(range(len(matrices)), 2))
    squares, products = window.total(
        ([row_sums(m * m).sum() for m in matrices], [row_sums(matrices[i] * matrices[j]).sum() for i, j in pairs])
    )
    norms = [jnp.sqrt(square) for square in squares]
    return [safe_ratio(p, norms[i] * norms[j]).clip(-1, 1) for p, (i, j) in zip(products, pairs, strict=True)]


def slerp(first: Matrix, second: Matrix, t: Scalar, window: Window) -> Matrix:
    """From `first` (t = 0) to `second` along the arc between their directions; along the line if nearly parallel."""
    (cosine,) = _cosines([first, second], window)
    straight = jnp.abs(cosine) > _PARALLEL
    angle = jnp.arccos(jnp.where(straight, 0, cosine))
    a, b = (jnp.where(straight, share, jnp.sin(share * angle) / jnp.sin(angle)) for share in (1 - t, t))
    return a * first + b * second


def model_stock(deltas: Sequence[Matrix], window: Window) -> Matrix:
    """The mean of N deltas times N c / (1 + (N - 1) c), where c is their mean cosine."""
    count, cosine = len(deltas), jnp.stack(_cosines(deltas, window)).mean()
    divisor = 1 + (count - 1) * cosine
    # Deltas that cancel give a divisor of zero, up to rounding.
    return safe_ratio(cosine, jnp.where(jnp.abs(divisor) < 1e-6, 0, divisor)) * add_up(deltas)
