"""Self-attention that never holds the matrix of scores: splash on TPUs, cuDNN on GPUs."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from frism_jax.parallel.sharding import batch_and_heads_spec, mesh_of

Kernel = Literal["splash", "interpreted splash", "cudnn", "xla"]
"""The second and the last run the same calls on a CPU, slowly."""

_TILE = 128
_LARGEST_BLOCK = 512


def fused_attention(
    query: Float[Array, "batch heads length size"],
    key: Float[Array, "batch kv_heads length size"],
    value: Float[Array, "batch kv_heads length size"],
    visible: Bool[Array, "batch length"] | None,
    kernel: Kernel,
    causal: bool,
    window: int | None = None,
) -> Float[Array, "batch heads length size"]:
    """As `attend`, over the keys that are `visible`. A query that is not gets a finite, meaningless result."""
    batch, kv_heads, length, _ = key.shape
    extra = -length % _TILE
    visible = jnp.pad(jnp.ones((batch, length), bool) if visible is None else visible, [(0, 0), (0, extra)])
    padded = [jnp.pad(x, [(0, 0), (0, 0), (0, extra), (0, 0)]) for x in (query, key, value)]
    call = _splash if "splash" in kernel else _cudnn
    run: Callable[..., Array] = functools.partial(call, kernel=kernel, causal=causal, window=window)
    if mesh := mesh_of(query):  # The compiler cannot split a kernel, so each device is given its rows and heads.
        spec = batch_and_heads_spec(mesh, batch, kv_heads)
        specs = spec, spec, spec, PartitionSpec(spec[0])
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)
    return run(*padded, visible)[:, :, :length]


def _splash(q: Array, k: Array, v: Array, visible: Array, kernel: Kernel, causal: bool, window: int | None) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, length, size = q.shape
    square = length, length
    mask: splash.Mask = splash.CausalMask(square) if causal else splash.FullMask(square)
    if window and window < length:
        mask = splash.LocalMask(square, (window - 1, 0), 0)
    block = next(block for block in range(_LARGEST_BLOCK, 0, -_TILE) if length % block == 0)
    one_row = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),
        interpret=kernel != "splash",
    )
    # Padding is a segment of its own, so it attends to itself and no row is empty.
    segments = splash.SegmentIds(*[visible.astype(jnp.int32)] * 2)
    return jax.vmap(one_row)((q.astype(jnp.float32) * size**-0.5).astype(q.dtype), k, v, segments)


def _cudnn(q: Array, k: Array, v: Array, visible: Array, kernel: Kernel, causal: bool, window: int | None) -> Array:
    """cuDNN takes padding only at the end, so the visible tokens are moved to the front and back again."""
    order = jnp.argsort(~visible, axis=1, stable=True)[..., None, None]
    packed = [jnp.take_along_axis(x.swapaxes(1, 2), order, axis=1) for x in (q, k, v)]
    result = jax.nn.dot_product_attention(
        packed[0],
        packed[1],
        packed[2],
        is_causal=causal,
        key_value_seq_lengths=None if causal else jnp.maximum(visible.sum(axis=1, dtype=jnp.int32), 1),
        local_window_size=(window - 1, 0) if window and window < q.shape[2] else None,
        implementation="cudnn" if kernel == "cudnn" else "xla",
    )
    return jnp.take_along_axis(result, jnp.argsort(order, axis=1), axis=1).swapaxes(1, 2)
