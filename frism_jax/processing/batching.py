"""Pads prompts and answers to a few fixed shapes, so that a data set costs few compilations."""

import dataclasses
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array, Bool, Float, Int

T = TypeVar("T")
_FORWARD_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
"""A forward pass compiles faster than a training step, so it can afford another length."""

TEXT, SOFT = -1, -2
"""The owners of tokens that belong to no image: text, and a soft prompt's vectors."""

LazyArray = Callable[[], Float[np.ndarray, "tokens width"]]
"""Reads an array from the cache when a batch needs it, so that memory does not grow with the data."""


@dataclasses.dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: Int[np.ndarray, " length"]
    is_image: Bool[np.ndarray, " length"]
    """Where a row of `images` stands in place of the token's embedding. A soft prompt enters that way too."""
    images: tuple[LazyArray, ...] = ()
    key: str = ""
    """A digest of the tokens and the images."""
    positions: Int[np.ndarray, "length 3"] | None = None
    """Rope's coordinates, where they are not the tokens' indices."""
    owners: Int[np.ndarray, " length"] | None = None
    """For each token the number of its image, or `TEXT` or `SOFT`."""

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclasses.dataclass(frozen=True, eq=False)
class AnsweredPrompt:
    """A prompt and an answer. With `teacher` states it is distilled; without, the answer is imitated."""

    prompt: Prompt
    answer: Sequence[int]
    teacher: LazyArray | None = None

    def __len__(self) -> int:
        """The tokens that the model reads: the answer's last is only predicted."""
        return len(self.prompt) + len(self.answer) - 1


class DecoderInputs(NamedTuple):
    token_ids: Int[Array, "batch length"]
    visible: Bool[Array, "batch length"]
    is_image: Bool[Array, "batch length"]
    image_features: Float[Array, "batch length features"]
    positions: Int[Array, "batch length 3"]


class EpisodeLabels(NamedTuple):
    """What a soft prompt and a contrastive loss need to know of each row."""

    owners: Int[Array | np.ndarray, "batch length"]
    sides: Int[Array | np.ndarray, "batch images"]
    """As in `Example`, padded with zeros."""
    progress: Float[Array | np.ndarray, " batch"]
    """The share of the training that is done."""


class Batch(NamedTuple):
    """Right-padded rows. The state at `positions[b, i]` predicts `labels[b, i]`."""

    inputs: DecoderInputs
    positions: Int[Array, "batch answer"]
    labels: Int[Array, "batch answer"]
    distilled: Bool[Array, "batch answer"]
    imitated: Bool[Array, "batch answer"]
    teacher: Float[Array, "batch answer width"]
    tokens: Float[Array, " 2"] | None = None
    """In a part of a batch: how many positions are distilled, and how many imitated, in its average part."""
    sights: Any = None
    """Where image features are made within the step: a tree of what they are made from, by row."""
    marks: EpisodeLabels | None = None


def bucket(length: int, longest: int, shares: Sequence[float] = (1 / 8, 1 / 4, 1 / 2, 1)) -> int:
    """The padded length: `longest`, or the least of these `shares` of it that is enough, in steps of 8."""
    sizes = [math.ceil(longest * share / 8) * 8 for share in shares]
    return next(size for size in sizes if size >= length)


def batches_by_length(
    lengths: Sequence[int], tokens: int, most_rows: int | None = None
) -> list[tuple[list[int], int, int]]:
    """Batches of at most `tokens`, as (indices, rows, padded length), with one shape a bucket."""
    longest = max(lengths, default=0)
    buckets: dict[int, list[int]] = {}
    for index, length in enumerate(lengths):
        buckets.setdefault(bucket(length, longest, _FORWARD_SHARES), []).append(index)
    batches = []
    for length, members in buckets.items():
        count = -(-len(members) // max(1, min(tokens // length, most_rows or tokens)))
        rows = -(-len(members) // count)
        batches += [(members[start : start + rows], rows, length) for start in range(0, len(members), rows)]
    return batches


def stack_prompts(
    prompts: Sequence[Prompt], rows: int, length: int, feature_width: int, own: Container[int] | None = None
) -> DecoderInputs:
    """Pads on the right, where the positions count on. Rows past the prompts are empty.

    Stored arrays are read only for the rows in `own`, by default all.
    """
    token_ids = np.zeros((rows, length), np.int32)
    visible, is_image = np.zeros((2, rows, length), bool)
    features = np.zeros((rows, length, feature_width), np.float32)
    positions = np.tile(np.arange(length, dtype=np.int32)[:, None], (rows, 1, 3))
    for row, prompt in enumerate(prompts):
        end = len(prompt)
        token_ids[row, :end], visible[row, :end], is_image[row, :end] = prompt.token_ids, True, prompt.is_image
        if prompt.images and (own is None or row in own):
            features[row, is_image[row]] = np.concatenate([read() for read in prompt.images])
        if prompt.positions is not None:
            positions[row, :end] = prompt.positions
            positions[row, end:] += prompt.positions.max() + 1 - end
    return DecoderInputs(token_ids, visible, is_image, features, positions)  # type: ignore[arg-type]


def stack_image_indices(prompts: Sequence[Prompt], rows: int, length: int) -> Int[np.ndarray, "rows length"]:
    owners = np.full((rows, length), TEXT, np.int32)
    for row, prompt in enumerate(prompts):
        assert prompt.owners is not None
        owners[row, : len(prompt)] = prompt.owners
    return owners


def stack_answered(
    items: Sequence[AnsweredPrompt],
    rows: int,
    length: int,
    answer_length: int,
    width: int,
    feature_width: int,
    own: Container[int] | None = None,
) -> Batch:
    inputs = stack_prompts([item.prompt for item in items], rows, length, feature_width, own)
    positions, labels = np.zeros((2, rows, answer_length), np.int32)
    distilled, imitated = np.zeros((2, rows, answer_length), bool)
    teacher = np.zeros((rows, answer_length, width), np.float32)
    for row, item in enumerate(items):
        start, count = len(item.prompt), len(item.answer)
        inputs.token_ids[row, start : len(item)] = item.answer[:-1]
        inputs.visible[row, start : len(item)] = True
        positions[row, :count], labels[row, :count] = np.arange(start - 1, len(item)), item.answer
        (distilled if item.teacher else imitated)[row, :count] = True
        if item.teacher and (own is None or row in own):
            teacher[row, :count] = item.teacher()
    return Batch(inputs, positions, labels, distilled, imitated, teacher)  # type: ignore[arg-type]


def sample_batch(items: Sequence[T], count: int, step: int, seed: int) -> list[T]:
    """The `count` items of a training step, from shuffled epochs. A resumed run draws the same ones."""
    places = [divmod(step * count + offset, len(items)) for offset in range(count)]
    orders = {epoch: np.random.default_rng([seed, epoch]).permutation(len(items)) for epoch in dict(places)}
    return [items[orders[epoch][index]] for epoch, index in places]


def sample_contiguous_batch(items: Sequence[T], count: int, step: int, seed: int) -> list[T]:
    """As `sample_batch`, but neighbours stay together: the items are cut into runs of `count`, and those are shuffled."""
    (start,) = sample_batch(range(0, len(items), count), 1, step, seed)
    return [items[(start + offset) % len(items)] for offset in range(count)]
