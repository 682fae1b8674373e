"""Qwen2-VL, Qwen2.5-VL and dense Qwen3-VL: a tower over an image of any size, and rope in three coordinates."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from conversion import names
from conversion.errors import InputError
from conversion.source import Source
from frism_jax.models import family
from frism_jax.models.decoder import decoder_rules
from frism_jax.models.families.text import decoder_config
from frism_jax.models.families.towers import block_rules
from frism_jax.models.family import ImageInputs, ModelConfig, TowerInputs
from frism_jax.models.vit import Patches, States, ViTConfig, norm_layer
from frism_jax.nn import rope
from frism_jax.processing.processor import Processor, read_template, read_tokenizer
from frism_jax.recipes import ImageOptions

_LONGEST_ASPECT = 200
_MOST_PATCHES = 1 << 15
"""Attention over more needs over 8 GB, so a larger image is scaled down unless `max_pixels` lets it through."""


class PatchMerger(nn.Module):
    """Makes one token of each square of patches, which lie next to each other in the list."""

    config: ModelConfig
    norm_last: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "count patches width"]) -> Float[Array, "count tokens output_width"]:
        assert self.config.vision
        norm, width = norm_layer(self.config.vision, "norm"), x.shape[-1] * self.config.projector.shuffle**2
        x = norm(x.reshape(len(x), -1, width)) if self.norm_last else norm(x).reshape(len(x), -1, width)
        return family.Projector(self.config, width, name="mlp")(x)


class QwenVL(family.LanguageModel):
    def setup(self) -> None:
        super().setup()
        self.projector = PatchMerger(self.config)
        self.deep = [PatchMerger(self.config, norm_last=True) for _ in range(self.config.decoder.deep_layers)]

    def project(self, outputs: list[States]) -> Float[Array, "count tokens features"]:
        *tapped, last = outputs
        deep = [merger(states) for merger, states in zip(self.deep, tapped, strict=True)]
        return jnp.concatenate([self.projector(last), *deep], axis=-1)


def _config(config: Any) -> ModelConfig:
    tower, kind = config.vision_config, config.model_type
    merge, width = tower.spatial_merge_size, tower.embed_dim if kind == "qwen2_vl" else tower.hidden_size
    if tower.rope_parameters["rope_type"] != "axial":
        raise InputError(f"the vision tower's rope type '{tower.rope_parameters['rope_type']}' is not implemented")
    half = rope.frequencies(width // tower.num_heads // 2, float(tower.rope_parameters["rope_theta"])).tolist()
    own: dict[str, Any] = {"image_size": None, "patch_bias": False, "group": merge**2}
    own["mlp_width"] = int(width * tower.mlp_ratio) if kind == "qwen2_vl" else tower.intermediate_size
    if kind == "qwen2_5_vl":
        windowed = tuple(layer not in tower.fullatt_block_indexes for layer in range(tower.depth))
        side = tower.window_size // tower.patch_size // merge * merge
        own |= {"rms_norm": True, "gated_mlp": True, "windowed": windowed, "group": side**2}
    elif kind == "qwen3_vl":
        own |= {"image_size": round(tower.num_position_embeddings**0.5) * tower.patch_size, "patch_bias": True}
        own["taps"] = tuple(layer + 1 for layer in tower.deepstack_visual_indexes)
        if list(own["taps"]) != sorted(set(own["taps"])) or max(own["taps"], default=0) > tower.depth:
            raise InputError("deepstack_visual_indexes must be rising numbers of the tower's layers")
    vision = ViTConfig(
        patch_size=tower.patch_size,
        width=width,
        depth=tower.depth,
        heads=tower.num_heads,
        norm_epsilon=1e-6,
        activation=tower.hidden_act,
        last_norm=False,
        fused_qkv=True,
        frames=tower.temporal_patch_size,
        rope=rope.Rope(tuple(2 * half), (0,) * len(half) + (1,) * len(half)),
        **own,
    )
    decoder = decoder_config(config.text_config, config.tie_word_embeddings, deep_layers=len(vision.taps))
    return ModelConfig(decoder, vision, config.image_token_id, family.ProjectorConfig(merge))


def _views(
    config: ModelConfig, pixel_values: Float[np.ndarray, "patches values"], image_grid_thw: Int[np.ndarray, "images 3"]
) -> list[TowerInputs]:
    grids = np.asarray(image_grid_thw)
    if (grids[:, 0] != 1).any():
        raise InputError("Video input is not implemented: image_grid_thw has several frames. Pass frames as images.")
    if grids.prod(axis=1).sum() != len(pixel_values):
        raise InputError("image_grid_thw does not match pixel_values. Use the model's own processor.")
    parts = np.split(np.asarray(pixel_values, np.float32), np.cumsum(grids.prod(axis=1))[:-1])
    return [_packed(config, pixels, *grid[1:]) for pixels, grid in zip(parts, grids.tolist(), strict=True)]


def _packed(config: ModelConfig, pixels: Float[np.ndarray, "patches values"], height: int, width: int) -> TowerInputs:
    """Lays the patches out window by window. Windows at the edges are padded, and their number is rounded up."""
    assert config.vision
    merge, group = config.projector.shuffle, config.vision.group
    side, rows, columns = round(group**0.5) // merge, height // merge, width // merge
    row, column = np.divmod(np.arange(rows * columns), columns)
    window = row // side * -(-columns // side) + column // side
    order = window * side**2 + row % side * side + column % side
    total = _rounded_up(int(window[-1]) + 1) * group

    at = (order[:, None] * merge**2 + np.arange(merge**2)).ravel()
    places = merge * np.stack([row, column], -1)[:, None] + np.stack(np.divmod(np.arange(merge**2), merge), -1)

    def placed(values: np.ndarray) -> Any:
        padded = np.zeros((1, total, *values.shape[1:]), values.dtype)
        padded[0, at] = values
        return padded

    parts = pixels, places.reshape(-1, 2).astype(np.int32), np.ones(len(at), bool)
    return TowerInputs(
        Patches._make([*map(placed, parts), np.array([[height, width]], np.int32)]), order, (rows, columns)
    )


def _rounded_up(count: int) -> int:
    """To a number with three significant bits, so that images of many sizes share a few compiled programs."""
    step = 1 << max(0, count.bit_length() - 3)
    return -(-count // step) * step


def _pixel_limits(image_processor: Any, options: ImageOptions) -> dict[str, int]:
    """Returns the least and the most pixels of a resized image, under the image processor's names for them."""
    default_most = min(image_processor.size["longest_edge"], _MOST_PATCHES * image_processor.patch_size**2)
    most = options.max_pixels or max(default_most, options.min_pixels or 0)
    least = options.min_pixels or min(image_processor.size["shortest_edge"], most)
    return {"shortest_edge": least, "longest_edge": most}


def _expand(processor: Processor, image: Image.Image, options: ImageOptions) -> tuple[str, ImageInputs]:
    resizer = processor.image_processor
    size = _pixel_limits(resizer, options)
    if max(image.size) > _LONGEST_ASPECT * min(image.size):  # The image processor refuses these.
        least = -(-max(image.size) // _LONGEST_ASPECT)
        image = image.resize((max(image.width, least), max(image.height, least)))
    inputs = dict(resizer(image, do_resize=True, size=size, input_data_format="channels_first", return_tensors="np"))
    return processor.image_token * (len(inputs["pixel_values"]) // resizer.merge_size**2), inputs


def _processor(source: Source, config: ModelConfig) -> Processor:
    from transformers import Qwen2VLImageProcessorPil

    tokenizer, (stored, _) = read_tokenizer(source), Qwen2VLImageProcessorPil.get_image_processor_dict(source.folder)
    if "max_pixels" in (stored.get("size") or {}):  # Some files have the limits there, under the outer keys' names.
        stored = stored.pop("size") | stored
    images = Qwen2VLImageProcessorPil.from_dict(stored)
    token = tokenizer.convert_ids_to_tokens(config.image_token_id)
    return Processor(tokenizer, images, read_template(source, tokenizer), token, _expand, marks_images=True)


def _stored_options(config: ModelConfig, image_processor: Any, options: ImageOptions) -> family.StoredOptions:
    """A config may have the limits under both spellings, so both are written."""
    if not (options.min_pixels or options.max_pixels):
        return family.StoredOptions({}, {})
    size = _pixel_limits(image_processor, options)
    return family.StoredOptions(
        {"size": size, "min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}, {}
    )


def _merger_rules(name: str, path: str, theirs: tuple[str, str, str]) -> list[names.Rule]:
    norm, first, second = (f"model.visual.{name}.{part}" for part in theirs)
    rules = names.norm(norm, f"{path}/norm")
    return [*rules, *names.linear(first, f"{path}/mlp/fc1"), *names.linear(second, f"{path}/mlp/fc2")]


def _family(mlp: dict[str, str], merger: tuple[str, str, str]) -> family.Family:
    layers = {"attention_norm": "norm1", "mlp_norm": "norm2", "qkv_proj": "attn.qkv", "o_proj": "attn.proj"}
    rules = [
        *decoder_rules("model.language_model."),
        *names.linear("model.visual.patch_embed.proj", "vision/patches", (1, 2, 3, 4, 0)),
        names.Rule("model.visual.pos_embed.weight", "vision/positions"),
        *block_rules("model.visual.blocks.{}.", layers | {ours: f"mlp.{name}" for ours, name in mlp.items()}),
        *_merger_rules("merger", "projector", merger),
        *(rule for n in range(32) for rule in _merger_rules(f"deepstack_merger_list.{n}", f"deep_{n}", merger)),
    ]
    older = {"model.language_model.": ("model.",), "model.visual.": ("visual.",)}
    return family.Family(
        QwenVL, _config, rules, family.ImageProcessing(Processor.prepare, _views, _processor, _stored_options), older
    )


_sequential = functools.partial(_family, merger=("ln_q", "mlp.0", "mlp.2"))
QWEN2 = _sequential({"fc1": "fc1", "fc2": "fc2"})
QWEN2_5 = _sequential({"fc1": "gate_proj", "up_proj": "up_proj", "fc2": "down_proj"})
QWEN3 = _family({"fc1": "linear_fc1", "fc2": "linear_fc2"}, ("norm", "linear_fc1", "linear_fc2"))
