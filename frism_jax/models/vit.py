"""The one vision transformer: square tiles in, a feature for each patch out."""

import dataclasses

import flax.linen as nn
from jaxtyping import Array, Float

from conversion import names
from frism_jax.layers.activations import activation
from frism_jax.layers.attention import attend, join_heads, split_heads


@dataclasses.dataclass(frozen=True)
class ViTConfig:
    image_size: int
    patch_size: int
    width: int
    depth: int
    heads: int
    mlp_width: int
    norm_epsilon: float
    activation: str


def _layer_norm(config: ViTConfig, name: str) -> nn.Module:
    # The fast variance, E[x²] - E[x]², loses digits on the large activations of trained towers.
    return nn.LayerNorm(config.norm_epsilon, use_fast_variance=False, name=name)


class ViTBlock(nn.Module):
    config: ViTConfig

    @nn.compact
    def __call__(self, x: Float[Array, "tiles patches width"]) -> tuple[Float[Array, "tiles patches width"], None]:
        c = self.config
        h = _layer_norm(c, "attention_norm")(x)
        heads = [split_heads(nn.Dense(c.width, name=f"{part}_proj")(h), c.heads) for part in "qkv"]
        x += nn.Dense(c.width, name="o_proj")(join_heads(attend(*heads)))
        h = nn.Dense(c.mlp_width, name="fc1")(_layer_norm(c, "mlp_norm")(x))
        return x + nn.Dense(c.width, name="fc2")(activation(c.activation)(h)), None


class ViT(nn.Module):
    config: ViTConfig

    @nn.compact
    def __call__(self, tiles: Float[Array, "tiles 3 size size"]) -> Float[Array, "tiles patches width"]:
        c = self.config
        patch = (c.patch_size, c.patch_size)
        x = nn.Conv(c.width, patch, strides=patch, padding="VALID", name="patches")(tiles.transpose(0, 2, 3, 1))
        x = x.reshape(x.shape[0], -1, c.width)
        x += self.param("positions", nn.initializers.normal(), ((c.image_size // c.patch_size) ** 2, c.width))
        blocks = nn.scan(
            nn.remat(ViTBlock, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=c.depth,
        )
        x, _ = blocks(c, name="layers")(x)
        return _layer_norm(c, "norm")(x)


def siglip_rules(prefix: str) -> list[names.Rule]:
    """The names of a SigLIP tower that stands under `prefix` in a checkpoint."""
    block = prefix + "encoder.layers.{}."
    return [
        *names.linear(f"{prefix}embeddings.patch_embedding", "vision/patches", names.CONV),
        names.Rule(f"{prefix}embeddings.position_embedding.weight", "vision/positions"),
        *names.norm(f"{block}layer_norm1", "vision/layers/attention_norm"),
        *names.linear(f"{block}self_attn.q_proj", "vision/layers/q_proj"),
        *names.linear(f"{block}self_attn.k_proj", "vision/layers/k_proj"),
        *names.linear(f"{block}self_attn.v_proj", "vision/layers/v_proj"),
        *names.linear(f"{block}self_attn.out_proj", "vision/layers/o_proj"),
        *names.norm(f"{block}layer_norm2", "vision/layers/mlp_norm"),
        *names.linear(f"{block}mlp.fc1", "vision/layers/fc1"),
        *names.linear(f"{block}mlp.fc2", "vision/layers/fc2"),
        *names.norm(f"{prefix}post_layernorm", "vision/norm"),
    ]
