"""Delta algebra on parameter trees. Every function is pure, and works under `jit`.

A tree may also be one array. A leaf's last two axes are a matrix, and any before them a stack of separate
matrices, as layers are; a vector is one row. Results are float32, but for `add`. `density`, `gamma`, `epsilon`
and `seed` are Python numbers, while weights, `scale` and `t` may be traced.

>>> first, second = jnp.array([4.0, -3.0, 1.0, 0.5]), jnp.array([2.0, 5.0, -1.0, 0.0])
>>> elect([trim(first, 0.5), trim(second, 0.5)]).tolist()
[3.0, 5.0, 0.0, 0.0]
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conversion.errors import InputError
from frism_jax.merging.algebra import combine, sparsify
from frism_jax.merging.algebra.sparsify import Key, Rescale, Scalar
from frism_jax.merging.algebra.window import Matrix, Window

__all__ = [
    "add",
    "breadcrumbs",
    "dare",
    "della",
    "drop",
    "elect",
    "linear",
    "model_stock",
    "slerp",
    "subtract",
    "task_arithmetic",
    "ties",
    "trim",
]

Tree = Any
Weights = Sequence[Scalar] | None


def _listed(trees: Sequence[Tree]) -> Sequence[Tree]:
    if not isinstance(trees, list | tuple) or not trees:
        raise InputError("Pass a list of one or more trees, one for each model.")
    return trees


def _by_matrix(function: Callable[[list[Matrix], Window, Key], Matrix], trees: Sequence[Tree], *seed: int) -> Tree:
    def on_leaf(path: Any, *leaves: Any) -> jax.Array:
        name, shape = jax.tree_util.keystr(path), jnp.shape(leaves[0])
        if any(jnp.shape(leaf) != shape for leaf in leaves):
            raise InputError(f"The trees differ in the shape of {name or 'their leaf'}.")
        if 0 in shape:
            return jnp.zeros(shape)
        rows, columns = (1, 1, *shape)[-2:]
        stacks = [jnp.asarray(leaf, jnp.float32).reshape(-1, rows, columns) for leaf in leaves]
        keys = np.stack([sparsify.random_key(0, f"{seed}{name}", index) for index in range(len(stacks[0]))])
        return jax.lax.map(lambda item: function(item[0], Window(), item[1]), (stacks, keys)).reshape(shape)

    return jax.tree.map_with_path(on_leaf, *_listed(trees))


def _weights(trees: Sequence[Tree], weights: Weights) -> list[Scalar]:
    if weights is not None and len(weights) != len(trees):
        raise InputError(f"There are {len(weights)} weights for {len(trees)} trees. Give one for each.")
    return [1.0] * len(trees) if weights is None else [jnp.asarray(weight, jnp.float32) for weight in weights]


def _check_shares(**shares: float) -> None:
    for name, share in shares.items():
        if not 0 <= share <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {share}.")


def subtract(new: Tree, old: Tree) -> Tree:
    """`new - old`, leaf by leaf."""
    return _by_matrix(lambda pair, *_: pair[0] - pair[1], [new, old])


def add(params: Tree, delta: Tree, scale: Scalar = 1.0) -> Tree:
    """`params + scale · delta`, rounded once to each leaf's dtype. Dictionaries in `delta` may leave out keys."""
    if isinstance(delta, Mapping):
        if unknown := [key for key in delta if key not in params]:
            raise InputError(f"The delta has '{unknown[0]}', which the parameters lack.")
        return {**params, **{key: add(params[key], part, scale) for key, part in delta.items()}}
    total = _by_matrix(lambda pair, *_: pair[0] + scale * pair[1], [params, delta])
    return jax.tree.map(lambda new, old: new.astype(old.dtype), total, params)


def trim(delta: Tree, density: float, gamma: float = 0.0) -> Tree:
    """Keeps each matrix's largest `density` share by magnitude, after dropping the very largest `gamma` share."""
    _check_shares(density=density, gamma=gamma)

    def one(matrices: list[Matrix], window: Window, _: Key) -> Matrix:
        dropped, kept = sparsify.trim_counts(matrices[0].size, density, gamma)
        if dropped:
            return jnp.where(sparsify.between(matrices[0], dropped, kept, window), matrices[0], 0)
        return jnp.where(sparsify.largest(matrices[0], kept, window), matrices[0], 0)

    return _by_matrix(one, [delta])


def drop(
    delta: Tree, density: float, seed: int = 0, *, epsilon: float = 0.0, rescale: Rescale = "l1", donor: int = 0
) -> Tree:
    """Keeps each entry with chance `density`, give or take `epsilon` by its rank along the last axis.

    `rescale` restores each matrix's L1 norm (`l1`), divides by the chance (`density`) or does neither (`off`).
    The mask depends on `seed`, `donor`, the leaf's path and the entry's index.
    """
    epsilon = 0 if density in (0, 1) else epsilon
    _check_shares(**{"density - epsilon": density - epsilon, "density + epsilon": density + epsilon})
    if rescale not in ("l1", "density", "off"):
        raise InputError(f"rescale must be l1, density or off, not {rescale}.")

    def one(matrices: list[Matrix], window: Window, key: Key) -> Matrix:
        chance = sparsify.chance_by_rank(matrices[0], density, epsilon) if epsilon else density
        return sparsify.keep(matrices[0], sparsify.at_random(matrices[0], chance, key, window), rescale, chance, window)

    return _by_matrix(one, [delta], seed, donor)


def elect(deltas: Sequence[Tree], weights: Weights = None, normalize: bool = True) -> Tree:
    """The weighted mean, or sum, of the entries whose sign wins the weighted vote. A tie goes to plus."""
    return _by_matrix(lambda matrices, *_: combine.elect(matrices, _weights(deltas, weights), normalize), deltas)


def linear(trees: Sequence[Tree], weights: Weights = None, normalize: bool = True) -> Tree:
    """The weighted mean, or sum, of weights or of deltas. Weights that add up to zero are not divided by."""
    return _by_matrix(lambda matrices, *_: combine.weighted_sum(matrices, _weights(trees, weights), normalize), trees)


def task_arithmetic(deltas: Sequence[Tree], weights: Weights = None) -> Tree:
    """Σ weight · delta (arXiv 2212.04089)."""
    return linear(deltas, weights, normalize=False)


def ties(deltas: Sequence[Tree], density: float, weights: Weights = None) -> Tree:
    """TIES (arXiv 2306.01708): `trim`, then `elect`."""
    return elect([trim(delta, density) for delta in _listed(deltas)], weights)


def dare(
    deltas: Sequence[Tree], density: float, weights: Weights = None, seed: int = 0, rescale: Rescale = "l1"
) -> Tree:
    """DARE (arXiv 2311.03099): `drop`, then sum. The paper rescales by `density`."""
    return task_arithmetic(
        [drop(d, density, seed, rescale=rescale, donor=n) for n, d in enumerate(_listed(deltas))], weights
    )


def della(
    deltas: Sequence[Tree], density: float, weights: Weights = None, seed: int = 0, epsilon: float = 0.15
) -> Tree:
    """DELLA (arXiv 2406.11617): `drop` by rank, then `elect`."""
    return elect([drop(d, density, seed, epsilon=epsilon, donor=n) for n, d in enumerate(_listed(deltas))], weights)


def breadcrumbs(deltas: Sequence[Tree], density: float, weights: Weights = None, gamma: float = 0.01) -> Tree:
    """Model breadcrumbs (arXiv 2312.06795): `trim` at both ends, then sum."""
    return task_arithmetic([trim(delta, density, gamma) for delta in _listed(deltas)], weights)


def slerp(first: Tree, second: Tree, t: Scalar) -> Tree:
    """Spherical interpolation of weights, not deltas: `first` at t = 0 and `second` at t = 1."""
    return _by_matrix(lambda pair, window, _: combine.slerp(pair[0], pair[1], t, window), [first, second])


def model_stock(deltas: Sequence[Tree]) -> Tree:
    """Model stock (arXiv 2403.19522): the mean of N deltas times N c / (1 + (N - 1) c), c their mean cosine."""
    if len(deltas) < 2:
        raise InputError("model_stock needs two or more deltas.")
    return _by_matrix(lambda matrices, window, _: combine.model_stock(matrices, window), deltas)
