"""The configs and tensor names of CLIP and SigLIP vision towers, which several families use."""

from collections.abc import Mapping, Sequence
from typing import Any

from conversion import names
from conversion.errors import InputError
from frism_jax.models.vit import ViTConfig

CLIP_LAYER_NAMES = {
    "attention_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "o_proj": "self_attn.out_proj",
}
"""Maps each layer of our ViT block to its name in CLIP's and SigLIP's checkpoints."""


def tower_config(config: Any, **options: Any) -> ViTConfig:
    """Converts the keys that transformers' vision configs have in common. `options` are further `ViTConfig` fields."""
    return ViTConfig(
        image_size=_square_side(config, "image_size"),
        patch_size=_square_side(config, "patch_size"),
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        mlp_width=config.intermediate_size,
        norm_epsilon=config.layer_norm_eps,
        activation=config.hidden_act,
        **options,
    )


def _square_side(config: Any, key: str) -> int:
    """Reads a size that is given as one number, or as a height and a width."""
    size = getattr(config, key)
    if isinstance(size, int):
        return size
    if len(set(size)) > 1:
        raise InputError(f"a vision tower whose {key} is not square is not implemented")
    return size[0]


def clip_or_siglip(config: Any, **options: Any) -> ViTConfig:
    """Converts the config of a CLIP or SigLIP vision tower, and refuses any other."""
    if config.model_type == "clip_vision_model":
        return tower_config(config, class_token=True, patch_bias=False, first_norm=True, **options)
    if config.model_type == "siglip_vision_model":
        return tower_config(config, **options)
    raise InputError(f"the vision tower '{config.model_type}' is not implemented; CLIP and SigLIP are")


def feature_layers(vision_feature_layer: int | Sequence[int], depth: int) -> tuple[int, ...]:
    """Converts transformers' `vision_feature_layer`, which may count from the end, to `ViTConfig.taps`."""
    layers = [vision_feature_layer] if isinstance(vision_feature_layer, int) else vision_feature_layer
    if not all(-depth - 1 <= layer <= depth for layer in layers):
        raise InputError(f"vision_feature_layer is {vision_feature_layer}, but the tower has {depth} layers")
    return tuple(layer % (depth + 1) for layer in layers)


def block_rules(block: str, layer_names: Mapping[str, str], stack: str = "vision/layers") -> list[names.Rule]:
    """Returns the naming rules of a tower's blocks.

    Args:
        block: The prefix of a block's tensors in the checkpoint, with `{}` for the block's index.
        layer_names: Maps each layer of our block to its name after that prefix.
        stack: The path of the stacked blocks in our parameter tree.
    """
    rules = []
    for layer, stored_name in layer_names.items():
        path = f"{stack}/{layer}"
        if layer.endswith("_scale"):
            rules.append(names.Rule(block + stored_name, path))
        elif layer.endswith("_norm"):
            rules += names.norm(block + stored_name, path)
        else:
            rules += names.linear(block + stored_name, path)
    return rules


def tower_rules(prefix: str) -> list[names.Rule]:
    """Returns the naming rules of a CLIP or SigLIP tower whose tensors start with `prefix`."""
    return [
        *names.linear(f"{prefix}embeddings.patch_embedding", "vision/patches", names.CONV),
        names.Rule(f"{prefix}embeddings.position_embedding.weight", "vision/positions"),
        names.Rule(f"{prefix}embeddings.class_embedding", "vision/class_token"),
        *names.norm(f"{prefix}pre_layrnorm", "vision/first_norm"),
        *block_rules(prefix + "encoder.layers.{}.", CLIP_LAYER_NAMES),
        *names.norm(f"{prefix}post_layernorm", "vision/norm"),
    ]
