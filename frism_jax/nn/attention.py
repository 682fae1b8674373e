"""Grouped-query attention."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_LARGE_SCORES = 512 * 512


def attention(
    query: Float[Array, "batch heads queries size"],
    key: Float[Array, "batch kv_heads keys size"],
    value: Float[Array, "batch kv_heads keys size"],
    mask: Bool[Array, "#batch #queries keys"] | None = None,
) -> Float[Array, "batch heads queries size"]:
    """softmax(q kᵀ / √size) v. A query with every key masked gets a finite, meaningless result."""
    batch, _, queries, size = query.shape
    kv_heads, keys = key.shape[1:3]
    grouped = query.reshape(batch, kv_heads, -1, queries, size) * size**-0.5

    def one_head(q: Array, k: Array, v: Array) -> Array:
        scores = jnp.einsum("bgqd,bkd->bgqk", q, k, preferred_element_type=jnp.float32)
        return jnp.einsum("bgqk,bkd->bgqd", jax.nn.softmax(_masked(scores, mask)).astype(v.dtype), v)

    def large_head(head: list[Array]) -> Array:
        """The softmax's sum divides the result, which is smaller than the scores."""
        q, k, v = head
        scores = _masked(jnp.einsum("bgqd,bkd->bgqk", q, k, preferred_element_type=jnp.float32), mask)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        sums = jnp.einsum("bgqk,bkd->bgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return (sums / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)

    if jax.default_backend() == "cpu" and queries == 1:
        # With the keys on the left and the heads where they are, XLA does not transpose the cache at each step.
        scores = jnp.einsum("bhkd,bhgd->bhkg", key, grouped[:, :, :, 0], preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(_masked(scores.swapaxes(2, 3), mask)).astype(value.dtype)
        result = jnp.einsum("bhgk,bhkd->bhgd", weights, value)
    elif jax.default_backend() == "cpu" and queries * keys >= _LARGE_SCORES:
        # One head's scores stay in the processor's cache, which is several times faster than all at once.
        result = jax.lax.map(large_head, [x.swapaxes(0, 1) for x in (grouped, key, value)]).swapaxes(0, 1)
    else:
        result = jax.vmap(one_head, in_axes=1, out_axes=1)(grouped, key, value)
    return result.reshape(query.shape)


def _masked(scores: Array, mask: Array | None) -> Array:
    return scores if mask is None else jnp.where(mask[:, None], scores, jnp.finfo(jnp.float32).min)


def split_heads(x: Float[Array, "batch length width"], heads: int) -> Float[Array, "batch heads length size"]:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def merge_heads(x: Float[Array, "batch heads length size"]) -> Float[Array, "batch length width"]:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def causal_mask(
    queries: Int[Array, "#batch queries"], keys: int, window: int | None = None
) -> Bool[Array, "#batch queries keys"]:
    """The query at each index sees the keys up to its own, or the last `window` of them."""
    distance = queries[..., None] - jnp.arange(keys)
    return (distance >= 0) & (distance < window) if window else distance >= 0
