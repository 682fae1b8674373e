"""Pads prompts and answers into batches of a few fixed shapes, so that a data set needs few compilations."""

import collections
import dataclasses
import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from frism_jax.processing.positions import sequential_positions

LENGTH_MULTIPLE = 8
_TRAINING_BUCKETS = (1 / 8, 1 / 4, 1 / 2, 1)
"""The padded lengths of training batches, as fractions of the longest row."""
_FORWARD_BUCKETS = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
"""A forward pass compiles faster than a training step, so it can afford one more length."""

TEXT = -1
"""The image index of a text token."""
SOFT = -2
"""The image index of a soft prompt's vector."""

LazyArray = Callable[[], Float[np.ndarray, "tokens width"]]
"""Reads an array from the cache when a batch needs it, so that memory does not grow with the data set."""


@dataclasses.dataclass(frozen=True, eq=False)
class Prompt:
    """One tokenized prompt, with the features of its images."""

    token_ids: Int[np.ndarray, " length"]
    is_image: Bool[np.ndarray, " length"]
    """Where a row of `images` replaces the token's embedding. A soft prompt's vectors enter in that way too."""
    images: tuple[LazyArray, ...] = ()
    key: str = ""
    """A digest of the tokens and the images, for cache keys."""
    positions: Int[np.ndarray, "length 3"] | None = None
    """The rope coordinates, or None if they are the tokens' indices."""
    image_indices: Int[np.ndarray, " length"] | None = None
    """For each token, the index of the image that it belongs to, or `TEXT` or `SOFT`."""
    image_keys: tuple[Hashable, ...] = ()
    """A key for each of those images. Images with equal keys have equal features, so prompts can share them."""

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclasses.dataclass(frozen=True, eq=False)
class AnsweredPrompt:
    """A prompt and the token ids of an answer to it."""

    prompt: Prompt
    answer: Sequence[int]
    teacher: LazyArray | None = None
    """A teacher's final hidden states for the answer. With them the row has a KL loss, and without, a cross-entropy."""

    def __len__(self) -> int:
        """Returns how many tokens the model reads. The answer's last token is only predicted."""
        return len(self.prompt) + len(self.answer) - 1


class DecoderInputs(NamedTuple):
    """What the decoder reads: token ids, and the features that replace the embeddings of the image tokens."""

    token_ids: Int[Array, "batch length"]
    visible: Bool[Array, "batch length"]
    """The attention mask, which is False for padding."""
    is_image: Bool[Array, "batch length"]
    image_features: Float[Array, "batch length features"]
    positions: Int[Array, "batch length 3"]
    """The rope coordinates of each token: time, row and column."""
    subtree_ends: Int[Array, "batch length"] | None = None
    """In packed rows, the index after the last token that attends to each token. See `processing.packing`."""


class EpisodeLabels(NamedTuple):
    """What a soft prompt and a contrastive loss need to know about each row."""

    image_indices: Int[Array | np.ndarray, "batch length"]
    """For each token, the index of the image that it belongs to, or `TEXT` or `SOFT`."""
    sides: Int[Array | np.ndarray, "batch *episodes images"]
    """Each image's `Side` in its episode, or 0 if it is not in it. Packed rows have an axis for their episodes."""
    progress: Float[Array | np.ndarray, " batch"]
    """The fraction of the training that is done."""


class Batch(NamedTuple):
    """Rows of answered prompts, padded on the right. The hidden state at `positions[b, i]` predicts `labels[b, i]`.

    A packed row holds several prompts, and its answer positions are theirs, one answer after another.
    """

    inputs: DecoderInputs
    positions: Int[Array, "batch answer"]
    labels: Int[Array, "batch answer"]
    distilled: Bool[Array, "batch answer"]
    """The answer positions that have a KL loss against the teacher."""
    imitated: Bool[Array, "batch answer"]
    """The answer positions that have a cross-entropy loss against `labels`."""
    teacher: Float[Array, "batch answer width"]
    """The teacher's final hidden states."""
    token_counts: Float[Array, " 2"] | None = None
    """In a microbatch, the numbers of distilled and of imitated positions, averaged over the step's microbatches."""
    images: Any = None
    """If image features are computed inside the training step, a pytree of their inputs, with one row per example."""
    episodes: EpisodeLabels | None = None


def bucket(length: int, longest: int, fractions: Sequence[float] = _TRAINING_BUCKETS) -> int:
    """Returns the padded length for a row: the smallest of these `fractions` of `longest` that holds it."""
    sizes = [math.ceil(longest * fraction / LENGTH_MULTIPLE) * LENGTH_MULTIPLE for fraction in fractions]
    return next(size for size in sizes if size >= length)


def batches_by_length(
    lengths: Sequence[int], tokens: int, most_rows: int | None = None
) -> list[tuple[list[int], int, int]]:
    """Groups rows of similar length into batches of at most `tokens` tokens and `most_rows` rows.

    Returns:
        For each batch, the indices of its rows, and the number of rows and the length to pad it to. All batches of
        one length have the same number of rows, so that they share a compiled program.
    """
    longest = max(lengths, default=0)
    buckets = collections.defaultdict(list)
    for index, length in enumerate(lengths):
        buckets[bucket(length, longest, _FORWARD_BUCKETS)].append(index)

    batches = []
    for length, indices in buckets.items():
        row_limit = max(1, min(tokens // length, most_rows or tokens))
        batch_count = math.ceil(len(indices) / row_limit)
        rows = math.ceil(len(indices) / batch_count)
        batches += [(indices[start : start + rows], rows, length) for start in range(0, len(indices), rows)]
    return batches


def stack_prompts(
    prompts: Sequence[Prompt], rows: int, length: int, feature_width: int, local_rows: Container[int] | None = None
) -> DecoderInputs:
    """Pads prompts on the right to [rows, length], as NumPy arrays. Rows beyond the prompts are empty.

    The positions go on counting through the padding, where an answer may be written later.

    Args:
        local_rows: The rows that this host puts on its devices. Only their image features are read. None means all.
    """
    token_ids = np.zeros((rows, length), np.int32)
    visible = np.zeros((rows, length), bool)
    is_image = np.zeros((rows, length), bool)
    features = np.zeros((rows, length, feature_width), np.float32)
    positions = sequential_positions(rows, length)
    for row, prompt in enumerate(prompts):
        end = len(prompt)
        token_ids[row, :end] = prompt.token_ids
        visible[row, :end] = True
        is_image[row, :end] = prompt.is_image
        if prompt.images and (local_rows is None or row in local_rows):
            features[row, is_image[row]] = np.concatenate([read() for read in prompt.images])
        if prompt.positions is not None:
            positions[row, :end] = prompt.positions
            positions[row, end:] += prompt.positions.max() + 1 - end
    return DecoderInputs._make([token_ids, visible, is_image, features, positions, None])


def stack_image_indices(prompts: Sequence[Prompt], rows: int, length: int) -> Int[np.ndarray, "rows length"]:
    """Returns the index of the image that each token belongs to. Padding counts as `TEXT`."""
    image_indices = np.full((rows, length), TEXT, np.int32)
    for row, prompt in enumerate(prompts):
        if prompt.image_indices is not None:
            image_indices[row, : len(prompt)] = prompt.image_indices
    return image_indices


def stack_answered(
    items: Sequence[AnsweredPrompt],
    rows: int,
    length: int,
    answer_length: int,
    width: int,
    feature_width: int,
    local_rows: Container[int] | None = None,
) -> Batch:
    """Pads prompts, each followed by its answer, into a `Batch`. `width` is that of the teacher's hidden states."""
    inputs = stack_prompts([item.prompt for item in items], rows, length, feature_width, local_rows)
    positions = np.zeros((rows, answer_length), np.int32)
    labels = np.zeros((rows, answer_length), np.int32)
    distilled = np.zeros((rows, answer_length), bool)
    imitated = np.zeros((rows, answer_length), bool)
    teacher = np.zeros((rows, answer_length, width), np.float32)
    for row, item in enumerate(items):
        answer_span = slice(len(item.prompt), len(item))
        inputs.token_ids[row, answer_span] = item.answer[:-1]
        inputs.visible[row, answer_span] = True

        count = len(item.answer)
        positions[row, :count] = np.arange(len(item.prompt) - 1, len(item))
        labels[row, :count] = item.answer
        distilled[row, :count] = item.teacher is not None
        imitated[row, :count] = item.teacher is None
        if item.teacher and (local_rows is None or row in local_rows):
            teacher[row, :count] = item.teacher()
    return Batch(inputs, positions, labels, distilled, imitated, teacher)  # type: ignore[arg-type]
