"""LLaVA-1.5 and LLaVA-NeXT: a late layer of a CLIP or SigLIP tower, an MLP, and a decoder."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from conversion import names
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.models import family
from frism_jax.models.decoder import decoder_rules
from frism_jax.models.families import towers
from frism_jax.models.families.text import decoder_config
from frism_jax.models.family import ImageInputs, ModelConfig, TowerInputs
from frism_jax.models.vit import States
from frism_jax.recipes import ImageOptions

Size = tuple[int, int]


class Llava(family.LanguageModel):
    taps_replace_last = True

    def setup(self) -> None:
        super().setup()
        self.projector = family.Projector(self.config, self.config.decoder.width)
        if self.config.projector.grids:
            self.newline = self.param("newline", nn.initializers.normal(), (self.config.decoder.width,))

    def project(self, outputs: list[States]) -> Float[Array, "tiles tokens width"]:
        """In LLaVA-NeXT each tile's tokens end with the newline's, for `TowerInputs.order` to place."""
        x = self.projector(jnp.concatenate(outputs, axis=-1)[:, self.config.projector.drops_first :])
        if not self.config.projector.grids:
            return x
        return jnp.concatenate([x, jnp.broadcast_to(self.newline, x[:, :1].shape)], axis=1)


def _config(config: Any) -> ModelConfig:
    tower = config.vision_config
    vision = towers.clip_or_siglip(tower, taps=towers.taps(config.vision_feature_layer, tower.num_hidden_layers))
    projector = family.ProjectorConfig(
        activation=config.projector_hidden_act,
        bias=config.multimodal_projector_bias,
        drops_first=config.vision_feature_select_strategy == "default",
        grids=tuple(map(tuple, config.image_grid_pinpoints)) if config.model_type == "llava_next" else (),
    )
    if projector.grids and projector.drops_first != vision.class_token:
        raise InputError("vision_feature_select_strategy must leave a square of patches: default for CLIP, else full")
    decoder = decoder_config(config.text_config, config.tie_word_embeddings)
    return ModelConfig(decoder, vision, config.image_token_id, projector)


def _prepare(
    config: ModelConfig, processor: Any, image: Image.Image, options: ImageOptions
) -> tuple[Sequence[int], ImageInputs]:
    """An image is one tile, whatever the options."""
    assert config.vision and config.vision.image_size and config.image_token_id is not None
    count = (config.vision.image_size // config.vision.patch_size) ** 2
    count += config.vision.class_token - config.projector.drops_first
    return [config.image_token_id] * count, _processed(processor, image)


def _processed(processor: Any, image: Image.Image, **settings: Any) -> ImageInputs:
    return dict(processor.image_processor(image, input_data_format="channels_first", return_tensors="np", **settings))


def _original_grids(config: ModelConfig, image_processor: Any) -> list[Size]:
    """Returns the grids that the model had before any image options were stored in it."""
    return [(height, width) for height, width in getattr(image_processor, _ORIGINAL_GRIDS, config.projector.grids)]


def _allowed_grids(config: ModelConfig, image_processor: Any, options: ImageOptions) -> list[Size]:
    if options.image_options == ImageOptions():
        return list(config.projector.grids)
    most, least = options.max_pixels or np.inf, options.min_pixels or 0
    grids = [grid for grid in _original_grids(config, image_processor) if grid[0] * grid[1] <= most]
    return [grid for grid in grids if grid[0] * grid[1] >= least] or grids


def _stored_options_next(config: ModelConfig, image_processor: Any, options: ImageOptions) -> family.StoredOptions:
    """The model and its processor each hold the list of grids. transformers cannot show the overview alone."""
    grids = _allowed_grids(config, image_processor, options)
    if options.split_images is False or not grids:
        progress.warn("LLaVA-NeXT's files cannot say that an image is not split. Set that wherever you run the model.")
        return family.StoredOptions({}, {})
    settings = {"image_grid_pinpoints": [list(grid) for grid in grids]}
    return family.StoredOptions(settings | {_ORIGINAL_GRIDS: _original_grids(config, image_processor)}, settings)


def _prepare_next(
    config: ModelConfig, processor: Any, image: Image.Image, options: ImageOptions
) -> tuple[Sequence[int], ImageInputs]:
    """The pixel limits choose among the model's grids. If none is small enough, the overview alone is shown."""
    grids = _allowed_grids(config, processor.image_processor, options)
    inputs = _processed(processor, image, image_grid_pinpoints=list(map(list, grids or config.projector.grids)))
    inputs["grids"] = [] if options.split_images is False else grids
    (views,) = _views_next(config, **inputs)
    assert views.order is not None and config.image_token_id is not None
    return [config.image_token_id] * len(views.order), inputs


def _views_next(
    config: ModelConfig,
    pixel_values: Float[np.ndarray, "images tiles 3 size size"],
    image_sizes: Int[np.ndarray, "images 2"],
    grids: Sequence[Size] | None = None,
) -> list[TowerInputs]:
    """The overview's tokens, then the tiles' as one picture, less its padding, with a newline after each row."""
    from transformers.image_processing_utils import select_best_resolution

    assert config.vision and config.vision.image_size
    tile, side = config.vision.image_size, config.vision.image_size // config.vision.patch_size
    grids, views = config.projector.grids if grids is None else grids, []
    for tiles, size in zip(pixel_values, np.asarray(image_sizes).tolist(), strict=True):
        if not grids:
            views.append(TowerInputs(family.whole_tiles(config, tiles[:1]), np.arange(side**2 + 1)))
            continue
        down, across = (length // tile for length in select_best_resolution(size, list(grids)))
        rows = np.arange((1 + down * across) * (side**2 + 1)).reshape(-1, side**2 + 1)
        picture = rows[1:, :-1].reshape(down, across, side, side).swapaxes(1, 2).reshape(down * side, -1)
        lines = np.pad(_unpadded(picture, *size), [(0, 0), (0, 1)], constant_values=side**2)
        views.append(TowerInputs(family.whole_tiles(config, tiles[: len(rows)]), np.append(rows[0, :-1], lines)))
    return views


def _unpadded(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """The middle rows or columns, which an image of that size fills."""
    rows, columns = picture.shape
    if width * rows <= height * columns:
        margin = (columns - width * rows // height) // 2
        return picture[:, margin : columns - margin]
    return _unpadded(picture.T, width, height).T


_ORIGINAL_GRIDS = "original_image_grid_pinpoints"
OLDER_NAMES = {
    "model.language_model.": ("language_model.model.",),
    "lm_head.": ("language_model.lm_head.",),
    "model.vision_tower.": ("vision_tower.vision_model.", "model.vision_tower.vision_model."),
    "model.": ("",),
}
FAMILY = family.Family(
    Llava,
    _config,
    [
        *decoder_rules("model.language_model."),
        *towers.tower_rules("model.vision_tower."),
        *names.linear("model.multi_modal_projector.linear_1", "projector/fc1"),
        *names.linear("model.multi_modal_projector.linear_2", "projector/fc2"),
        names.Rule("model.image_newline", "newline"),
    ],
    family.ImageProcessing(
        _prepare, lambda config, pixel_values: [TowerInputs(family.whole_tiles(config, pixel_values))]
    ),
    OLDER_NAMES,
    unused=("vision_tower.head.", "vision_model.head."),
)
NEXT = dataclasses.replace(
    FAMILY, vision=family.ImageProcessing(_prepare_next, _views_next, stored_options=_stored_options_next)
)
