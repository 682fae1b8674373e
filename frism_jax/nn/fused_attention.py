"""Self-attention that never materialises the matrix of scores: splash attention on TPUs, and cuDNN on GPUs."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from frism_jax.parallel.sharding import batch_and_heads_spec, mesh_of

Kernel = Literal["splash", "interpreted splash", "cudnn", "xla"]
"""An implementation of fused attention. "interpreted splash" and "xla" run the TPU's and the GPU's calls on a CPU."""

_LENGTH_MULTIPLE = 128
"""The kernels work on tiles of this many tokens, so sequences are padded to a multiple of it."""
_LARGEST_SPLASH_BLOCK = 512

_Queries = Float[Array, "batch heads length size"]
_KeysOrValues = Float[Array, "batch kv_heads length size"]


def fused_attention(
    query: Float[Array, "batch heads length size"],
    key: Float[Array, "batch kv_heads length size"],
    value: Float[Array, "batch kv_heads length size"],
    visible: Bool[Array, "batch length"] | None,
    kernel: Kernel,
    causal: bool,
    window: int | None = None,
) -> Float[Array, "batch heads length size"]:
    """Returns softmax(q kᵀ / √size) v, as `attention` does, in memory that is linear in the length.

    `visible` is false at padding, which no token attends to and whose result is finite but meaningless. With a
    `window`, a token attends only to that many of the latest tokens.
    """
    batch, kv_heads, length, _ = key.shape
    if visible is None:
        visible = jnp.ones((batch, length), bool)
    padding = -length % _LENGTH_MULTIPLE
    visible = jnp.pad(visible, [(0, 0), (0, padding)])
    padded = [jnp.pad(x, [(0, 0), (0, 0), (0, padding), (0, 0)]) for x in (query, key, value)]

    implementation = _splash_attention if "splash" in kernel else _cudnn_attention
    attend: Callable[..., Array] = functools.partial(implementation, kernel=kernel, causal=causal, window=window)
    mesh = mesh_of(query)
    if mesh:
        # The compiler cannot partition a custom kernel, so each device is handed its examples and heads.
        spec = batch_and_heads_spec(mesh, batch, kv_heads)
        in_specs = (spec, spec, spec, PartitionSpec(spec[0]))
        attend = jax.shard_map(attend, mesh=mesh, in_specs=in_specs, out_specs=spec, check_vma=False)
    return attend(*padded, visible)[:, :, :length]


def _splash_attention(
    query: _Queries,
    key: _KeysOrValues,
    value: _KeysOrValues,
    visible: Bool[Array, "batch length"],
    kernel: Kernel,
    causal: bool,
    window: int | None,
) -> _Queries:
    """Runs the Pallas splash kernel on each example."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, length, size = query.shape
    mask: splash.Mask
    if window and window < length:
        mask = splash.LocalMask((length, length), (window - 1, 0), 0)
    elif causal:
        mask = splash.CausalMask((length, length))
    else:
        mask = splash.FullMask((length, length))

    block_sizes = range(_LARGEST_SPLASH_BLOCK, 0, -_LENGTH_MULTIPLE)
    block = next(block for block in block_sizes if length % block == 0)
    attend_one_example = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),
        interpret=kernel != "splash",
    )
    # Padding forms a second segment. It attends to itself, so no row of the mask is empty.
    segment_ids = visible.astype(jnp.int32)
    scaled_query = (query.astype(jnp.float32) * size**-0.5).astype(query.dtype)
    return jax.vmap(attend_one_example)(scaled_query, key, value, splash.SegmentIds(segment_ids, segment_ids))


def _cudnn_attention(
    query: _Queries,
    key: _KeysOrValues,
    value: _KeysOrValues,
    visible: Bool[Array, "batch length"],
    kernel: Kernel,
    causal: bool,
    window: int | None,
) -> _Queries:
    """Runs cuDNN's kernel. It accepts padding only at the end, so visible tokens are moved to the front and back."""
    visible_first = jnp.argsort(~visible, axis=1, stable=True)[..., None, None]

    def pack(x: Array) -> Array:
        return jnp.take_along_axis(x.swapaxes(1, 2), visible_first, axis=1)

    attended = jax.nn.dot_product_attention(
        pack(query),
        pack(key),
        pack(value),
        is_causal=causal,
        # A causal mask already hides padding that comes last.
        key_value_seq_lengths=None if causal else jnp.maximum(visible.sum(axis=1, dtype=jnp.int32), 1),
        local_window_size=(window - 1, 0) if window and window < query.shape[2] else None,
        implementation="cudnn" if kernel == "cudnn" else "xla",
    )
    original_order = jnp.argsort(visible_first, axis=1)
    return jnp.take_along_axis(attended, original_order, axis=1).swapaxes(1, 2)
