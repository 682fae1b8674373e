"""CLIP and SigLIP vision towers, which several families use."""

from collections.abc import Sequence
from typing import Any

from conversion import names
from conversion.errors import InputError
from frism_jax.models.vit import ViTConfig

LAYERS = {"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}
LAYERS |= {f"{part}_proj": f"self_attn.{part}_proj" for part in "qkv"} | {"o_proj": "self_attn.out_proj"}
"""For each layer of a block, its name in CLIP and SigLIP."""


def plain_tower(config: Any, **options: Any) -> ViTConfig:
    """From the keys that transformers' towers have in common."""
    sizes = {key: getattr(config, key) for key in ("image_size", "patch_size")}
    for key, size in sizes.items():
        if not isinstance(size, int):
            if len(set(size)) > 1:
                raise InputError(f"a vision tower whose {key} is not square is not implemented")
            sizes[key] = size[0]
    return ViTConfig(
        **sizes,
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        mlp_width=config.intermediate_size,
        norm_epsilon=config.layer_norm_eps,
        activation=config.hidden_act,
        **options,
    )


def clip_or_siglip(config: Any, **options: Any) -> ViTConfig:
    if config.model_type == "clip_vision_model":
        return plain_tower(config, class_token=True, patch_bias=False, first_norm=True, **options)
    if config.model_type == "siglip_vision_model":
        return plain_tower(config, **options)
    raise InputError(f"the vision tower '{config.model_type}' is not implemented; CLIP and SigLIP are")


def taps(layers: int | Sequence[int], depth: int) -> tuple[int, ...]:
    """transformers' `vision_feature_layer`, which may count from the end."""
    listed = [layers] if isinstance(layers, int) else layers
    if not all(-depth - 1 <= layer <= depth for layer in listed):
        raise InputError(f"vision_feature_layer is {layers}, but the tower has {depth} layers")
    return tuple(layer % (depth + 1) for layer in listed)


def block_rules(block: str, theirs: dict[str, str], stack: str = "vision/layers") -> list[names.Rule]:
    """The rules of a tower's blocks, from the checkpoint's name for each of our layers."""
    rules = []
    for ours, name in theirs.items():
        path = f"{stack}/{ours}"
        if ours.endswith("_scale"):
            rules.append(names.Rule(block + name, path))
        else:
            rules += (names.norm if ours.endswith("_norm") else names.linear)(block + name, path)
    return rules


def tower_rules(prefix: str) -> list[names.Rule]:
    """The names of a CLIP or SigLIP tower that stands under `prefix` in a checkpoint."""
    return [
        *names.linear(f"{prefix}embeddings.patch_embedding", "vision/patches", names.CONV),
        names.Rule(f"{prefix}embeddings.position_embedding.weight", "vision/positions"),
        names.Rule(f"{prefix}embeddings.class_embedding", "vision/class_token"),
        *names.norm(f"{prefix}pre_layrnorm", "vision/first_norm"),
        *block_rules(prefix + "encoder.layers.{}.", LAYERS),
        *names.norm(f"{prefix}post_layernorm", "vision/norm"),
    ]
