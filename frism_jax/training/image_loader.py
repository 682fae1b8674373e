"""Measures the images of a training stage, and stacks them into batches, as pixels or as cached tower outputs."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from conversion.names import Tree
from conversion.workers import map_in_threads
from frism_jax.cache import Cache, DiskForecast, Entry, missing_indices
from frism_jax.data.images import Picture
from frism_jax.models.family import INTERPOLATION_TERMS, LanguageModel, TowerInputs
from frism_jax.models.image_features import check_token_count, prepare_image, prepare_images
from frism_jax.models.model import Model, apply_module
from frism_jax.models.vit import Patches
from frism_jax.parallel.spread import parallel_map
from frism_jax.processing.chat import ChatFormat
from frism_jax.processing.prompt_layout import ImageLayout
from frism_jax.recipes import ImageOptions
from frism_jax.training.image_pipeline import ImageBatch, ImagePipeline


class TokenOrder(NamedTuple):
    """Where an image's tokens are among the tower's outputs for it. The fields are as in `TowerInputs`."""

    order: Int[np.ndarray, "tokens *terms"]
    weights: Float[np.ndarray, "tokens terms"] | None


class RowSizes(NamedTuple):
    """The sizes that one example needs, or that the rows of a batch are padded to.

    Attributes:
        length: Tokens that the model reads.
        answer: Tokens that it predicts.
        views: Inputs of the vision tower, over all the example's images.
        patches: Patches per view, or 0 for a tower whose views have a fixed size.
    """

    length: int
    answer: int
    views: int
    patches: int


class ImageSizes(NamedTuple):
    """The `layout` of an image's tokens in a prompt, and the image's `views` and `patches`, as in `RowSizes`."""

    layout: ImageLayout
    views: int
    patches: int


@functools.cache
def view_shapes(module: LanguageModel, patches: int) -> Any:
    """Returns the shapes of the tower's input for one view that has this many patches."""
    tower = module.config.tower
    return jax.eval_shape(dataclasses.replace(tower, window_patches=patches or tower.window_patches).dummy_input)


def empty_image_batch(
    module: LanguageModel, params: Tree, pipeline: ImagePipeline, rows: int, sizes: RowSizes, is_cached: bool
) -> ImageBatch:
    """Returns a batch of zeros, which holds the tower's outputs if they are cached, and otherwise its inputs."""
    shapes = view_shapes(module, sizes.patches)
    if is_cached:
        shapes = jax.eval_shape(functools.partial(pipeline.run_tower, module), params, shapes)
    views = jax.tree.map(lambda x: np.zeros((rows, sizes.views, *x.shape[1:]), x.dtype), shapes)
    is_interpolated = module.config.projector.max_tiles is not None
    index_shape = (rows, sizes.length, INTERPOLATION_TERMS) if is_interpolated else (rows, sizes.length)
    return ImageBatch(
        pixels=None if is_cached else views,
        tower_outputs=views if is_cached else None,
        feature_indices=np.zeros(index_shape, np.int32),
        feature_weights=np.zeros(index_shape, np.float32) if is_interpolated else None,
        conditioning=pipeline.blank_conditioning(rows),
    )


class ImageLoader:
    """Loads the images of one stage. The constructor measures every image, and uses only the shapes of `model`.

    Attributes:
        sizes: Each picture's sizes, by its key.
    """

    def __init__(
        self,
        model: Model,
        chat: ChatFormat,
        pictures: Iterable[Picture],
        options: ImageOptions,
        pipeline: ImagePipeline,
    ) -> None:
        self._model = model
        self._chat = chat
        self._options = options
        self._pipeline = pipeline
        self._pictures = {picture.key: picture for picture in pictures}
        self._tokens_per_view = functools.cache(self._count_tokens_per_view)
        self._cache_entries: dict[str, Entry] = {}
        self.sizes = self._measure_all()

    def _count_tokens_per_view(self, patches: int) -> int:
        if self._model.image_encoder.pools_tiles:
            return 1
        module = self._model.module
        features = apply_module.eval_shape(module, "embed_images", self._model.params, view_shapes(module, patches))
        return features.shape[1]

    def _measure_all(self) -> dict[str, ImageSizes]:
        """An image's sizes follow from its geometry, so only one image of each geometry is prepared."""
        geometries = parallel_map(Picture.geometry, list(self._pictures.values()))
        geometry_by_key = dict(zip(self._pictures, map(tuple, geometries), strict=True))
        samples = {geometry: self._pictures[key] for key, geometry in geometry_by_key.items()}
        measurements = parallel_map(self._measure, list(samples.values()), "Measuring images")
        # Results from other hosts arrive as plain lists.
        sizes_by_geometry = {
            geometry: ImageSizes(ImageLayout(*layout), views, patches)
            for geometry, (layout, views, patches) in zip(samples, measurements, strict=True)
        }
        return {key: sizes_by_geometry[geometry] for key, geometry in geometry_by_key.items()}

    def _measure(self, picture: Picture) -> ImageSizes:
        layout, tower_inputs = prepare_image(self._model, self._chat, picture, self._options)
        views = tower_inputs.view_count
        patches = tower_inputs.pixels.visible.size if isinstance(tower_inputs.pixels, Patches) else 0
        tokens = views * self._tokens_per_view(patches) if tower_inputs.order is None else len(tower_inputs.order)
        check_token_count(self._model, layout, tokens * self._model.tokens_per_tower_token)
        return ImageSizes(layout, views, patches)

    def cache_tower_outputs(self, model: Model, cache: Cache) -> None:
        """Runs the tower of the loaded `model` on each image that is not cached yet. Batches then hold its outputs."""
        settings = model.tower_fingerprint, self._options, self._pipeline.tower_cache_key()
        entries = {key: cache.entry("seen", *settings, key) for key in self._pictures}
        towers = model.tower_per_device()
        keys = list(entries)
        uncached_keys = [keys[index] for index in missing_indices(list(entries.values()))]
        forecast = DiskForecast(cache, len(uncached_keys))

        def encode(key: str) -> None:
            tower = towers[jax.default_device.value]
            _, tower_inputs = prepare_image(self._model, self._chat, self._pictures[key], self._options)
            order = self._token_order(key, tower_inputs)
            leaves_by_view = []
            for view in range(self.sizes[key].views):
                view_pixels = jax.tree.map(lambda x, view=view: x[view : view + 1], tower_inputs.pixels)
                outputs = self._pipeline.run_tower(tower.module, tower.params, view_pixels)
                leaves_by_view.append(jax.tree.leaves(outputs))
            leaves = [np.concatenate(parts) for parts in zip(*leaves_by_view, strict=True)]
            arrays = order._asdict() | {str(index): leaf for index, leaf in enumerate(leaves)}
            entries[key].write(**{name: array for name, array in arrays.items() if array is not None})
            forecast.add(sum(leaf.nbytes for leaf in leaves))

        parallel_map(encode, uncached_keys, "Encoding images", list(towers))
        self._cache_entries = entries

    def _token_order(self, key: str, tower_inputs: TowerInputs) -> TokenOrder:
        """Returns the order of the tokens of the picture that has this key."""
        if tower_inputs.order is not None:
            return TokenOrder(tower_inputs.order, tower_inputs.weights)
        sizes = self.sizes[key]
        return TokenOrder(np.arange(sizes.views * self._tokens_per_view(sizes.patches)), None)

    def _read_leaves(self, pictures: Sequence[Picture], leaf_count: int) -> list[tuple[list[np.ndarray], TokenOrder]]:
        """Returns the leaves of each picture's cached tower outputs, or else of its pixels, and its tokens' order."""

        def read_cached(picture: Picture) -> tuple[list[np.ndarray], TokenOrder]:
            arrays = self._cache_entries[picture.key].read_all()
            leaves = [arrays[str(index)] for index in range(leaf_count)]
            return leaves, TokenOrder(arrays["order"], arrays.get("weights"))

        if self._cache_entries:
            return map_in_threads(read_cached, pictures)
        prepared = prepare_images(self._model, self._chat, pictures, self._options)
        return [
            (jax.tree.leaves(tower_inputs.pixels), self._token_order(picture.key, tower_inputs))
            for picture, (_, tower_inputs) in zip(pictures, prepared, strict=True)
        ]

    def stack(
        self,
        pictures_by_row: Mapping[int, Sequence[Picture]],
        is_image_token: Bool[np.ndarray, "rows length"],
        sizes: RowSizes,
    ) -> ImageBatch:
        """Returns the images of a batch, padded to `sizes`. Rows that are not in `pictures_by_row` are zeros."""
        model = self._model
        is_cached = bool(self._cache_entries)
        batch = empty_image_batch(model.module, model.params, self._pipeline, len(is_image_token), sizes, is_cached)
        batch_leaves = jax.tree.leaves((batch.pixels, batch.tower_outputs))
        distinct = {picture.key: picture for pictures in pictures_by_row.values() for picture in pictures}
        loaded = dict(zip(distinct, self._read_leaves(list(distinct.values()), len(batch_leaves)), strict=True))
        for row, pictures in pictures_by_row.items():
            first_view = 0
            feature_indices = []
            feature_weights = []
            for picture in pictures:
                leaves, (order, weights) = loaded[picture.key]
                for batch_leaf, leaf in zip(batch_leaves, leaves, strict=True):
                    unpadded_region = tuple(slice(size) for size in leaf.shape)
                    batch_leaf[row, first_view:][unpadded_region] = leaf
                feature_indices.append(self._feature_indices(picture, order, first_view, sizes.patches))
                if weights is not None:
                    feature_weights.append(weights.repeat(model.tokens_per_tower_token, axis=0))
                first_view += self.sizes[picture.key].views
            batch.feature_indices[row, is_image_token[row]] = np.concatenate(feature_indices)
            if batch.feature_weights is not None:
                batch.feature_weights[row, is_image_token[row]] = np.concatenate(feature_weights)
        return batch

    def _feature_indices(
        self, picture: Picture, order: Int[np.ndarray, "tokens *terms"], first_view: int, padded_patches: int
    ) -> Int[np.ndarray, "image_tokens *terms"]:
        """Returns where a picture's tokens are among its row's features, which are `[views, tokens, copies]`.

        `copies` is 1, except for an image encoder that gives several image tokens for each of the tower's.
        """
        copies = self._model.tokens_per_tower_token
        view, token_in_view = np.divmod(order, self._tokens_per_view(self.sizes[picture.key].patches))
        token_in_row = (first_view + view) * self._tokens_per_view(padded_patches) + token_in_view
        by_copy = np.stack([token_in_row * copies + copy for copy in range(copies)], axis=1)
        return by_copy.reshape(-1, *order.shape[1:])
