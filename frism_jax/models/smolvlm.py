"""SmolVLM (Idefics3): a SigLIP tower, a pixel shuffle and a Llama decoder."""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from conversion import names
from conversion.errors import InputError
from frism_jax.models import llama
from frism_jax.models.decoder import decoder_rules
from frism_jax.models.family import Family, LanguageModel, ModelConfig, Tiles, Vision
from frism_jax.models.vit import ViT, ViTConfig, siglip_rules
from frism_jax.recipes import ImageOptions


class SmolVLM(LanguageModel):
    def setup(self) -> None:
        super().setup()
        assert self.config.vision
        self.vision = ViT(self.config.vision)
        self.projector = nn.Dense(self.config.decoder.width, use_bias=False)

    def embed_images(self, tiles: Float[Array, "tiles 3 size size"]) -> Float[Array, "tiles tokens width"]:
        x = self.vision(tiles)
        count, patches, width = x.shape
        shuffle = self.config.shuffle
        side = math.isqrt(patches) // shuffle
        squares = x.reshape(count, side, shuffle, side, shuffle, width).swapaxes(2, 3)
        return self.projector(squares.reshape(count, side * side, -1))

    def touch_all(self) -> None:
        super().touch_all()
        size = self.vision.config.image_size
        self.embed_images(jnp.zeros((1, 3, size, size)))


def _config(config: Any) -> ModelConfig:
    tower = config.vision_config
    vision = ViTConfig(
        image_size=tower.image_size,
        patch_size=tower.patch_size,
        width=tower.hidden_size,
        depth=tower.num_hidden_layers,
        heads=tower.num_attention_heads,
        mlp_width=tower.intermediate_size,
        norm_epsilon=tower.layer_norm_eps,
        activation=tower.hidden_act,
    )
    decoder = llama.decoder_config(config.text_config, config.tie_word_embeddings)
    return ModelConfig(decoder, vision, config.image_token_id, config.scale_factor)


def _prepare(processor: Any, image: Image.Image, options: ImageOptions) -> tuple[Int[np.ndarray, " length"], Tiles]:
    """The processor scales every image to one longest edge, so the pixel limits move that edge."""
    edge = processor.image_processor.size["longest_edge"]
    aspect = max(image.size) / min(image.size)
    if options.min_pixels:
        edge = max(edge, math.ceil(math.sqrt(options.min_pixels * aspect)))
    if options.max_pixels:
        edge = min(edge, math.floor(math.sqrt(options.max_pixels * aspect)))
    settings: dict[str, Any] = {"size": {"longest_edge": edge}, "input_data_format": "channels_first"}
    if options.split_images is not None:
        settings["do_image_splitting"] = options.split_images
    inputs = processor(
        text=[processor.image_token],
        images=[[image]],
        add_special_tokens=False,
        return_tensors="np",
        **settings,
    )
    return inputs["input_ids"][0], inputs["pixel_values"][0]


def _tiles(
    config: ModelConfig,
    pixel_values: Float[np.ndarray, "batch tiles 3 size size"],
    pixel_attention_mask: Int[np.ndarray, "batch tiles size size"] | None = None,
) -> Tiles:
    """Drops the all-zero tiles with which the processor pads a batch."""
    assert config.vision
    size = config.vision.image_size
    pixels = np.asarray(pixel_values, np.float32)
    real = pixels.any(axis=(-1, -2, -3))
    whole = pixel_attention_mask is None or np.asarray(pixel_attention_mask)[real].all()
    if pixels.shape[-3:] != (3, size, size) or not whole:
        raise InputError(f"Tiles must be whole, of {size} by {size} pixels. Use the model's own processor.")
    return pixels[real]


FAMILY = Family(
    SmolVLM,
    _config,
    [
        *decoder_rules("model.text_model."),
        *siglip_rules("model.vision_model."),
        *names.linear("model.connector.modality_projection.proj", "projector"),
    ],
    Vision(_prepare, _tiles),
)
