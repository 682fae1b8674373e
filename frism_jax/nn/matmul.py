"""Matrix products in the forms that XLA runs fastest on a CPU.

Mixed products take float32 arrays and round the factors to bfloat16, as a TPU does by default. Arrays that are stored
in bfloat16 would be converted back to float32 for every other operation.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

MIXED = "mixed"
"""The `compute_dtype` that uses mixed products."""
FLIPPED = "flipped"
"""The name of a kernel that is held as [outputs, inputs], for `flipped_product`."""
_MOST_FLIPPED_BYTES = 2 * 10**9


def stored_dtype(compute_dtype: str) -> jnp.dtype:
    return jnp.dtype("float32" if compute_dtype == MIXED else compute_dtype)


def flipped_bytes(entries: int) -> int:
    """Of a flipped copy of blocks with so many weights; 0 if they are too large to hold a second time."""
    return 4 * entries if 4 * entries <= _MOST_FLIPPED_BYTES else 0


def product(
    a: Float[Array, "*batch inner"], b: Float[Array, "inner outputs"], mixed: bool
) -> Float[Array, "*batch outputs"]:
    """`a @ b`. A product with a vector is not rounded, since XLA has no fast kernel for it in bfloat16."""
    if not mixed or 1 in (a.size // len(b), *b.shape):
        return a @ b
    return _rounded(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], -1)


def flipped_product(
    a: Float[Array, "*batch inner"], b: Float[Array, "outputs inner"]
) -> Float[Array, "*batch outputs"]:
    """`a @ b.T`. XLA repacks a product's right factor, which for few rows takes longer than multiplying."""
    flipped = jax.lax.optimization_barrier(jnp.einsum("oi,ri->or", b, a.reshape(-1, a.shape[-1])))
    return flipped.T.reshape(*a.shape[:-1], -1)


def mixed_dot(a: Array, b: Array, dimensions: Any, **options: Any) -> Array:
    """For the `dot_general` of a `Dense`."""
    return product(a, b, True)


def _multiply(subscripts: str, a: Array, b: Array) -> Array:
    # The barriers keep XLA from folding a transposition into the product: it has no bfloat16 kernel for most.
    a, b = jax.lax.optimization_barrier((a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)))
    return jax.lax.optimization_barrier(jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32))


@jax.custom_vjp
def _rounded(a: Float[Array, "rows inner"], b: Float[Array, "inner outputs"]) -> Float[Array, "rows outputs"]:
    return _multiply("ri,io->ro", a, b)


def _backward(factors: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    """JAX's own rule would leave `change` in float32."""
    a, b = factors
    return _multiply("ro,io->ri", change, b), _multiply("ir,ro->io", jax.lax.optimization_barrier(a.T), change)


_rounded.defvjp(lambda a, b: (_rounded(a, b), (a, b)), _backward)
