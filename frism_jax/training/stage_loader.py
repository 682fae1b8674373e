"""Batches that carry images, for training whatever comes between the pixels and the language model."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from conversion import hosts
from conversion.errors import InputError
from conversion.names import Tree
from frism_jax import progress
from frism_jax.cache import Cache, Entry, digest, missing
from frism_jax.data.drills import COUNTERBALANCED_GROUP
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.inference.image_features import ImageLayout, check_tokens, prepare_image
from frism_jax.inference.prompts import build_prompt
from frism_jax.methods.igvlm.adapter import IGVLMAdapter, encode_instructions, run_static_branch
from frism_jax.methods.igvlm.text_encoder import TextFeatures, TokenizedText
from frism_jax.models.family import LanguageModel
from frism_jax.models.model import Model, apply_module
from frism_jax.parallel.mesh import padded_batch_size
from frism_jax.parallel.sharding import local_rows, shard_batch, to_host
from frism_jax.parallel.spread import parallel_map
from frism_jax.processing.batching import (
    AnsweredPrompt,
    Batch,
    EpisodeLabels,
    bucket,
    sample_batch,
    sample_contiguous_batch,
    stack_answered,
    stack_image_indices,
)
from frism_jax.processing.chat import Chat
from frism_jax.recipes import TrainRecipe

_MOST_MEANINGS = 2048
"""So many encoded instructions are kept in memory: about 400 MB."""


class ImageBatch(NamedTuple):
    views: Any
    """Pixels, or `Seen`. The leaves' first axes are rows and views, padded with zeros."""
    sources: Int[Array | np.ndarray, "rows length"]
    """For each image token, its place among the tokens of its row's views."""
    words: TokenizedText | TextFeatures | None
    """Each row's instruction, or what the text encoder makes of it."""


class Sizes(NamedTuple):
    """What a row needs, or what a batch is padded to."""

    length: int
    answer: int
    views: int
    patches: int
    """Of a view, where that varies."""


class _Measured(NamedTuple):
    layout: ImageLayout
    views: int
    patches: int


@functools.cache
def view_shapes(module: LanguageModel, patches: int) -> Any:
    tower = module.config.vision
    assert tower
    return jax.eval_shape(dataclasses.replace(tower, group=patches or tower.group).blank)


class StageLoader:
    """A stage's examples. Measuring them needs no weights, and gives every host the shape of every batch."""

    def __init__(self, plan: Model, chat: Chat, examples: Sequence[Example], settings: TrainRecipe) -> None:
        self._plan, self._chat, self._settings = plan, chat, settings
        self._tokens_a_view = functools.cache(self._count_tokens)
        self._stored: dict[str, Entry] = {}
        self._meanings: dict[str, TextFeatures] = {}
        for example in examples:
            chat.check(example)
        self._pictures = {picture.key: picture for example in examples for picture in example.images}
        self._measured = self._measure_images()
        sizes = hosts.map_over_hosts(
            lambda own: [*map(self._sizes, progress.track(own, "Measuring examples"))], examples
        )
        room = min(settings.max_length or math.inf, plan.config.decoder.max_length)
        rows = [(e, Sizes(*own)) for e, own in zip(examples, sizes, strict=True)]
        together = COUNTERBALANCED_GROUP if settings.counterbalance else 1
        spoilt = {place // together for place, (_, own) in enumerate(rows) if own.length > room}
        self.rows = [row for place, row in enumerate(rows) if place // together not in spoilt]
        if long := [(e.origin, own.length) for e, own in rows if own.length > room]:
            fault = (
                f"{len(long)} of {len(examples)} examples have over {room} tokens, such as {long[0][0]} with "
                f"{long[0][1]}. Lower max_pixels, set split_images=false, or raise max_length."
            )
            if not self.rows:
                raise InputError(fault)
            if settings.max_length is None:
                raise InputError(
                    f"{long[0][0]} has {long[0][1]} tokens, and the model reads {room} ({len(long)} of {len(examples)} "
                    "examples are too long). Shorten them, lower max_pixels or set split_images=false. To train "
                    f"without them, set max_length={room}."
                )
            progress.warn(f"{fault} They are left out{', with the rest of their fours' * (together > 1)}.")
        self.largest = Sizes(*map(max, zip(*(own for _, own in self.rows), strict=True)))

    @property
    def steps(self) -> int:
        own = self._settings
        return math.ceil(own.epochs * len(self.rows) / own.batch_size) if own.steps is None else own.steps

    def fingerprint(self) -> str:
        """Returns a digest of the examples, which names the stage's stored run state."""
        examples = [example for example, _ in self.rows]
        contents = [(e.question, e.answer, len(e.history), e.group, *e.leads) for e in examples]
        system_turns = [example.system for example in examples]
        return digest(contents, system_turns) if any(system_turns) else digest(contents)

    def _measure_images(self) -> dict[str, _Measured]:
        """How an image is laid out follows from its size, so one image of each size is prepared."""

        def measure(picture: Picture) -> list[Any]:
            layout, views = prepare_image(self._plan, self._chat, picture, self._settings)
            count, patches = len(jax.tree.leaves(views.pixels)[0]), getattr(views.pixels, "real", np.zeros(0)).size
            made = count * self._tokens_a_view(patches) if views.order is None else len(views.order)
            check_tokens(self._plan, layout, made * self._plan.copies)
            return [layout, count, patches]

        sizes = dict(
            zip(self._pictures, map(tuple, parallel_map(Picture.geometry, [*self._pictures.values()])), strict=True)
        )
        samples = {size: self._pictures[key] for key, size in sizes.items()}
        found = parallel_map(measure, list(samples.values()), "Measuring images")
        by_size = {size: _Measured(ImageLayout(*own[0]), *own[1:]) for size, own in zip(samples, found, strict=True)}
        return {key: by_size[size] for key, size in sizes.items()}

    def _count_tokens(self, patches: int) -> int:
        plan = self._plan
        return apply_module.eval_shape(
            plan.module, "embed_images", plan.params, view_shapes(plan.module, patches)
        ).shape[1]

    def _answered(self, example: Example) -> AnsweredPrompt:
        layouts = [self._measured[picture.key].layout for picture in example.images]
        answer = self._chat.answer_ids(example.question, example.answer or "")
        return AnsweredPrompt(build_prompt(self._plan, self._chat, example, layouts), answer)

    def _sizes(self, example: Example) -> Sizes:
        item, shown = self._answered(example), [self._measured[picture.key] for picture in example.images]
        patches = max((own.patches for own in shown), default=0)
        return Sizes(len(item), len(item.answer), sum(own.views for own in shown), patches)

    def store_tower(self, model: Model, cache: Cache) -> None:
        """Runs the plain branch once on each image, so that a step starts at the fork. Likewise the text encoder."""
        options, own = model.guide and model.guide.options, self._settings
        fork = options and (options.blocks, options.conditioning == "none")
        entries = {
            key: cache.entry("seen", model.tower_fingerprint, own.image_options, fork, key) for key in self._pictures
        }
        towers = model.towers()

        def store(key: str) -> None:
            tower = towers[jax.default_device.value]
            pixels, order = self._views(self._pictures[key])
            each = [jax.tree.map(lambda x, n=n: x[n : n + 1], pixels) for n in range(self._measured[key].views)]
            seen = [jax.tree.leaves(run_static_branch(tower.module, options, tower.params, view)) for view in each]
            leaves = (np.concatenate(parts) for parts in zip(*seen, strict=True))
            plain = (x.astype(np.float32) if x.dtype.name == "bfloat16" else x for x in leaves)
            entries[key].write(order=order, **{str(n): x for n, x in enumerate(plain)})

        keys = list(entries)
        parallel_map(store, [keys[place] for place in missing(list(entries.values()))], "Encoding images", list(towers))
        self._stored = entries
        if guide := model.guide:
            texts = dict.fromkeys(["", *(guide.instruction(example.question) for example, _ in self.rows)])
            if len(texts) <= _MOST_MEANINGS:
                self._meanings = {text: to_host(encode_instructions(guide, guide.text.words([text]))) for text in texts}

    def _views(self, picture: Picture) -> tuple[Any, Int[np.ndarray, " tokens"]]:
        own, (_, views) = self._measured[picture.key], prepare_image(self._plan, self._chat, picture, self._settings)
        whole = np.arange(own.views * self._tokens_a_view(own.patches))
        return views.pixels, whole if views.order is None else views.order

    def _leaves(self, picture: Picture, count: int) -> tuple[list[np.ndarray], Int[np.ndarray, " tokens"]]:
        if entry := self._stored.get(picture.key):
            return [entry.read(str(n)) for n in range(count)], entry.read("order")
        pixels, order = self._views(picture)
        return jax.tree.leaves(pixels), order

    def batch_at(self, step: int) -> Batch:
        plan, own = self._plan, self._settings
        drawn = (sample_contiguous_batch if own.counterbalance else sample_batch)(
            self.rows, own.batch_size, step, own.seed
        )
        examples, needs = zip(*drawn, strict=True)
        sizes, rows = self._padded(needs), padded_batch_size(own.batch_size, plan.mesh, own.accumulate)
        items = [*map(self._answered, examples)]
        batch = stack_answered(items, rows, sizes.length, sizes.answer, 1, 1)
        owners = stack_image_indices([item.prompt for item in items], rows, sizes.length)
        if plan.soft or own.contrastive:
            sides = np.zeros((rows, sizes.views), np.int32)
            for row, example in enumerate(examples if own.contrastive else ()):
                sides[row, : len(example.sides)] = example.sides
            batch = batch._replace(
                marks=EpisodeLabels(owners, sides, np.full(rows, (step + 0.5) / self.steps, np.float32))
            )
        if not sizes.views:
            return shard_batch(batch, plan.mesh)
        sights = empty_image_batch(plan.module, plan.params, plan.guide, rows, sizes, bool(self._stored))
        targets, room = jax.tree.leaves(sights.views), self._tokens_a_view(sizes.patches)
        for row in (row for row in local_rows(rows, plan.mesh) if row < len(examples) and examples[row].images):
            first, sources = 0, []
            for picture in examples[row].images:
                leaves, order = self._leaves(picture, len(targets))
                for target, leaf in zip(targets, leaves, strict=True):
                    target[row, first : first + len(leaf)][tuple(map(slice, leaf.shape))] = leaf
                view, token = np.divmod(order, self._tokens_a_view(self._measured[picture.key].patches))
                sources.append(((first + view) * room + token)[:, None] * plan.copies + np.arange(plan.copies))
                first += len(leaves[0])
            sights.sources[row, owners[row] >= 0] = np.concatenate(sources).ravel()
        if plan.guide:
            questions = [example.question for example in examples] + [""] * (rows - len(examples))
            kept = [self._meanings[plan.guide.instruction(text)] for text in questions if self._meanings]
            words = jax.tree.map(lambda *parts: np.concatenate(parts), *kept) if kept else plan.guide.words(questions)
            sights = sights._replace(words=words)
        return shard_batch(batch._replace(sights=sights), plan.mesh)

    def _padded(self, needs: Sequence[Sizes]) -> Sizes:
        """One of a few shapes."""
        most, tower = Sizes(*map(max, zip(*needs, strict=True))), self._plan.config.vision

        def enough(need: int, largest: int, unit: int = 1) -> int:
            return next(n for n in (unit * -(-largest // (part * unit)) for part in (16, 4, 2, 1)) if n >= need)

        length = bucket(most.length, self.largest.length)
        answer = min(length, enough(most.answer, self.largest.answer, 4))
        patches = enough(most.patches, self.largest.patches, tower.group if tower else 1)
        return Sizes(length, answer, enough(most.views, self.largest.views), patches)


def empty_image_batch(
    module: LanguageModel, params: Tree, guide: IGVLMAdapter | None, rows: int, sizes: Sizes, stored: bool
) -> ImageBatch:
    like = view_shapes(module, sizes.patches)
    if stored:
        like = run_static_branch.eval_shape(module, guide and guide.options, params, like)
    views = jax.tree.map(lambda x: np.zeros((rows, sizes.views, *x.shape[1:]), x.dtype), like)
    return ImageBatch(views, np.zeros((rows, sizes.length), np.int32), guide.text.module.blank(rows) if guide else None)
