"""Labels the images of packed rows, in which episodes with the same examples share those examples' tokens."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from frism_jax.processing.batching import TEXT, AnsweredPrompt, EpisodeLabels
from frism_jax.processing.packing import BatchShape, Rows, shared_lengths


def packed_episode_labels(
    items: Sequence[AnsweredPrompt],
    sides: Sequence[Sequence[int]],
    rows: Rows,
    shape: BatchShape,
    progress: Float[np.ndarray, " rows"],
) -> EpisodeLabels:
    """Returns the labels of the batch that `stack_packed` makes. `sides` has the `Side` of each item's images.

    The images of a row are numbered in the order of their tokens, so a shared image has one number.
    """
    image_indices = np.full((shape.rows, shape.length), TEXT, np.int32)
    # Each episode has an answer position, so this bounds a row's episodes without a further shape to compile for.
    packed_sides = np.zeros((shape.rows, min(shape.answer, len(items)), shape.views), np.int32)
    for row, indices in enumerate(rows):
        numbers: list[int] = []  # The number in the row of each image of the latest episode.
        image_count = 0
        end = 0
        for episode, shared in enumerate(shared_lengths([items[index] for index in indices])):
            item = items[indices[episode]]
            item_sides = sides[indices[episode]]
            assert item.prompt.image_indices is not None, "The chat template's layout marks the tokens of each image."
            new_tokens = item.prompt.image_indices[shared:]
            new_images = len(np.unique(new_tokens[new_tokens >= 0]))
            numbers = [*numbers[: len(item_sides) - new_images], *range(image_count, image_count + new_images)]
            image_count += new_images

            slots = end + np.flatnonzero(new_tokens >= 0)
            image_indices[row, slots] = np.take(numbers, new_tokens[new_tokens >= 0])
            packed_sides[row, episode, numbers] = item_sides
            end += len(item) - shared
    return EpisodeLabels(image_indices, packed_sides, progress)
