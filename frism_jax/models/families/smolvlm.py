"""SmolVLM (Idefics3): a SigLIP tower, a pixel shuffle and a Llama decoder."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from conversion import names
from conversion.errors import InputError
from frism_jax.models import family
from frism_jax.models.decoder import decoder_rules
from frism_jax.models.families.text import decoder_config
from frism_jax.models.families.towers import plain_tower, tower_rules
from frism_jax.models.family import ImageInputs, ModelConfig, TowerInputs
from frism_jax.models.vit import States
from frism_jax.recipes import ImageOptions

_ORIGINAL_EDGE = "original_longest_edge"
"""The key that keeps the longest edge of a model whose pixel limits were stored, so that other limits still apply."""


class SmolVLM(family.LanguageModel):
    def setup(self) -> None:
        super().setup()
        self.projector = nn.Dense(self.config.decoder.width, use_bias=False)

    def project(self, outputs: list[States]) -> Float[Array, "tiles tokens width"]:
        return self.projector(family.pixel_shuffle(outputs[0], self.config.projector.shuffle))


def _config(config: Any) -> ModelConfig:
    decoder = decoder_config(config.text_config, config.tie_word_embeddings)
    projector = family.ProjectorConfig(config.scale_factor)
    return ModelConfig(decoder, plain_tower(config.vision_config), config.image_token_id, projector)


def _longest_edge(edge: int, aspect: float, options: ImageOptions) -> int:
    if options.min_pixels:
        edge = max(edge, math.ceil(math.sqrt(options.min_pixels * aspect)))
    if options.max_pixels:
        edge = min(edge, math.floor(math.sqrt(options.max_pixels * aspect)))
    return edge


def _prepare(
    config: ModelConfig, processor: Any, image: Image.Image, options: ImageOptions
) -> tuple[Sequence[int], ImageInputs]:
    """The processor scales every image to one longest edge, so the pixel limits move that edge."""
    edge = processor.image_processor.size["longest_edge"]
    if options.min_pixels or options.max_pixels:
        edge = getattr(processor.image_processor, _ORIGINAL_EDGE, edge)
    edge = _longest_edge(edge, max(image.size) / min(image.size), options)
    settings: dict[str, Any] = {"size": {"longest_edge": edge}, "input_data_format": "channels_first"}
    if options.split_images is not None:
        settings["do_image_splitting"] = options.split_images
    settings |= {"add_special_tokens": False, "return_tensors": "np"}
    inputs = processor(text=[processor.image_token], images=[[image]], **settings)
    return inputs["input_ids"][0], {"pixel_values": inputs["pixel_values"]}


def _stored_options(config: ModelConfig, image_processor: Any, options: ImageOptions) -> family.StoredOptions:
    """transformers has one longest edge for all images, so the pixel limits are stored as they apply to a square."""
    settings: dict[str, Any] = {}
    if options.split_images is not None:
        settings["do_image_splitting"] = options.split_images
    if options.min_pixels or options.max_pixels:
        original = getattr(image_processor, _ORIGINAL_EDGE, image_processor.size["longest_edge"])
        settings |= {"size": {"longest_edge": _longest_edge(original, 1, options)}, _ORIGINAL_EDGE: original}
    return family.StoredOptions(settings, {})


def _views(
    config: ModelConfig,
    pixel_values: Float[np.ndarray, "batch tiles 3 size size"],
    pixel_attention_mask: Int[np.ndarray, "batch tiles size size"] | None = None,
) -> list[TowerInputs]:
    """Drops the all-zero tiles with which the processor pads a batch."""
    real = np.asarray(pixel_values).any(axis=(-1, -2, -3))
    if pixel_attention_mask is not None and not np.asarray(pixel_attention_mask)[real].all():
        raise InputError("Tiles must be whole, with no masked pixels. Use the model's own processor.")
    return [TowerInputs(family.whole_tiles(config, np.asarray(pixel_values)[real]))]


FAMILY = family.Family(
    SmolVLM,
    _config,
    [
        *decoder_rules("model.text_model."),
        *tower_rules("model.vision_model."),
        *names.linear("model.connector.modality_projection.proj", "projector"),
    ],
    family.ImageProcessing(_prepare, _views, stored_options=_stored_options),
)
