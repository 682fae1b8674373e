"""Computes rope coordinates for prompts whose image tokens lie on a grid, as in Qwen-VL's multimodal rope."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from conversion.errors import InputError


def sequential_positions(rows: int, length: int) -> Int[np.ndarray, "rows length 3"]:
    """Returns the coordinates of plain text, where all three equal the token's index."""
    return np.tile(np.arange(length, dtype=np.int32)[:, None], (rows, 1, 3))


def grid_positions(
    is_image: Bool[np.ndarray, " length"], grids: Iterator[tuple[int, int]]
) -> Int[np.ndarray, "length 3"]:
    """Returns each token's (time, row, column) coordinates.

    Text counts up in all three coordinates. An image keeps the time fixed and adds each token's row and column to it.
    The text after an image continues from the image's largest coordinate.

    Args:
        grids: Yields the rows and columns of each image. One item is consumed for each image in this prompt.
    """
    positions = np.zeros((len(is_image), 3), np.int32)
    index = 0
    next_position = 0
    while index < len(is_image):
        if not is_image[index]:
            positions[index] = next_position
            index += 1
            next_position += 1
            continue
        rows, columns = next(grids)
        span = slice(index, index + rows * columns)
        if is_image[span].sum() != rows * columns:
            raise InputError("The image tokens do not match the images' sizes. Use the model's processor.")
        positions[span] = next_position + np.indices((1, rows, columns)).reshape(3, -1).T
        index = span.stop
        next_position += max(rows, columns)
    return positions
