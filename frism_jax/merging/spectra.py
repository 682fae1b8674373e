"""The spectral form of a delta, and gated injection. All of it is pure.

For a matrix τ with SVD U diag(s) Vᵀ, the gated delta U diag(z·s) Vᵀ equals U diag(z) Uᵀτ. So only
the singular vectors on τ's smaller side are needed, and they are the eigenvectors of its Gram matrix.
"""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from flax import struct
from jaxtyping import Array, Float

from conversion.errors import InputError
from frism_jax.merging.exact import exact_jit
from frism_jax.nn.gated_svd import GatedDelta

_EXACT = jax.lax.Precision.HIGHEST
_LARGE_SIDE = 1024
"""A matrix with a smaller side has little to save on its Gram matrix, and stays in one compiled program."""


class Basis(struct.PyTreeNode):
    """A delta as `left @ right`, one singular direction to a column of `left` and a row of `right`.

    The factor on the smaller side is orthonormal; the other carries the singular values.
    """

    left: Float[Array, "*stack rows rank"]
    right: Float[Array, "*stack rank columns"]
    values: Float[Array, "*stack rank"]
    """Singular values, largest first."""
    energy: Float[Array, "*stack"]
    """The squared norm of the whole delta, with the directions that a rank limit dropped."""

    @property
    def vectors(self) -> Float[Array, "*stack smaller rank"]:
        """The orthonormal directions."""
        return self.left if self.left.shape[-2] <= self.right.shape[-1] else self.right.mT

    @property
    def input_directions(self) -> Float[Array, "*stack rank columns"]:
        """The right singular vectors, as rows: inputs in a checkpoint's layout. That of a zero value is zero."""
        norms = jnp.linalg.norm(self.right, axis=-1, keepdims=True)
        return jnp.where(self.values[..., None] > 0, self.right / jnp.where(norms > 0, norms, 1), 0)

    def gated(self, gates: Float[Array, "*#stack #rank"] | float) -> GatedDelta:
        return GatedDelta(self.left, jnp.broadcast_to(jnp.asarray(gates, jnp.float32), self.values.shape), self.right)


def is_basis(node: Any) -> bool:
    return isinstance(node, Basis)


def _wide(delta: Float[Array, "*stack rows columns"]) -> Float[Array, "*stack smaller larger"]:
    chex.assert_scalar_non_negative(delta.ndim - 2)
    return jnp.asarray(delta if delta.shape[-2] <= delta.shape[-1] else delta.mT, jnp.float32)


def project(delta: Float[Array, "*stack rows columns"], vectors: Float[Array, "*stack smaller rank"]) -> Basis:
    """The basis of `delta` along given orthonormal directions."""
    wide = _wide(delta)
    rest = jnp.matmul(vectors.mT, wide, precision=_EXACT)
    left, right = (vectors, rest) if wide.shape == delta.shape else (rest.mT, vectors.mT)
    return Basis(left, right, jnp.linalg.norm(rest, axis=-1), jnp.square(wide).sum(axis=(-2, -1)))


def _gram(delta: Float[Array, "*stack rows columns"]) -> Float[Array, "*stack smaller smaller"]:
    wide = _wide(delta)
    peak = jnp.abs(wide).max(axis=(-2, -1), keepdims=True)
    unit = wide / jnp.where(peak > 0, peak, 1)  # The Gram matrix of tiny entries would underflow.
    return jnp.matmul(unit, unit.mT, precision=_EXACT)


def _ordered(
    delta: Float[Array, "*stack rows columns"], vectors: Float[Array, "*stack smaller smaller"], rank: int | None
) -> Basis:
    """The basis along the Gram matrix's eigenvectors, which come smallest first."""
    basis = project(delta, vectors[..., ::-1][..., :rank])
    # Small eigenvalues are noise and can be negative, so the order comes from the measured norms.
    order = jnp.argsort(basis.values, axis=-1, descending=True)
    return basis.replace(
        left=jnp.take_along_axis(basis.left, order[..., None, :], axis=-1),
        right=jnp.take_along_axis(basis.right, order[..., None], axis=-2),
        values=jnp.take_along_axis(basis.values, order, axis=-1),
    )


def decompose(delta: Any, rank: int | None = None) -> Any:
    """The `Basis` of a matrix, or a tree of them for a tree of matrices.

    Leading axes are a stack of separate matrices, as layers are. `rank` keeps the largest directions only.

    >>> decompose(jnp.diag(jnp.array([1.0, 3.0]))).values.tolist()
    [3.0, 1.0]
    """
    if rank is not None and rank < 1:
        raise InputError(f"rank must be 1 or more, not {rank}.")
    return jax.tree.map(lambda matrix: _ordered(matrix, jnp.linalg.eigh(_gram(matrix))[1], rank), delta)


def inject(params: Any, basis: Any, gates: Any, scale: float | Float[Array, ""] = 1.0) -> Any:
    """`W + scale · U diag(gates · s) Vᵀ` for each matrix that has a basis (FRISM, arXiv 2601.21187).

    Args:
        params: A matrix or a tree. Leaves without a basis are returned as they are.
        basis: What `decompose` returned, for `params` or a subtree of it.
        gates: How open each direction is, from 0 (closed) to 1 (open), not logits. A tree like `basis`
            of arrays that broadcast to `Basis.values`, or one number for all.
        scale: The paper's λ.

    Returns:
        A tree like `params`, computed in float32 and rounded once to each leaf's dtype.

    >>> basis = decompose(jnp.diag(jnp.array([1.0, 3.0])))
    >>> inject(jnp.zeros((2, 2)), basis, jnp.array([1.0, 0.0])).tolist()
    [[0.0, 0.0], [0.0, 3.0]]
    """
    if is_basis(basis):
        update = scale * basis.gated(gates).fold(_EXACT)
        chex.assert_equal_shape([params, update])
        return (update + params).astype(params.dtype)
    keys = list(basis) if isinstance(basis, Mapping) else range(len(basis))
    changed = {
        key: inject(params[key], basis[key], gates[key] if isinstance(gates, Mapping | list | tuple) else gates, scale)
        for key in keys
    }
    if isinstance(params, Mapping):
        return {**params, **changed}
    return type(params)(changed.get(index, leaf) for index, leaf in enumerate(params))


_on_device, gram, ordered = exact_jit(decompose, static=(1,)), exact_jit(_gram), exact_jit(_ordered, static=(2,))


def _symmetric_gram(delta: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "smaller smaller"]:
    """As `_gram`. BLAS knows that the product is symmetric, and so does half of XLA's work."""
    wide = delta if len(delta) <= delta.shape[1] else delta.T
    with np.errstate(invalid="ignore"):
        unit = wide / (max(wide.max(), -wide.min()) or 1)
        return unit @ unit.T


def decompose_compiled(delta: Float[Array | np.ndarray, "rows columns"], rank: int | None) -> Basis:
    """Beside a TPU the host finds the eigenvectors: the TPU's `eigh` is very slow to compile, for each size."""
    backend, delta = jax.default_backend(), jnp.asarray(delta, jnp.float32)
    if backend == "cpu" and min(delta.shape) >= _LARGE_SIDE:
        return ordered(delta, jnp.linalg.eigh(_symmetric_gram(np.asarray(delta)))[1], rank)
    if backend != "tpu":
        return _on_device(delta, rank)
    # SciPy refuses NaN. It reaches the basis all the same, where the callers look for it.
    return ordered(delta, scipy.linalg.eigh(np.nan_to_num(np.asarray(gram(delta))), driver="evd")[1], rank)


def fold(basis: Basis, gates: Float[Array, "*#stack #rank"]) -> Float[Array, "*stack rows columns"]:
    """The gated delta alone."""
    return basis.gated(gates).fold(_EXACT)


fold_compiled = exact_jit(fold)
