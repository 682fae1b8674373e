"""The one decoder: pre-norm blocks with rotary, grouped-query attention and a gated MLP."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from conversion import names
from frism_jax.nn import rope
from frism_jax.nn.activations import activation
from frism_jax.nn.attention import attention, causal_mask, merge_heads, split_heads
from frism_jax.nn.fused_attention import Kernel, fused_attention
from frism_jax.nn.gated_svd import DELTAS, PRODUCT, GatedLinear
from frism_jax.nn.matmul import FLIPPED, flipped_product
from frism_jax.nn.rope import Rope
from frism_jax.parallel.sharding import constrain_batch_sharding, constrain_head_sharding
from frism_jax.processing.batching import DecoderInputs

PROJECTIONS = {
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "o_proj": "self_attn.o_proj",
    "gate_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "down_proj": "mlp.down_proj",
}
"""The seven matrices of a block: our name, and the checkpoints'."""
PROBES = "probes"
"""A variable collection. Where it is mutable, each block leaves its queries, keys and mask in it."""
_POOLING = "pooling"
_KNOWN = "known"
_KEPT_ENTRIES = 400 * 10**6


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    max_length: int
    rope: Rope
    norm_epsilon: float
    activation: str = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    """Whether each head's queries and keys are normalised."""
    window: int | None = None
    """How many of the latest keys a query sees."""
    deep_layers: int = 0
    """After this many of the first layers, further features of the images are added."""
    tied: bool = False
    kernel: Kernel | None = None
    """For attention over whole sequences. By default the scores are written out."""
    mixed: bool = False
    """Whether the blocks' matrix products round their factors to bfloat16."""

    @property
    def feature_width(self) -> int:
        """Of an image token: its embedding, and then what it adds after each of `deep_layers`."""
        return self.width * (1 + self.deep_layers)


class KVCache(NamedTuple):
    """Keys and values of every layer. Each row's next ones are written at its `length`."""

    keys: Float[Array, "depth batch kv_heads capacity size"]
    values: Float[Array, "depth batch kv_heads capacity size"]
    length: Int[Array, " batch"]

    @classmethod
    def empty(cls, config: DecoderConfig, batch: int, capacity: int, dtype: jnp.dtype) -> "KVCache":
        zeros = jnp.zeros((config.depth, batch, config.kv_heads, capacity, config.head_size), dtype)
        return cls(zeros, zeros, jnp.zeros(batch, jnp.int32))

    def grown(self, extra: int) -> "KVCache":
        padding = ((0, 0), (0, 0), (0, 0), (0, extra), (0, 0))
        return KVCache(jnp.pad(self.keys, padding), jnp.pad(self.values, padding), self.length)

    def written(self, layer: Int[Array, ""], key: Array, value: Array) -> "KVCache":
        """Takes one token for each row, or whole prompts into an empty cache."""

        def put(old: Array, new: Array) -> Array:
            if new.shape[2] > 1:
                return jax.lax.dynamic_update_slice(old, new[None], (layer, 0, 0, 0, 0))
            return old.at[layer, jnp.arange(len(new)), :, self.length].set(new[:, :, 0], mode="drop")

        return self._replace(keys=put(self.keys, key), values=put(self.values, value))


States = Float[Array, "batch length width"]
Carry = tuple[States, KVCache | None]


def mean_pool(x: States, members: Bool[Array, "batch groups length"]) -> Float[Array, "batch groups width"]:
    """The mean state of each group of positions, in float32. An empty group gives zeros."""
    sums = jnp.matmul(members.astype(jnp.float32), x.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)
    return sums / jnp.maximum(members.sum(axis=-1, keepdims=True), 1)


def group_masks(owners: Int[Array | np.ndarray, "batch length"], count: int) -> Bool[Any, "batch count length"]:
    return owners[:, None] == np.arange(count)[:, None]


def _after(old: Array, start: Int[Array, " batch"], new: Array) -> Float[Array, "batch kv_heads length size"]:
    """`old`, with `new` in its place from each row's `start` on."""
    offsets = (jnp.arange(old.shape[2]) - start[:, None])[:, None, :, None]
    return jnp.where(offsets < 0, old, jnp.take_along_axis(new, offsets.clip(0, new.shape[2] - 1), axis=2))


class Block(nn.Module):
    """One layer, as the body of a scan. The cache is carried so that it is updated in place."""

    config: DecoderConfig

    @nn.compact
    def __call__(
        self,
        carry: Carry,
        layer: Int[Array, ""],
        rotation: rope.Rotation,
        mask: Bool[Array, "#batch length keys"],
        visible: Bool[Array, "batch keys"] | None,
        additions: Float[Array, "layers batch length width"] | None,
    ) -> tuple[Carry, None]:
        c = self.config
        x, cache = carry
        linear = functools.partial(GatedLinear, mixed=c.mixed)
        is_whole = 1 < x.shape[1] == mask.shape[2]
        # For one token a row it is cheaper to move the activations to the weights.
        settled = constrain_batch_sharding if x.shape[1] > 1 else lambda x: x
        x = settled(x)
        if self.has_variable(_POOLING, "owners"):
            self.sow(PROBES, "pooled", mean_pool(x, self.get_variable(_POOLING, "owners")))

        h = nn.RMSNorm(c.norm_epsilon, name="attention_norm")(x)
        query, key, value = (
            split_heads(linear(heads * c.head_size, c.qkv_bias, name=name)(h), heads)
            for name, heads in (("q_proj", c.heads), ("k_proj", c.kv_heads), ("v_proj", c.kv_heads))
        )
        if c.head_norms:
            query, key = (
                nn.RMSNorm(c.norm_epsilon, name="q_norm")(query),
                nn.RMSNorm(c.norm_epsilon, name="k_norm")(key),
            )
        query, key = rope.rotate(query, rotation), rope.rotate(key, rotation)
        if not self.is_initializing():
            self.sow(PROBES, "attention", (query, key, mask))
        if cache is not None:
            cache = cache.written(layer, key, value)
            key, value = cache.keys[layer], cache.values[layer]
        elif self.has_variable(_KNOWN, "cache"):
            known: KVCache = self.get_variable(_KNOWN, "cache")
            key, value = _after(known.keys, known.length, key), _after(known.values, known.length, value)
        if c.kernel and is_whole:
            seen = fused_attention(query, key, value, visible, c.kernel, causal=True, window=c.window)
        else:
            seen = attention(query, key, value, mask)
        x = settled(x + linear(c.width, c.output_bias, name="o_proj")(merge_heads(seen)))

        h = nn.RMSNorm(c.norm_epsilon, name="mlp_norm")(x)
        gate = activation(c.activation)(linear(c.mlp_width, c.mlp_bias, name="gate_proj")(h))
        up = linear(c.mlp_width, c.mlp_bias, name="up_proj")(h)
        x += linear(c.width, c.mlp_bias, name="down_proj")(gate * up)
        if additions is not None and len(additions):
            x += jnp.where(layer < len(additions), additions[jnp.minimum(layer, len(additions) - 1)], 0)
        return (settled(x), cache), None


def _remat_policy(c: DecoderConfig) -> Callable[..., bool]:
    """A small batch keeps its products for the backward pass. A larger one keeps only each layer's input."""
    most_tokens = _KEPT_ENTRIES // (c.depth * (2 * c.mlp_width + 9 * c.width))
    is_product = jax.checkpoint_policies.save_only_these_names(PRODUCT)

    def policy(primitive: Any, *values: Any, **parameters: Any) -> bool:
        return is_product(primitive, *values, **parameters) and values[0].shape[0] <= most_tokens

    return policy


def _as_they_are(*arrays: Any, **options: Any) -> list[Any]:
    return list(arrays)


def _to_float32(hidden: Array, weight: Array, dimensions: Any, **options: Any) -> Array:
    return jax.lax.dot_general(hidden.astype(weight.dtype), weight, dimensions, preferred_element_type=jnp.float32)


class Decoder(nn.Module):
    """Embeddings in, final hidden states out. Layers are stacked on axis 0 of each parameter and scanned."""

    config: DecoderConfig

    def setup(self) -> None:
        c = self.config
        self.embed = nn.Embed(c.vocab_size, c.width)
        self.layers = nn.scan(
            nn.remat(Block, prevent_cse=False, policy=_remat_policy(c)),
            variable_axes={"params": 0, DELTAS: 0, PROBES: 0, _KNOWN: 0},
            variable_broadcast=_POOLING,
            split_rngs={"params": True},
            in_axes=(0, *[nn.broadcast] * 4),
        )(c)
        self.norm = nn.RMSNorm(c.norm_epsilon)
        if not c.tied:
            self.head = nn.Dense(c.vocab_size, use_bias=False, promote_dtype=_as_they_are, dot_general=_to_float32)

    def embed_text(self, token_ids: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return self.embed(token_ids)

    def embed_inputs(self, inputs: DecoderInputs) -> tuple[States, Float[Array, "deep_layers batch length width"]]:
        """The embeddings with the images' in their places, and what the images add after the first layers."""
        shape = (*inputs.token_ids.shape, 1 + self.config.deep_layers, self.config.width)
        text, is_image = self.embed(inputs.token_ids), inputs.is_image[..., None]
        features = jnp.moveaxis(jnp.where(is_image, inputs.image_features, 0).astype(text.dtype).reshape(shape), 2, 0)
        return jnp.where(is_image, features[0], text), features[1:]

    def unembed(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        """In float32 whatever the weights are: bfloat16 would round a logit of 20 to a multiple of 1/8."""
        if self.has_variable("params", FLIPPED):
            return flipped_product(hidden, self.get_variable("params", FLIPPED))
        if not self.config.tied:
            return self.head(hidden)
        return _to_float32(hidden, self.embed.embedding, (((hidden.ndim - 1,), (1,)), ((), ())))

    def read(self, inputs: DecoderInputs, cache: KVCache | None = None) -> Carry:
        """The final hidden states of whole prompts."""
        x, additions = self.embed_inputs(inputs)
        return self(x, inputs.positions, inputs.visible, cache, additions)

    def __call__(
        self,
        x: States,
        positions: Int[Array, "#batch length 3"] | None = None,
        visible: Bool[Array, "batch keys"] | None = None,
        cache: KVCache | None = None,
        additions: Float[Array, "layers batch length width"] | None = None,
    ) -> Carry:
        """Attention is causal, over the keys that are `visible`. By default the positions count from 0."""
        x, cache = self.blocks(x, positions, visible, cache, additions)
        return self.final_norm(x), cache

    def final_norm(self, x: States) -> States:
        return self.norm(x)

    def blocks(
        self, x: States, positions: Array | None, visible: Array | None, cache: KVCache | None, additions: Array | None
    ) -> Carry:
        c, length = self.config, x.shape[1]
        places = jnp.arange(length)[None] + (0 if cache is None else cache.length[:, None])
        mask = causal_mask(places, length if cache is None else cache.keys.shape[3], c.window)
        mask = mask if visible is None else mask & visible[:, None]
        rotation = c.rope.rotation(places[..., None].repeat(3, -1) if positions is None else positions)
        (x, cache), _ = self.layers((x, cache), jnp.arange(c.depth), rotation, mask, visible, additions)
        return x, None if cache is None else cache._replace(length=cache.length + length)


def read_pooled(
    decoder: Decoder,
    params: names.Tree,
    inputs: DecoderInputs,
    cache: KVCache,
    members: Bool[Array, "batch groups length"],
) -> tuple[Carry, Float[Array, "batch layers groups width"]]:
    """As `Decoder.read`, with the pooled states too: of each block's input, and then the final ones."""
    variables = {"params": params, _POOLING: {"layers": {"owners": members}}}
    carry, probes = decoder.apply(variables, inputs, cache, method="read", mutable=PROBES)
    layers = jnp.concatenate([probes[PROBES]["layers"]["pooled"][0], mean_pool(carry[0], members)[None]])
    return carry, layers.swapaxes(0, 1)


def read_ends(
    decoder: Decoder, params: names.Tree, inputs: DecoderInputs, start: Int[Array, " batch"], count: int
) -> Float[Array, "batch count width"]:
    """The final states of `count` tokens from each row's `start` on. No gradient passes through the earlier tokens."""
    c, (rows, length) = decoder.config, inputs.token_ids.shape
    empty = KVCache.empty(c, rows, length, params["embed"]["embedding"].dtype)
    _, cache = decoder.bind({"params": params}).read(jax.lax.stop_gradient(inputs), empty)
    assert cache
    # As a variable it is scanned, where a carried cache would be kept whole for each layer's backward pass.
    known = KVCache(
        constrain_head_sharding(cache.keys), constrain_head_sharding(cache.values), jnp.tile(start, (c.depth, 1))
    )
    bound = decoder.bind({"params": params, _KNOWN: {"layers": {"cache": known}}})
    places = jnp.minimum(start[:, None] + jnp.arange(count), length - 1)
    ends = DecoderInputs(*(jax.vmap(lambda row, own: row[own])(x, places) for x in inputs))
    x, additions = bound.embed_inputs(ends)
    mask = causal_mask(places, length, c.window) & inputs.visible[:, None]
    (x, _), _ = bound.layers((x, None), jnp.arange(c.depth), c.rope.rotation(ends.positions), mask, None, additions)
    return bound.final_norm(x)


def decoder_rules(prefix: str, head: str = "lm_head") -> list[names.Rule]:
    """The names of a decoder that stands under `prefix` in a checkpoint."""
    block = prefix + "layers.{}."
    rules = [
        names.Rule(f"{prefix}embed_tokens.weight", "decoder/embed/embedding"),
        *names.norm(f"{block}input_layernorm", "decoder/layers/attention_norm"),
        *names.norm(f"{block}post_attention_layernorm", "decoder/layers/mlp_norm"),
        *names.norm(f"{block}self_attn.q_norm", "decoder/layers/q_norm"),
        *names.norm(f"{block}self_attn.k_norm", "decoder/layers/k_norm"),
        *names.norm(f"{prefix}norm", "decoder/norm"),
        *names.linear(head, "decoder/head"),
    ]
    for ours, theirs in PROJECTIONS.items():
        rules += names.linear(block + theirs, f"decoder/layers/{ours}")
    return rules
