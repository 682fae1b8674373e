"""What a family of models has to supply, and the module that all families extend."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from conversion.names import Rule
from frism_jax.layers.attention import causal_mask
from frism_jax.models.decoder import Decoder, DecoderConfig
from frism_jax.models.vit import ViTConfig
from frism_jax.recipes import ImageOptions


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    decoder: DecoderConfig
    vision: ViTConfig | None = None
    image_token_id: int | None = None
    shuffle: int = 1
    """The side of the square of patches that makes one image token."""


class LanguageModel(nn.Module):
    """A decoder over embeddings. A VLM adds `embed_images`."""

    config: ModelConfig

    def setup(self) -> None:
        self.decoder = Decoder(self.config.decoder)

    def embed_text(self, token_ids: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return self.decoder.embed_text(token_ids)

    def __call__(
        self,
        input_ids: Int[Array, "batch length"],
        attention_mask: Int[Array, "batch length"] | None = None,
        image_features: Float[Array, "image_tokens width"] | None = None,
    ) -> Float[Array, "batch length vocab"]:
        """Logits. `image_features` take the places of the image tokens, in reading order."""
        if image_features is None:
            x = self.embed_text(input_ids)
        else:
            is_image = jnp.asarray(input_ids == self.config.image_token_id)
            order = jnp.cumsum(is_image).reshape(input_ids.shape) - 1
            x = self.decoder.embed_mixed(input_ids, is_image, image_features[order])
        hidden, _ = self.decoder(x, mask=None if attention_mask is None else causal_mask(attention_mask != 0))
        return self.decoder.unembed(hidden)

    def touch_all(self) -> None:
        """Uses every parameter once: `module.init(key, method="touch_all")` makes the whole tree."""
        self(jnp.zeros((1, 1), jnp.int32))


Tiles = Float[np.ndarray, "tiles 3 size size"]


@dataclasses.dataclass(frozen=True)
class Vision:
    """A family's image handling on the host."""

    prepare: Callable[[Any, Image.Image, ImageOptions], tuple[Int[np.ndarray, " length"], Tiles]]
    """From the processor and one image: the tokens that stand for it in a prompt, and its tiles."""
    tiles: Callable[..., Tiles]
    """From the config and the processor's image outputs for a batch: the tiles, without padding."""


@dataclasses.dataclass(frozen=True)
class Family:
    module: type[LanguageModel]
    config: Callable[[Any], ModelConfig]
    """From transformers' config object, which supplies the defaults that config.json omits."""
    rules: Sequence[Rule]
    vision: Vision | None = None
