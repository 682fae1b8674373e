"""Training with `pool_images`: the tower and the projector run once for each image, and never in the step.

The features come from the cache that generation and `frism diagnose` use. Here each image counts as one view.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from conversion.names import Tree
from frism_jax.cache import Cache, Entry
from frism_jax.data.images import Picture
from frism_jax.models.family import LanguageModel
from frism_jax.models.image_features import FeatureKey, cache_tower_features
from frism_jax.models.model import Model
from frism_jax.models.pooled_images import pooled_layout, read_pooled_features
from frism_jax.processing.chat import ChatFormat
from frism_jax.recipes import ImageOptions
from frism_jax.training.image_loader import ImageSizes, RowSizes
from frism_jax.training.image_pipeline import ImageBatch, ImagePipeline

_MAX_IMAGES_IN_MEMORY = 2**15
"""So many pooled images take 0.5 GB at a width of 4,096."""


class PooledImagePipeline(ImagePipeline):
    """A pipeline whose batches already hold the projector's pooled outputs."""

    def run_tower(self, module: LanguageModel, params: Tree, pixels: Any) -> Float[Array, "views 1 features"]:
        """Returns each view's mean feature. `frism plan` takes the shape of a batch from this."""
        features: Any = module.apply({"params": params}, pixels, method="embed_images")
        return features.mean(axis=1, keepdims=True)

    def project(
        self,
        module: LanguageModel,
        params: Tree,
        tower_outputs: Float[Array, "views 1 features"],
        conditioning: Any,
        adapter: Any,
        adapter_params: Tree | None,
    ) -> Float[Array, "views 1 features"]:
        """Returns the features as they are."""
        return tower_outputs

    def features(
        self, module: LanguageModel, params: Tree, images: ImageBatch, adapter: Any, adapter_params: Tree | None = None
    ) -> Float[Array, "rows length features"]:
        """Returns a feature at every position. No family interpolates a pooled token, so any weights are dropped."""
        indices = images.feature_indices.reshape(*images.feature_indices.shape[:2], -1)[..., 0]
        return super().features(module, params, images._replace(feature_indices=indices, feature_weights=None), adapter)


class PooledImageLoader:
    """Stands in for `ImageLoader`, which describes the methods. Batches need `cache_tower_outputs` to have run."""

    def __init__(self, model: Model, chat: ChatFormat, pictures: Iterable[Picture], options: ImageOptions) -> None:
        self._model = model
        self._chat = chat
        self._options = options
        self._pictures = {picture.key: picture for picture in pictures}
        self._entries: dict[FeatureKey, Entry] = {}
        self._read = functools.lru_cache(_MAX_IMAGES_IN_MEMORY)(read_pooled_features)
        self.sizes = dict.fromkeys(self._pictures, ImageSizes(pooled_layout(model.config), views=1, patches=0))

    def cache_tower_outputs(self, model: Model, cache: Cache) -> None:
        """Runs the tower and the projector of the loaded `model` on each image that is not cached yet."""
        pictures: dict[FeatureKey, Picture] = {(key,): picture for key, picture in self._pictures.items()}
        self._entries = cache_tower_features(model, self._chat, pictures, self._options, cache)

    def stack(
        self,
        pictures_by_row: Mapping[int, Sequence[Picture]],
        is_image_token: Bool[np.ndarray, "rows length"],
        sizes: RowSizes,
    ) -> ImageBatch:
        """Returns the pooled images of a batch, padded to `sizes`. Rows that are not in `pictures_by_row` are zeros."""
        shape = (len(is_image_token), sizes.views, 1, self._model.config.decoder.feature_width)
        features = np.zeros(shape, self._model.dtype)
        for row, pictures in pictures_by_row.items():
            features[row, : len(pictures)] = [self._read(self._entries[(picture.key,)]) for picture in pictures]
        indices = np.maximum(np.cumsum(is_image_token, axis=1, dtype=np.int32) - 1, 0)
        return ImageBatch(pixels=None, tower_outputs=features, feature_indices=indices, conditioning=None)
