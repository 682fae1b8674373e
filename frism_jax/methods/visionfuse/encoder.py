"""VisionFuse as an image encoder: each member encodes the image with its tower, and their tokens are joined."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from conversion.errors import InputError
from frism_jax.cache import Cache, Entry, missing_indices
from frism_jax.data.example import Example
from frism_jax.data.images import ImageLike, Picture, as_pictures
from frism_jax.merging.export import export_model
from frism_jax.methods.visionfuse.files import write_fusion
from frism_jax.methods.visionfuse.options import FusionOptions
from frism_jax.methods.visionfuse.tokens import Tokens, fused_token_ids, indices_within_budget, join
from frism_jax.models.image_features import FeatureKey, cache_tower_features, prepare_image, read_layout
from frism_jax.models.model import Model
from frism_jax.parallel.spread import parallel_map
from frism_jax.processing.batching import stack_prompts
from frism_jax.processing.chat import ChatFormat
from frism_jax.processing.model_batch import ModelBatch, PreparedImages
from frism_jax.processing.prompt_layout import ImageLayout, check_prompt_lengths, expand_images
from frism_jax.recipes import ImageOptions


@dataclasses.dataclass(frozen=True)
class FusionEncoder:
    """Implements `ImageEncoder` for a fused model. The model is the first member, and `model.members` the others."""

    options: FusionOptions

    tokens_per_tower_token = 1
    pools_tiles = False
    advice_for_long_prompts = "Shorten it, lower max_pixels or set split_images=false, or fuse again with max_tokens."

    def check_examples(self, examples: Sequence[Example]) -> None:
        """Accepts every example, since the towers read no text."""

    def feature_key(self, picture: Picture, question: str) -> FeatureKey:
        """Returns the picture's key alone, since its features do not depend on the question."""
        return (picture.key,)

    def cache_features(
        self,
        model: Model,
        chat: ChatFormat,
        pictures: Mapping[FeatureKey, Picture],
        options: ImageOptions,
        cache: Cache,
    ) -> dict[FeatureKey, Entry]:
        """Caches each member's features, which other fusions of that member reuse, and then the joined features."""
        member_entries = []
        for index, member in enumerate([model, *model.members]):
            member_chat = chat if index == 0 else member.chat_format
            crop = self.options.crop(index)
            member_entries.append(cache_tower_features(member, member_chat, pictures, options, cache, crop=crop))
        parts = {key: [entries[key] for entries in member_entries] for key in pictures}
        fused = {key: cache.entry("features", self.options, [part.path.name for part in parts[key]]) for key in parts}

        def store(key: FeatureKey) -> None:
            member_tokens = [part.read("features") for part in parts[key]]
            layout, features = self._fuse(model, read_layout(parts[key][0]), member_tokens, pictures[key])
            fused[key].write(features=features, **layout._asdict())

        keys = list(fused)
        parallel_map(
            store, [keys[index] for index in missing_indices(list(fused.values()))], "Joining the members' tokens"
        )
        return fused

    def prepare_batch(
        self, model: Model, input_ids: Any, attention_mask: Any, images: Sequence[ImageLike] = (), **image_keys: Any
    ) -> ModelBatch:
        """Encodes the images, and expands the one image token that each has. Rows are padded on the right.

        Which tokens are dropped depends on their values, so the towers run here and not in `embed_batch`.
        """
        config = model.config
        visible = np.asarray(attention_mask) != 0
        rows = [row[is_visible].tolist() for row, is_visible in zip(np.asarray(input_ids), visible, strict=True)]
        pictures = as_pictures(images)
        known_keys = {field.name for field in dataclasses.fields(ImageOptions)}
        placeholders = sum(row.count(config.image_token_id) for row in rows)
        if placeholders != len(pictures) or not image_keys.keys() <= known_keys:
            raise InputError(
                "Each member of a fused model prepares the images itself. Pass images=[...], and input_ids from the "
                "tokenizer, with one image token for each."
            )
        if not pictures:
            return ModelBatch(input_ids=input_ids, attention_mask=attention_mask, prepared_images=None)

        encoded: list[tuple[ImageLayout, Tokens]] = []
        prompts = []
        for row in rows:
            first = len(encoded)
            shown = model.family.as_shown(pictures[first : first + row.count(config.image_token_id)])
            encoded += [self._encode(model, picture, ImageOptions(**image_keys)) for picture in shown]
            layouts = [layout for layout, _ in encoded[first:]]
            prompts.append(expand_images(row, layouts, config.image_token_id, config.uses_grid_positions))
        origins = [f"Row {number}" for number in range(1, len(rows) + 1)]
        check_prompt_lengths(prompts, origins, config.decoder.max_length, self.advice_for_long_prompts)

        padded = stack_prompts(prompts, len(prompts), max(map(len, prompts)), feature_width=0)
        prepared = PreparedImages(np.concatenate([features for _, features in encoded]), padded.positions)
        return ModelBatch(input_ids=padded.token_ids, attention_mask=padded.visible, prepared_images=prepared)

    def embed_batch(self, model: Model, encoder_inputs: Any) -> Float[Array, "image_tokens features"]:
        """Returns the features that `prepare_batch` computed."""
        return jnp.asarray(encoder_inputs)

    def save(self, model: Model, folder: Path, out_dtype: str | None) -> None:
        """Writes the options, and the tower and projector of each member after the first."""
        members = [(member.checkpoint.source, export_model(member, out_dtype)) for member in model.members]
        write_fusion(folder, self.options, members)

    def _encode(self, model: Model, picture: Picture, options: ImageOptions) -> tuple[ImageLayout, Tokens]:
        """Returns one picture's fused layout and features, without the cache."""
        layouts = []
        member_tokens = []
        for index, member in enumerate([model, *model.members]):
            layout, views = prepare_image(member, member.chat_format, picture, options, self.options.crop(index))
            layouts.append(layout)
            member_tokens.append(np.asarray(member.embed_images(views), np.float32))
        return self._fuse(model, layouts[0], member_tokens, picture)

    def _fuse(
        self, model: Model, first_layout: ImageLayout, member_tokens: Sequence[Tokens], picture: Picture
    ) -> tuple[ImageLayout, Tokens]:
        """Joins the members' tokens, cuts them to the budget, and extends the first member's layout to hold them."""
        tokens = join(member_tokens, self.options)
        kept = indices_within_budget(tokens, self.options, picture.key)
        token_ids = fused_token_ids(first_layout.token_ids, model.config.image_token, len(tokens), kept)
        # If the first member loses a token, its grid has a hole, and all the image's tokens get the positions of text.
        first_count = len(member_tokens[0])
        grid = first_layout.grid if (kept < first_count).sum() == first_count else ()
        return ImageLayout(token_ids, grid), tokens[kept]
