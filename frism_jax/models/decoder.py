"""The one decoder: pre-norm blocks with rotary, grouped-query attention and a gated MLP."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from conversion import names
from frism_jax.layers import rope
from frism_jax.layers.activations import activation
from frism_jax.layers.attention import attend, causal_mask, join_heads, split_heads
from frism_jax.layers.gated_delta import DELTAS, GatedLinear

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
"""A variable collection. Where it is mutable, each block leaves its queries and keys in it."""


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
    rope_theta: float
    norm_epsilon: float
    activation: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False


class KVCache(NamedTuple):
    """Keys and values of every layer. The next ones are written at `length`."""

    keys: Float[Array, "depth batch kv_heads capacity size"]
    values: Float[Array, "depth batch kv_heads capacity size"]
    length: Int[Array, ""]

    @classmethod
    def empty(cls, config: DecoderConfig, batch: int, capacity: int, dtype: jnp.dtype) -> "KVCache":
        zeros = jnp.zeros((config.depth, batch, config.kv_heads, capacity, config.head_size), dtype)
        return cls(zeros, zeros, jnp.zeros((), jnp.int32))

    def grown(self, extra: int) -> "KVCache":
        padding = ((0, 0), (0, 0), (0, 0), (0, extra), (0, 0))
        return KVCache(jnp.pad(self.keys, padding), jnp.pad(self.values, padding), self.length)

    def written(self, layer: Int[Array, ""], key: Array, value: Array) -> "KVCache":
        start = (layer, 0, 0, self.length, 0)
        return self._replace(
            keys=jax.lax.dynamic_update_slice(self.keys, key[None], start),
            values=jax.lax.dynamic_update_slice(self.values, value[None], start),
        )


Carry = tuple[Float[Array, "batch length width"], KVCache | None]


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
    ) -> tuple[Carry, None]:
        c = self.config
        x, cache = carry

        h = nn.RMSNorm(c.norm_epsilon, name="attention_norm")(x)
        query, key, value = (
            split_heads(GatedLinear(heads * c.head_size, c.attention_bias, name=name)(h), heads)
            for name, heads in (("q_proj", c.heads), ("k_proj", c.kv_heads), ("v_proj", c.kv_heads))
        )
        query, key = rope.rotate(query, rotation), rope.rotate(key, rotation)
        if not self.is_initializing():
            self.sow(PROBES, "attention", (query, key))
        if cache is not None:
            cache = cache.written(layer, key, value)
            key, value = cache.keys[layer], cache.values[layer]
        x += GatedLinear(c.width, c.attention_bias, name="o_proj")(join_heads(attend(query, key, value, mask)))

        h = nn.RMSNorm(c.norm_epsilon, name="mlp_norm")(x)
        gate = activation(c.activation)(GatedLinear(c.mlp_width, c.mlp_bias, name="gate_proj")(h))
        up = GatedLinear(c.mlp_width, c.mlp_bias, name="up_proj")(h)
        x += GatedLinear(c.width, c.mlp_bias, name="down_proj")(gate * up)
        return (x, cache), None


class Decoder(nn.Module):
    """Embeddings in, final hidden states out. Layers are stacked on axis 0 of each parameter and scanned."""

    config: DecoderConfig

    def setup(self) -> None:
        c = self.config
        self.embed = nn.Embed(c.vocab_size, c.width)
        self.layers = nn.scan(
            nn.remat(Block, prevent_cse=False),
            variable_axes={"params": 0, DELTAS: 0, PROBES: 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast, nn.broadcast),
        )(c)
        self.norm = nn.RMSNorm(c.norm_epsilon)
        if not c.tied:
            self.head = nn.Dense(c.vocab_size, use_bias=False)

    def embed_text(self, token_ids: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return self.embed(token_ids)

    def embed_mixed(
        self,
        token_ids: Int[Array, "batch length"],
        is_image: Bool[Array, "batch length"],
        image_features: Float[Array, "batch length width"],
    ) -> Float[Array, "batch length width"]:
        return jnp.where(is_image[..., None], image_features, self.embed(token_ids))

    def unembed(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        return self.embed.attend(hidden) if self.config.tied else self.head(hidden)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        positions: Int[Array, "#batch length"] | None = None,
        mask: Bool[Array, "#batch length keys"] | None = None,
        cache: KVCache | None = None,
    ) -> Carry:
        """By default the positions count from 0 and the mask is causal, which suits right-padded rows."""
        c, length = self.config, x.shape[1]
        positions = jnp.arange(length)[None] if positions is None else positions
        mask = causal_mask(jnp.ones((1, length), bool)) if mask is None else mask
        rotation = rope.rotation(positions, c.head_size, c.rope_theta)
        (x, cache), _ = self.layers((x, cache), jnp.arange(c.depth), rotation, mask)
        return self.norm(x), None if cache is None else cache._replace(length=cache.length + length)


def decoder_rules(prefix: str, head: str = "lm_head") -> list[names.Rule]:
    """The names of a decoder that stands under `prefix` in a checkpoint."""
    block = prefix + "layers.{}."
    rules = [
        names.Rule(f"{prefix}embed_tokens.weight", "decoder/embed/embedding"),
        *names.norm(f"{block}input_layernorm", "decoder/layers/attention_norm"),
        *names.norm(f"{block}post_attention_layernorm", "decoder/layers/mlp_norm"),
        *names.norm(f"{prefix}norm", "decoder/norm"),
        *names.linear(head, "decoder/head"),
    ]
    for ours, theirs in PROJECTIONS.items():
        rules += names.linear(block + theirs, f"decoder/layers/{ours}")
    return rules
