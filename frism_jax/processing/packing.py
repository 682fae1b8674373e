"""Packs several answered prompts into one row, in which a prefix that they share is stored and computed once.

A packed row is a prefix tree of its sequences, written out depth first. A token is attended to by itself and by its
descendants, which follow it without a gap, so the end of each token's subtree describes the whole mask:

    sequences       A B C D,  A B E,  F G
    token_ids       A B C D E F G
    positions       0 1 2 3 2 0 1
    subtree_ends    5 5 4 4 5 7 7

Each token thus sees the tokens and has the position that it would in a separate row, and gets the same hidden state.
"""

import itertools
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from frism_jax.processing.batching import SOFT, AnsweredPrompt, Batch, Prompt, stack_answered

Rows = list[list[int]]
"""For each packed row, the indices of its items, in the order in which they are written."""
_Codes = Int[np.ndarray, " _length"]

_MIN_SHARED_FRACTION = 0.25
"""Items are kept in one row if they share this much of a prompt. A chat template's opening alone is seldom as much."""


class BatchShape(NamedTuple):
    """The sizes that a batch is padded to, or that it needs. Each shape is compiled separately."""

    rows: int
    length: int
    """The tokens that the model reads in a row."""
    answer: int
    """The tokens that it predicts in a row."""
    views: int = 0
    """The inputs of the vision tower in a row, if the step runs the tower."""


def token_codes(prompts: Sequence[Prompt]) -> list[_Codes]:
    """Returns each prompt's token ids, with the tokens of each distinct image replaced by a negative number.

    Two prompts give the decoder the same inputs for as long as their codes agree. A prompt without `image_keys`
    shares its images only with prompts that have the very same `images`.
    """
    numbers: dict[Hashable, int] = {}

    def code_of(key: Hashable) -> int:
        return -1 - numbers.setdefault(key, len(numbers))

    all_codes = []
    for prompt in prompts:
        codes = np.array(prompt.token_ids, np.int32)
        if prompt.image_keys:
            codes[prompt.image_indices == SOFT] = code_of(SOFT)
            for index, key in enumerate(prompt.image_keys):
                codes[prompt.image_indices == index] = code_of(("image", key))
        else:
            codes[prompt.is_image] = code_of(prompt.images)
        all_codes.append(codes)
    return all_codes


def _sequence_codes(items: Sequence[AnsweredPrompt]) -> list[_Codes]:
    """Returns the `token_codes` of all that the model reads of each item: its prompt, and its answer but the end."""
    prompt_codes = token_codes([item.prompt for item in items])
    answer_codes = [np.array(item.answer[:-1], np.int32) for item in items]
    return [np.concatenate(parts) for parts in zip(prompt_codes, answer_codes, strict=True)]


def _shared_lengths(sequences: Sequence[_Codes]) -> list[int]:
    """Returns how many tokens at its start each sequence shares with the one before it."""
    lengths = [0]
    for previous, current in itertools.pairwise(sequences):
        shortest = min(len(previous), len(current))
        differences = np.flatnonzero(previous[:shortest] != current[:shortest])
        lengths.append(int(differences[0]) if len(differences) else shortest)
    return lengths[: len(sequences)]


class RowPacker:
    """Divides items among rows, so that those with a long common prefix share a row and the rows are well filled."""

    def __init__(self, items: Sequence[AnsweredPrompt]) -> None:
        self._items = items
        sequences = _sequence_codes(items)
        # Sorted sequences are in depth-first order. Each shares at least as much with its neighbour as with any other.
        self._order = sorted(range(len(items)), key=lambda index: sequences[index].tobytes())
        self._ranks = np.argsort(self._order)
        self._shared = _shared_lengths([sequences[index] for index in self._order])
        self._lengths = [len(items[index]) for index in self._order]

    def rows_of_length(self, length: int) -> Rows:
        """Returns few rows of at most `length` tokens, by first-fit decreasing. Every item must fit such a row."""
        bundles = sorted(self._bundles(length), key=lambda bundle: -bundle[0])
        free = np.full(len(bundles), length)
        ranks_by_row: dict[int, list[int]] = {}
        for tokens, ranks in bundles:
            row = int(np.argmax(free >= tokens))
            free[row] -= tokens
            ranks_by_row.setdefault(row, []).extend(ranks)
        return [[self._order[rank] for rank in sorted(ranks)] for ranks in ranks_by_row.values()]

    def shortest_rows(self, count: int) -> Rows:
        """Returns at most `count` rows, of which the longest is as short as a bisection of its length finds."""
        too_short = max(self._lengths) - 1
        enough = sum(self._lengths)
        while enough - too_short > 1:
            length = (too_short + enough) // 2
            if len(self.rows_of_length(length)) <= count:
                enough = length
            else:
                too_short = length
        return self.rows_of_length(enough)

    def shape_of(self, rows: Rows) -> BatchShape:
        """Returns the smallest shape that holds rows which this packer made."""
        length = max(self._row_length(row) for row in rows)
        answer = max(sum(len(self._items[index].answer) for index in row) for row in rows)
        return BatchShape(len(rows), length, answer)

    def _row_length(self, row: Sequence[int]) -> int:
        ranks = self._ranks[list(row)]
        shared = sum(min(self._shared[first + 1 : second + 1]) for first, second in itertools.pairwise(ranks))
        return sum(self._lengths[rank] for rank in ranks) - shared

    def _bundles(self, length: int) -> Iterator[tuple[int, list[int]]]:
        """Yields the runs of sorted items that should share a row, each after its token count, at most `length`."""
        tokens = 0
        ranks: list[int] = []
        for rank, index in enumerate(self._order):
            shared = self._shared[rank]
            new_tokens = self._lengths[rank] - shared
            is_related = shared >= _MIN_SHARED_FRACTION * len(self._items[index].prompt)
            if ranks and is_related and tokens + new_tokens <= length:
                tokens += new_tokens
                ranks.append(rank)
                continue
            if ranks:
                yield tokens, ranks
            tokens = self._lengths[rank]
            ranks = [rank]
        yield tokens, ranks


def shared_lengths(row: Sequence[AnsweredPrompt]) -> list[int]:
    """Returns how many tokens each item of a packed row takes over from the one before it."""
    return _shared_lengths(_sequence_codes(row))


def unshared_images(row: Sequence[AnsweredPrompt]) -> list[tuple[int, int]]:
    """Returns the images whose tokens a packed row holds, in order, as indices in `row` and in that prompt."""
    images = []
    for member, shared in enumerate(shared_lengths(row)):
        image_indices = row[member].prompt.image_indices
        assert image_indices is not None, "The chat template's layout marks the tokens of each image."
        images += [(member, int(image)) for image in np.unique(image_indices[shared:]) if image >= 0]
    return images


def stack_packed(
    items: Sequence[AnsweredPrompt],
    rows: Rows,
    shape: BatchShape,
    width: int,
    feature_width: int,
    local_rows: Container[int] | None = None,
) -> Batch:
    """Writes `rows` of `items` into a `Batch` of NumPy arrays. The other arguments are as for `stack_answered`."""
    batch = stack_answered([], shape.rows, shape.length, shape.answer, width, feature_width)
    # A token of padding is a tree by itself.
    subtree_ends = np.tile(np.arange(1, shape.length + 1, dtype=np.int32), (shape.rows, 1))
    batch = batch._replace(inputs=batch.inputs._replace(subtree_ends=subtree_ends))  # type: ignore[arg-type]
    for row, indices in enumerate(rows):
        _write_row(batch, row, [items[index] for index in indices], local_rows is None or row in local_rows)
    return batch


def pack_answered(items: Sequence[AnsweredPrompt], rows: int, width: int, feature_width: int) -> Batch:
    """Returns the items packed into `rows` rows that are as short as they can be, as NumPy arrays."""
    packer = RowPacker(items)
    packed = packer.shortest_rows(rows)
    return stack_packed(items, packed, packer.shape_of(packed)._replace(rows=rows), width, feature_width)


def _write_row(batch: Batch, row: int, items: Sequence[AnsweredPrompt], is_local: bool) -> None:
    """Fills one row of an empty batch. Image features and teacher states are read only if the row `is_local`."""
    inputs = batch.inputs
    assert inputs.subtree_ends is not None, "The batch is one of packed rows."
    path = np.zeros(0, int)  # Where in the row each token of the latest item is.
    end = 0
    answer_end = 0
    for item, shared in zip(items, shared_lengths(items), strict=True):
        prompt = item.prompt
        new = slice(end, end + len(item) - shared)
        end = new.stop
        path = np.concatenate([path[:shared], np.arange(new.start, end)])
        inputs.subtree_ends[row, path] = end
        inputs.visible[row, new] = True
        inputs.token_ids[row, new] = np.concatenate([prompt.token_ids, item.answer[:-1]])[shared:]
        inputs.positions[row, new] = _positions(item)[shared:]

        image_slots = path[np.flatnonzero(prompt.is_image)]
        inputs.is_image[row, image_slots] = True
        if is_local and prompt.images and prompt.is_image[shared:].any():
            inputs.image_features[row, image_slots] = np.concatenate([read() for read in prompt.images])

        answer = slice(answer_end, answer_end + len(item.answer))
        answer_end = answer.stop
        batch.positions[row, answer] = path[len(prompt) - 1 :]
        batch.labels[row, answer] = item.answer
        batch.distilled[row, answer] = item.teacher is not None
        batch.imitated[row, answer] = item.teacher is None
        if is_local and item.teacher:
            batch.teacher[row, answer] = item.teacher()


def _positions(item: AnsweredPrompt) -> Int[np.ndarray, "length _coordinates"]:
    """Returns the rope coordinates of an item's tokens. The answer's count on from the prompt's largest."""
    prompt_positions = item.prompt.positions
    if prompt_positions is None:
        return np.arange(len(item))[:, None]
    answer_positions = prompt_positions.max() + np.arange(1, len(item.answer))
    return np.concatenate([prompt_positions, answer_positions[:, None].repeat(3, axis=1)])
