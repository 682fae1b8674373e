"""The one vision transformer: square tiles or the patches of a whole image in, a feature for each patch out."""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from frism_jax.nn import rope
from frism_jax.nn.activations import activation
from frism_jax.nn.attention import attention, causal_mask, merge_heads, split_heads
from frism_jax.nn.conditioning import AdaLN, Conditioning, CrossAttention, States
from frism_jax.nn.fused_attention import Kernel, fused_attention
from frism_jax.nn.matmul import mixed_dot
from frism_jax.nn.rope import Rope
from frism_jax.parallel.sharding import constrain_batch_sharding

_FUSED_FROM = 256
"""Shorter runs of patches would be mostly padding in a fused kernel."""


@dataclasses.dataclass(frozen=True)
class ViTConfig:
    image_size: int | None
    """The side that the learned positions were made for; None if there are none."""
    patch_size: int
    width: int
    depth: int
    heads: int
    mlp_width: int
    norm_epsilon: float
    activation: str
    rms_norm: bool = False
    class_token: bool = False
    patch_bias: bool = True
    first_norm: bool = False
    last_norm: bool = True
    fused_qkv: bool = False
    qkv_bias: bool = True
    qk_norms: bool = False
    gated_mlp: bool = False
    layer_scale: bool = False
    taps: tuple[int, ...] = ()
    """States to return beside the last: 0 is the first block's input, and n the n-th block's output."""
    frames: int | None = None
    """If set, the input is `Patches`, each of which repeats its pixels this often."""
    rope: Rope | None = None
    group: int = 1
    """`Patches` come in runs of this many."""
    windowed: tuple[bool, ...] = ()
    """For each block, whether a patch sees only its own run."""
    kernel: Kernel | None = None
    mixed: bool = False
    causal: bool = False
    """For CLIP's text tower, which has the same blocks."""

    def blank(self) -> Any:
        """The smallest input."""
        if not self.frames:
            return jnp.zeros((1, 3, self.image_size, self.image_size))
        places = jnp.zeros((1, self.group, 2), jnp.int32)
        pixels = jnp.zeros((1, self.group, 3 * self.frames * self.patch_size**2))
        return Patches(pixels, places, jnp.ones((1, self.group), bool), jnp.ones((1, 2), jnp.int32))


class Patches(NamedTuple):
    """Images of any shape, each as a padded list of patches."""

    pixels: Float[Array, "count patches values"]
    places: Int[Array, "count patches 2"]
    """Row and column."""
    real: Bool[Array, "count patches"]
    shape: Int[Array, "count 2"]
    """Each image's rows and columns."""


class ViTState(NamedTuple):
    """A pass through the tower, between two blocks."""

    states: States
    tapped: list[States]
    places: Int[Array, "count patches 2"] | None
    real: Bool[Array, "count patches"] | None


def norm_layer(config: ViTConfig, name: str | None = None) -> nn.Module:
    return nn.RMSNorm(config.norm_epsilon, name=name) if config.rms_norm else layer_norm(config.norm_epsilon, name)


def layer_norm(epsilon: float, name: str | None = None) -> nn.Module:
    # The fast variance, E[x²] - E[x]², loses digits on the large activations of trained towers.
    return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)


class ViTBlock(nn.Module):
    config: ViTConfig

    @nn.compact
    def __call__(
        self,
        carry: tuple[States, list[States]],
        layer: Int[Array, ""],
        guidance: Conditioning | None,
        rotation: rope.Rotation | None,
        real: Bool[Array, "count patches"] | None,
    ) -> tuple[tuple[States, list[States]], None]:
        c = self.config
        x, tapped = constrain_batch_sharding(carry[0]), carry[1]
        dense = functools.partial(nn.Dense, dot_general=mixed_dot if c.mixed else None)

        def scaled(name: str, y: States) -> States:
            return y * self.param(name, nn.initializers.ones, (c.width,)) if c.layer_scale else y

        def normed(name: str, site: int, y: States) -> States:
            y = norm_layer(c, name)(y)
            return guidance.modulated(y, site) if isinstance(guidance, AdaLN) else y

        h = normed("attention_norm", 0, x)
        if c.fused_qkv:
            q, k, v = jnp.split(dense(3 * c.width, c.qkv_bias, name="qkv_proj")(h), 3, axis=-1)
        else:
            q, k, v = (dense(c.width, c.qkv_bias, name=f"{part}_proj")(h) for part in "qkv")
        if c.qk_norms:
            q, k = nn.RMSNorm(1e-6, name="q_norm")(q), nn.RMSNorm(1e-6, name="k_norm")(k)
        q, k, v = (split_heads(part, c.heads) for part in (q, k, v))
        if rotation is not None:
            q, k = rope.rotate(q, rotation), rope.rotate(k, rotation)
        x += scaled("attention_scale", dense(c.width, name="o_proj")(_attention(c, layer, q, k, v, real)))
        if isinstance(guidance, CrossAttention):
            x += guidance.read(h, c.heads)

        h = normed("mlp_norm", 1, x)
        inner = activation(c.activation)(dense(c.mlp_width, name="fc1")(h))
        if c.gated_mlp:
            inner *= dense(c.mlp_width, name="up_proj")(h)
        x += scaled("mlp_scale", dense(c.width, name="fc2")(inner))
        return (x, [jnp.where(layer + 1 == tap, x, kept) for tap, kept in zip(c.taps, tapped, strict=True)]), None


def stacked_blocks(config: ViTConfig) -> Any:
    scanned = nn.scan(
        nn.remat(ViTBlock, prevent_cse=False),
        variable_axes={"params": 0},
        split_rngs={"params": True},
        in_axes=(0, 0, nn.broadcast, nn.broadcast),
    )
    return scanned(config, name="layers")


def _attention(c: ViTConfig, layer: Array, q: Array, k: Array, v: Array, real: Array | None) -> States:
    count, heads, patches, size = q.shape
    if c.causal:
        return merge_heads(attention(q, k, v, causal_mask(jnp.arange(patches)[None], patches)))

    def in_runs(run: int) -> States:
        parts = [x.reshape(count, heads, -1, run, size).swapaxes(1, 2).reshape(-1, heads, run, size) for x in (q, k, v)]
        visible = None if real is None else real.reshape(-1, run)
        if c.kernel and run >= _FUSED_FROM:
            seen = fused_attention(parts[0], parts[1], parts[2], visible, c.kernel, causal=False)
        else:
            seen = attention(parts[0], parts[1], parts[2], None if visible is None else visible[:, None])
        return merge_heads(seen).reshape(count, patches, -1)

    if not any(c.windowed):
        return in_runs(patches)
    return jax.lax.cond(jnp.array(c.windowed)[layer], lambda: in_runs(c.group), lambda: in_runs(patches))


def _interpolated(table: Float[Array, "places width"], patches: Patches) -> States:
    """Bilinear in a square table whose corners lie on the image's."""
    side = round(len(table) ** 0.5)
    at = patches.places * (side - 1) / jnp.maximum(patches.shape[:, None] - 1, 1)
    low = jnp.floor(at).astype(jnp.int32)
    ends = [(low, 1 - (at - low)), (jnp.minimum(low + 1, side - 1), at - low)]
    terms = [
        table[rows[..., 0] * side + columns[..., 1]] * (down[..., :1] * across[..., 1:])
        for rows, down in ends
        for columns, across in ends
    ]
    return sum(terms[1:], terms[0])


class PatchEmbedding(nn.Module):
    config: ViTConfig

    @nn.compact
    def __call__(self, pixels: Float[Array, "count patches values"]) -> States:
        c = self.config
        shape = (3, *([c.frames] if c.frames else []), c.patch_size, c.patch_size, c.width)
        kernel = self.param("kernel", nn.initializers.normal(), shape)
        x = pixels.astype(kernel.dtype) @ kernel.reshape(-1, c.width)
        return x + self.param("bias", nn.initializers.zeros, (c.width,)) if c.patch_bias else x


class ViT(nn.Module):
    config: ViTConfig

    @nn.compact
    def __call__(
        self,
        images: Float[Array, "tiles 3 size size"] | Patches | ViTState,
        blocks: range | None = None,
        guidance: Conditioning | None = None,
    ) -> tuple[States, list[States]]:
        """The last states, and those of `taps`. To run only some `blocks`, pass only their parameters."""
        c = self.config
        x, tapped, places, real = images if isinstance(images, ViTState) else self._start(images)
        rotation = c.rope.rotation(places) if c.rope and places is not None else None
        (x, tapped), _ = stacked_blocks(c)((x, tapped), jnp.array(blocks or range(c.depth)), guidance, rotation, real)
        return layer_norm(c.norm_epsilon, "norm")(x) if c.last_norm else x, tapped

    def _start(self, images: Float[Array, "tiles 3 size size"] | Patches) -> ViTState:
        c, patch = self.config, self.config.patch_size
        side = (c.image_size or 0) // patch
        table = self.param("positions", nn.initializers.normal(), (side**2 + c.class_token, c.width)) if side else None
        embed, places, real = PatchEmbedding(c, name="patches"), None, None
        if isinstance(images, Patches):
            places, real = images.places, images.real
            x = embed(images.pixels) + (0 if table is None else _interpolated(table, images).astype(table.dtype))
        else:
            grid = images[..., : side * patch, : side * patch].reshape(-1, 3, side, patch, side, patch)
            x = embed(grid.transpose(0, 2, 4, 1, 3, 5).reshape(len(grid), side * side, -1))
            if c.class_token:
                first = self.param("class_token", nn.initializers.normal(), (c.width,))
                x = jnp.concatenate([jnp.broadcast_to(first, (len(x), 1, c.width)), x], axis=1)
            x += 0 if table is None else table
        if c.first_norm:
            x = layer_norm(c.norm_epsilon, "first_norm")(x)
        return ViTState(x, [x] * len(c.taps), places, real)
