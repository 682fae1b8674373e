"""Shows the decoder each image as one token: the mean of the image's cached features, without any marker tokens."""

import numpy as np
from jaxtyping import Float

from frism_jax.cache import Entry
from frism_jax.models.family import ModelConfig
from frism_jax.processing.prompt_layout import ImageLayout


def pooled_layout(config: ModelConfig) -> ImageLayout:
    """Returns how a pooled image appears in a prompt. It has no grid, so its position counts like a text token's."""
    assert config.image_token_id is not None, "A language model is refused any images before this."
    return ImageLayout([config.image_token_id], ())


def read_pooled_features(entry: Entry) -> Float[np.ndarray, "1 features"]:
    """Returns the mean of the features in an image's cache entry, over all its tiles."""
    return entry.read("features").mean(axis=0, keepdims=True, dtype=np.float32)
