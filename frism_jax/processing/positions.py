"""Rope's coordinates for a prompt whose images have rows and columns."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from conversion.errors import InputError


def grid_positions(
    is_image: Bool[np.ndarray, " length"], grids: Iterator[tuple[int, int]]
) -> Int[np.ndarray, "length 3"]:
    """Time, row and column. Text counts up in all three; an image holds time still, and text goes on past it.

    One of `grids` is taken for each image.
    """
    positions = np.zeros((len(is_image), 3), np.int32)
    done = count = 0
    while done < len(is_image):
        if not is_image[done]:
            positions[done] = count
            done, count = done + 1, count + 1
            continue
        rows, columns = next(grids)
        span = slice(done, done + rows * columns)
        if is_image[span].sum() != rows * columns:
            raise InputError("The image tokens do not match the images' sizes. Use the model's own processor.")
        positions[span] = count + np.indices((1, rows, columns)).reshape(3, -1).T
        done, count = span.stop, count + max(rows, columns)
    return positions
