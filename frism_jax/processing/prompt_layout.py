"""Expands the image placeholders of a tokenized prompt into the tokens that stand for each image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from conversion.errors import InputError
from frism_jax.processing.batching import SOFT, TEXT, Prompt
from frism_jax.processing.positions import grid_positions


class ImageLayout(NamedTuple):
    """How one image appears in a prompt."""

    token_ids: Sequence[int]
    """The tokens that replace the image's placeholder: its image tokens, and any markers between them."""
    grid: Sequence[int]
    """The rows and columns of its image tokens if the decoder's rope follows them, and otherwise empty."""


def expand_images(
    token_ids: Sequence[int],
    layouts: Sequence[ImageLayout],
    image_token_id: int | None,
    uses_grid_positions: bool,
    soft_prompt_lengths: tuple[int, int] = (0, 0),
) -> Prompt:
    """Returns the prompt with positions reserved for its images and its soft prompt, but without their features.

    Args:
        token_ids: The tokenized prompt, with one `image_token_id` for each of `layouts`.
        uses_grid_positions: Whether the decoder's rope has separate coordinates for rows and columns.
        soft_prompt_lengths: How many soft-prompt vectors stand before the prompt, and how many after it.
    """
    expanded: list[int] = []
    image_indices: list[int] = []
    next_image = 0
    for token in token_ids:
        if token == image_token_id:
            span = layouts[next_image].token_ids
            expanded += span
            image_indices += [next_image if span_token == image_token_id else TEXT for span_token in span]
            next_image += 1
        else:
            expanded.append(token)
            image_indices.append(TEXT)

    padded_ids = np.pad(np.array(expanded, np.int32), soft_prompt_lengths, constant_values=image_token_id or 0)
    padded_indices = np.pad(np.array(image_indices), soft_prompt_lengths, constant_values=SOFT)
    positions = _positions_on_grids(padded_indices, layouts) if uses_grid_positions else None
    return Prompt(padded_ids, padded_indices != TEXT, positions=positions, image_indices=padded_indices)


def _positions_on_grids(
    image_indices: Int[np.ndarray, " length"], layouts: Sequence[ImageLayout]
) -> Int[np.ndarray, "length 3"] | None:
    """Returns the rope coordinates of a prompt, or None if none of its images has a grid."""
    on_grid = np.zeros(len(image_indices), bool)
    grids = []
    for index, layout in enumerate(layouts):
        if layout.grid:
            rows, columns = layout.grid
            # An image may have more tokens than its grid, from a second vision tower. Those count as text.
            on_grid[np.flatnonzero(image_indices == index)[: rows * columns]] = True
            grids.append((rows, columns))
    return grid_positions(on_grid, iter(grids)) if grids else None


def check_prompt_lengths(prompts: Sequence[Prompt], origins: Sequence[str], max_length: int, advice: str) -> None:
    """Raises an InputError, which ends with `advice`, if a prompt leaves no position for a new token."""
    too_long = [(origin, prompt) for origin, prompt in zip(origins, prompts, strict=True) if len(prompt) >= max_length]
    if not too_long:
        return
    origin, prompt = too_long[0]
    message = f"{origin}: the prompt has {len(prompt)} tokens, and the model reads {max_length}. {advice}"
    if len(prompts) > 1:
        message += f" {len(too_long)} of {len(prompts)} prompts are too long."
    raise InputError(message)
