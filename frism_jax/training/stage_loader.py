"""The data loader of one stage of `frism train`. Its batches carry images, which the training step encodes."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from jaxtyping import Float, Int

from conversion import hosts
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.cache import Cache, digest
from frism_jax.data.example import Example
from frism_jax.inference.prompts import as_shown, build_prompt
from frism_jax.models.model import Model
from frism_jax.parallel.mesh import batch_shards, padded_batch_size
from frism_jax.parallel.sharding import local_rows, shard_batch
from frism_jax.processing.batching import (
    AnsweredPrompt,
    Batch,
    EpisodeLabels,
    bucket,
    stack_answered,
    stack_image_indices,
)
from frism_jax.processing.chat import ChatFormat
from frism_jax.processing.packed_episodes import packed_episode_labels
from frism_jax.processing.packed_shapes import pack_into_shape, plan_training
from frism_jax.processing.packing import BatchShape, Rows, stack_packed, unshared_images
from frism_jax.recipes.training import TrainRecipe
from frism_jax.training.image_loader import ImageLoader, RowSizes
from frism_jax.training.image_pipeline import ImagePipeline
from frism_jax.training.method import Batching
from frism_jax.training.pooled_image_loader import PooledImageLoader
from frism_jax.training.sampling import batch_sampler, contiguous_batch_sampler

_BUCKET_DIVISORS = (16, 4, 2, 1)
"""Answers, views and patches are padded to the stage's largest size, divided by one of these."""
_ANSWER_LENGTH_MULTIPLE = 4


class StageLoader:
    """Tokenises and measures a stage's examples, and builds the batch for any step.

    Only the shapes of `model` are used. Since every example is measured first, all hosts know the shape of every batch.

    Attributes:
        rows: The examples that are short enough to train on, each with its sizes.
        largest: The largest of each of those sizes.
    """

    def __init__(
        self,
        model: Model,
        chat: ChatFormat,
        examples: Sequence[Example],
        stage: TrainRecipe,
        batching: Batching | None = None,
        pipeline: ImagePipeline | None = None,
    ) -> None:
        self._model = model
        self._chat = chat
        self._stage = stage
        self._batching = batching or Batching()
        self._pipeline = pipeline or ImagePipeline()
        self._conditioner = self._pipeline.conditioner()
        for example in examples:
            chat.check(example)
        examples = as_shown(model.family, examples)
        pictures = [picture for example in examples for picture in example.images]
        self._images = (
            PooledImageLoader(model, chat, pictures, stage.image_options)
            if stage.pool_images
            else ImageLoader(model, chat, pictures, stage.image_options, self._pipeline)
        )
        sizes = [RowSizes(*values) for values in hosts.map_over_hosts(self._measure_all, examples)]
        self.rows = self._without_long_examples(list(zip(examples, sizes, strict=True)))
        self.largest = _largest(sizes for _, sizes in self.rows)

        # A conditioning belongs to a row, and a soft prompt's vectors are counted along the row.
        is_conditioned = self._pipeline.blank_conditioning(1) is not None
        # Where an image's tokens see each other, so do adjacent pooled images, and those are then no shared prefix.
        is_bidirectional = any(block.bidirectional_images for block in model.config.decoder.block_configs)
        joins_images = stage.pool_images and is_bidirectional
        self._packs = self._batching.may_pack and not (is_conditioned or model.soft or joins_images)
        if self._batching.group_size > 1:
            self._rows_at = contiguous_batch_sampler(self.rows, stage.batch_size, stage.seed)
        else:
            groups = [_shared_opening(example) for example in self.examples]
            by_image = self._packs and stage.batch_by_image
            self._rows_at = batch_sampler(self.rows, stage.batch_size, stage.seed, groups if by_image else None)

    @property
    def examples(self) -> list[Example]:
        """The examples that are trained on."""
        return [example for example, _ in self.rows]

    @property
    def steps(self) -> int:
        """The stage's number of steps: the recipe's `steps`, or enough for its `epochs`."""
        if self._stage.steps is not None:
            return self._stage.steps
        return math.ceil(self._stage.epochs * len(self.rows) / self._stage.batch_size)

    def fingerprint(self) -> str:
        """Returns a digest of the examples' texts and images, which goes into the name of the stage's run state."""
        contents = [
            (example.system, example.history, example.image_prefixes, example.question, example.answer, example.group)
            for example in self.examples
        ]
        return digest(contents)

    def _tokenize(self, example: Example) -> AnsweredPrompt:
        layouts = [self._images.sizes[picture.key].layout for picture in example.images]
        if example.is_bare:
            answer = self._chat.bare_answer_ids(example.answer or "")
        else:
            answer = self._chat.answer_ids(example.question, example.answer or "")
        prompt = build_prompt(self._model, self._chat, example, layouts)
        image_keys = tuple(picture.key for picture in example.images)
        return AnsweredPrompt(dataclasses.replace(prompt, image_keys=image_keys), answer)

    def _measure_all(self, examples: Sequence[Example]) -> list[RowSizes]:
        return [self._measure(example) for example in progress.track(examples, "Measuring examples")]

    def _measure(self, example: Example) -> RowSizes:
        tokenized = self._tokenize(example)
        images = [self._images.sizes[picture.key] for picture in example.images]
        return RowSizes(
            length=len(tokenized),
            answer=len(tokenized.answer),
            views=sum(image.views for image in images),
            patches=max((image.patches for image in images), default=0),
        )

    def _without_long_examples(self, rows: list[tuple[Example, RowSizes]]) -> list[tuple[Example, RowSizes]]:
        """Drops each group that has an example over `max_length`. If that key is not set, such data is refused."""
        limit = self._model.config.decoder.max_length
        if self._stage.max_length is not None:
            limit = min(limit, self._stage.max_length)
        long_indices = [index for index, (_, sizes) in enumerate(rows) if sizes.length > limit]
        if not long_indices:
            return rows
        group_size = self._batching.group_size
        dropped_groups = {index // group_size for index in long_indices}
        remaining = [row for index, row in enumerate(rows) if index // group_size not in dropped_groups]

        example, sizes = rows[long_indices[0]]
        how_many = f"{len(long_indices)} of {len(rows)} examples"
        problem = (
            f"{how_many} have over {limit} tokens, such as {example.origin} with {sizes.length}. Lower max_pixels, "
            "set split_images=false, or raise max_length."
        )
        if not remaining:
            raise InputError(problem)
        if self._stage.max_length is None:
            raise InputError(
                f"{example.origin} has {sizes.length} tokens, and the model reads {limit} ({how_many} are too long). "
                f"Shorten them, lower max_pixels or set split_images=false. To train without them, set "
                f"max_length={limit}."
            )
        with_groups = f", with the rest of their groups of {group_size}" if group_size > 1 else ""
        progress.warn(f"{problem} They are left out{with_groups}.")
        return remaining

    def cache_frozen_encoders(self, model: Model, cache: Cache) -> None:
        """Encodes each image, and each question if the pipeline reads it, once instead of at every step."""
        self._images.cache_tower_outputs(model, cache)
        self._conditioner = self._pipeline.cached_conditioner(model, [example.question for example in self.examples])

    def batch_at(self, step: int) -> Batch:
        """Returns the sharded batch for a step, counted from 0. A host reads only the images of its rows."""
        examples, example_sizes = zip(*self._rows_at(step), strict=True)
        sizes = self._padded_sizes(_largest(example_sizes))
        tokenized = [self._tokenize(example) for example in examples]
        packed = pack_into_shape(tokenized, self._packed_shapes, self._count_views)
        if packed:
            batch = self._packed_batch(examples, tokenized, *packed, sizes.patches, step)
        else:
            batch = self._separate_batch(examples, tokenized, sizes, step)
        return shard_batch(batch, self._model.mesh)

    @functools.cached_property
    def _packed_shapes(self) -> list[BatchShape]:
        if not self._packs or self._model.config.decoder.is_recurrent:
            return []
        stage = self._stage
        mesh = self._model.mesh
        rows = padded_batch_size(stage.batch_size, mesh, stage.accumulate)
        separate = BatchShape(rows, self.largest.length, self.largest.answer, self.largest.views)

        def tokenized_at(step: int) -> list[AnsweredPrompt]:
            return [self._tokenize(example) for example, _ in self._rows_at(step)]

        row_multiple = batch_shards(mesh) * stage.accumulate
        return plan_training(tokenized_at, self.steps, separate, row_multiple, self._count_views)

    def _count_views(self, row: Sequence[AnsweredPrompt]) -> int:
        keys = [row[member].prompt.image_keys[image] for member, image in unshared_images(row)]
        return sum(self._images.sizes[str(key)].views for key in keys)

    def _packed_batch(
        self,
        examples: Sequence[Example],
        tokenized: Sequence[AnsweredPrompt],
        rows: Rows,
        shape: BatchShape,
        patches: int,
        step: int,
    ) -> Batch:
        """Returns packed rows, in which a shared image passes through the tower once too. A view has `patches`."""
        batch = stack_packed(tokenized, rows, shape, width=1, feature_width=1)
        if not shape.views:
            return batch
        if self._batching.with_episode_labels:
            sides = [example.sides for example in examples]
            labels = packed_episode_labels(tokenized, sides, rows, shape, self._fraction_done(shape.rows, step))
            batch = batch._replace(episodes=labels)
        host_rows = local_rows(shape.rows, self._model.mesh)
        pictures_by_row = {}
        for row, indices in enumerate(rows):
            images = unshared_images([tokenized[index] for index in indices])
            if images and row in host_rows:
                pictures_by_row[row] = [examples[indices[member]].images[image] for member, image in images]
        sizes = RowSizes(shape.length, shape.answer, shape.views, patches)
        return batch._replace(images=self._images.stack(pictures_by_row, np.asarray(batch.inputs.is_image), sizes))

    def _separate_batch(
        self, examples: Sequence[Example], tokenized: Sequence[AnsweredPrompt], sizes: RowSizes, step: int
    ) -> Batch:
        """Returns a batch with one example in each row."""
        mesh = self._model.mesh
        rows = padded_batch_size(self._stage.batch_size, mesh, self._stage.accumulate)
        batch = stack_tokens(tokenized, rows, sizes)
        image_indices = stack_image_indices([item.prompt for item in tokenized], rows, sizes.length)
        if self._model.soft or self._batching.with_episode_labels:
            batch = batch._replace(episodes=self._episode_labels(examples, image_indices, sizes.views, step))
        if sizes.views:
            host_rows = local_rows(rows, mesh)
            pictures_by_row = {
                row: example.images for row, example in enumerate(examples) if row in host_rows and example.images
            }
            questions = [example.question for example in examples] + [""] * (rows - len(examples))
            images = self._images.stack(pictures_by_row, image_indices >= 0, sizes)
            batch = batch._replace(images=images._replace(conditioning=self._conditioner(questions)))
        return batch

    def _episode_labels(
        self, examples: Sequence[Example], image_indices: Int[np.ndarray, "rows length"], views: int, step: int
    ) -> EpisodeLabels:
        """Returns the batch's labels. A soft prompt needs only `image_indices`, which mark its positions too."""
        rows = len(image_indices)
        sides = np.zeros((rows, views), np.int32)
        if self._batching.with_episode_labels:
            for row, example in enumerate(examples):
                sides[row, : len(example.sides)] = example.sides
        return EpisodeLabels(image_indices, sides, self._fraction_done(rows, step))

    def _fraction_done(self, rows: int, step: int) -> Float[np.ndarray, " rows"]:
        return np.full(rows, (step + 0.5) / self.steps, np.float32)

    def _padded_sizes(self, needed: RowSizes) -> RowSizes:
        """Rounds each size up to one of a few values, so that the step is compiled only a few times."""
        tower = self._model.config.vision
        length = bucket(needed.length, self.largest.length)
        return RowSizes(
            length=length,
            answer=min(length, _round_up(needed.answer, self.largest.answer, _ANSWER_LENGTH_MULTIPLE)),
            views=_round_up(needed.views, self.largest.views),
            patches=_round_up(needed.patches, self.largest.patches, tower.window_patches if tower else 1),
        )


def stack_tokens(examples: Sequence[AnsweredPrompt], rows: int, sizes: RowSizes) -> Batch:
    """Pads and stacks the examples' tokens. The arrays for teacher states and image features are mere placeholders."""
    return stack_answered(examples, rows, sizes.length, sizes.answer, 1, 1)


def _shared_opening(example: Example) -> Hashable:
    """Returns what the examples that share a long prefix have in common: their images, or else their first question."""
    if example.images:
        return tuple(picture.key for picture in example.images)
    return example.history[0][0] if example.history else example.question


def _largest(sizes: Iterable[RowSizes]) -> RowSizes:
    return RowSizes(*map(max, zip(*sizes, strict=True)))


def _round_up(needed: int, largest: int, multiple: int = 1) -> int:
    """Returns the smallest bucket that holds `needed`. Each bucket is a fraction of `largest`, up to a `multiple`."""
    buckets = [multiple * math.ceil(largest / (divisor * multiple)) for divisor in _BUCKET_DIVISORS]
    return next(size for size in buckets if size >= needed)
