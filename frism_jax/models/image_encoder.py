"""The interface between a model and whatever turns its images into tokens.

By default that is the model's vision tower and projector. A method that changes how images are encoded, for example
by conditioning the tower on the question, implements `ImageEncoder`. Nothing else then needs to know the method.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float

from conversion.errors import InputError
from frism_jax.cache import Cache, Entry
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.models.family import TowerInputs
from frism_jax.models.image_features import FeatureKey, cache_tower_features
from frism_jax.processing.chat import ChatFormat
from frism_jax.processing.model_batch import ModelBatch, PreparedImages, batch_grid_positions
from frism_jax.recipes import ImageOptions

if TYPE_CHECKING:
    from frism_jax.models.model import Model

SHORTEN_PROMPT = "Shorten it, lower max_pixels or set split_images=false."


class ImageEncoder(Protocol):
    """Turns images into the features of their image tokens. Each method is given the model that holds the encoder."""

    @property
    def options(self) -> Any:
        """The encoder's settings as a dataclass, or None. They are part of the model's fingerprint."""

    @property
    def tokens_per_tower_token(self) -> int:
        """How many image tokens stand in a prompt for each token of the model's vision tower."""

    @property
    def pools_tiles(self) -> bool:
        """Whether the tower's tokens for a tile are averaged into one, before `tokens_per_tower_token` applies."""

    @property
    def advice_for_long_prompts(self) -> str:
        """The sentence that tells a user how to make a prompt with images shorter."""

    def check_examples(self, examples: Sequence[Example]) -> None:
        """Warns about examples that the encoder cannot read in full."""

    def feature_key(self, picture: Picture, question: str) -> FeatureKey:
        """Returns all that the features of `picture` depend on when it is shown with `question`."""

    def cache_features(
        self,
        model: "Model",
        chat: ChatFormat,
        pictures: Mapping[FeatureKey, Picture],
        options: ImageOptions,
        cache: Cache,
    ) -> dict[FeatureKey, Entry]:
        """Encodes the pictures that are not cached yet. Each entry holds `features` and an `ImageLayout`'s fields."""

    def prepare_batch(self, model: "Model", input_ids: Any, attention_mask: Any, **image_inputs: Any) -> ModelBatch:
        """Does the host's part of the work on a batch that has images. It may add image tokens to the rows."""

    def embed_batch(self, model: "Model", encoder_inputs: Any) -> Float[Array, "image_tokens features"]:
        """Returns the features of a prepared batch's image tokens, in order. It can be traced."""

    def save(self, model: "Model", folder: Path, out_dtype: str | None) -> None:
        """Writes the encoder's files into `folder`, which already holds the model's weights."""


class PlainImageEncoder:
    """Encodes images as transformers does, with the model's vision tower and projector."""

    options = None
    tokens_per_tower_token = 1
    pools_tiles = False
    advice_for_long_prompts = SHORTEN_PROMPT

    def check_examples(self, examples: Sequence[Example]) -> None:
        """Accepts every example, since the tower reads no text."""

    def feature_key(self, picture: Picture, question: str) -> FeatureKey:
        """Returns the picture's key alone, since its features do not depend on the question."""
        return (picture.key,)

    def cache_features(
        self,
        model: "Model",
        chat: ChatFormat,
        pictures: Mapping[FeatureKey, Picture],
        options: ImageOptions,
        cache: Cache,
    ) -> dict[FeatureKey, Entry]:
        """Runs the tower on each picture that is not cached yet."""
        return cache_tower_features(model, chat, pictures, options, cache)

    def prepare_batch(self, model: "Model", input_ids: Any, attention_mask: Any, **image_inputs: Any) -> ModelBatch:
        """Sorts the processor's image outputs into the tower's inputs."""
        if "instructions" in image_inputs:
            raise InputError("instructions is for an iGVLM model, and is a list with one text for each row.")
        views = model.views(**image_inputs)
        grids = [view.grid for view in views if view.grid]
        positions = batch_grid_positions(input_ids, attention_mask, model.config.image_token_id, grids)
        images = PreparedImages([view._replace(grid=None) for view in views], positions)
        return ModelBatch(input_ids=input_ids, attention_mask=attention_mask, prepared_images=images)

    def embed_batch(self, model: "Model", encoder_inputs: list[TowerInputs]) -> Float[Array, "image_tokens features"]:
        """Runs the tower and the projector on each of the inputs."""
        return jnp.concatenate([model.embed_images(views) for views in encoder_inputs])

    def save(self, model: "Model", folder: Path, out_dtype: str | None) -> None:
        """Writes nothing, since the tower and the projector are among the model's weights."""
