"""Builds the decoder's inputs from token ids that a processor has already padded.

`batching.py` does the same from separate prompts. The host's part of the work ends in a `ModelBatch`, which is a
pytree of arrays. `decoder_inputs` does the rest, and can be traced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from conversion.errors import InputError
from frism_jax.processing.batching import DecoderInputs
from frism_jax.processing.positions import grid_positions, sequential_positions

TokenArray = Int[Array | np.ndarray, "batch length"]


@jax.tree_util.register_static
class EncoderDescription(str):
    """Names an image encoder and its options. In a pytree it is static, and not a leaf."""


class PreparedImages(NamedTuple):
    """The images of a batch, after all the work that has to be done on the host."""

    encoder_inputs: Any
    """A pytree of arrays, which the model's image encoder turns into one row of features per image token."""
    positions: Int[Array | np.ndarray, "batch length 3"] | None
    """The rope coordinates of the batch's tokens, or None if they are the tokens' indices."""
    encoder: EncoderDescription | None = None
    """The image encoder that prepared them. No other can read them."""


class ModelBatch(TypedDict):
    """The keyword arguments of `Model.forward`, as a pytree that passes through `jit`, `grad` and `vmap`."""

    input_ids: Any
    attention_mask: Any
    prepared_images: PreparedImages | None


def is_traced(tree: Any) -> bool:
    """Returns whether any leaf is a JAX tracer, whose values cannot be read on the host."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def checked_tokens(input_ids: Any, attention_mask: Any, vocab_size: int) -> tuple[TokenArray, Any]:
    """Returns the token ids and the attention mask as arrays. Without a mask, every token is visible."""
    if not isinstance(input_ids, jax.Array):
        input_ids = np.asarray(input_ids)
    if input_ids.ndim != 2:
        raise InputError(f"input_ids has the shape {input_ids.shape}. Pass [batch, length].")
    if not is_traced(input_ids):
        with jax.ensure_compile_time_eval():  # A jitted function may close over the ids, and would trace `min` too.
            are_in_vocabulary = bool(0 <= input_ids.min() <= input_ids.max() < vocab_size)
        if not are_in_vocabulary:
            raise InputError(f"input_ids must lie from 0 to {vocab_size - 1}. Use the model's tokenizer.")
    if attention_mask is None:
        attention_mask = np.ones(input_ids.shape, np.int32)
    elif not isinstance(attention_mask, jax.Array):
        attention_mask = np.asarray(attention_mask)
    if attention_mask.shape != input_ids.shape:
        raise InputError(f"attention_mask has the shape {attention_mask.shape}. Pass one like input_ids.")
    return input_ids, attention_mask


def check_image_token_count(input_ids: TokenArray, image_token_id: int | None, feature_rows: int) -> None:
    """Raises an InputError unless the text has one image token for each row of image features."""
    with jax.ensure_compile_time_eval():
        in_text = int(jnp.sum(input_ids == image_token_id))
    if in_text != feature_rows:
        raise InputError(f"The text has {in_text} image tokens, but the images give {feature_rows}.")


def token_repeats(
    is_image: Bool[np.ndarray, "*rows length"], copies: int, pooled: int
) -> Int[np.ndarray, "*rows length"]:
    """Returns how often each token is kept if every `pooled` image tokens are replaced by `copies` of them."""
    ends_pool = is_image.cumsum(axis=-1) % pooled == 0
    return np.where(is_image, copies * ends_pool, 1)


def repeat_image_tokens(
    input_ids: TokenArray, attention_mask: Any, image_token_id: int | None, copies: int, pooled: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and the mask with `copies` image tokens for every `pooled`. Rows are padded on the right."""
    repeats = token_repeats(np.asarray(input_ids) == image_token_id, copies, pooled)
    length = repeats.sum(axis=1).max()

    def repeated(rows: Any) -> np.ndarray:
        longer = [row.repeat(counts) for row, counts in zip(np.asarray(rows), repeats, strict=True)]
        return np.stack([np.pad(row, (0, length - len(row))) for row in longer])

    return repeated(input_ids), repeated(attention_mask)


def batch_grid_positions(
    input_ids: TokenArray, attention_mask: Any, image_token_id: int | None, grids: Sequence[tuple[int, int]]
) -> Int[np.ndarray, "batch length 3"] | None:
    """Returns the rope coordinates of a batch whose images have these `grids`, in order, or None if there are none."""
    if not grids:
        return None
    positions = sequential_positions(*input_ids.shape)
    is_image = np.asarray(input_ids) == image_token_id
    in_grids = sum(rows * columns for rows, columns in grids)
    check_image_token_count(input_ids, image_token_id, in_grids)
    remaining_grids = iter(grids)
    for row, visible in enumerate(np.asarray(attention_mask) != 0):
        positions[row, visible] = grid_positions(is_image[row, visible], remaining_grids)
    return positions


def decoder_inputs(
    batch: ModelBatch,
    image_features: Float[Array, "image_tokens features"] | None,
    image_token_id: int | None,
    feature_width: int,
) -> DecoderInputs:
    """Returns the decoder's inputs, with the n-th row of `image_features` at the batch's n-th image token."""
    input_ids = batch["input_ids"]
    rows, length = input_ids.shape
    if image_features is None:
        is_image = np.zeros((rows, length), bool)
        features = jnp.zeros((rows, length, feature_width))
    else:
        is_image = input_ids == image_token_id
        features = image_features[jnp.cumsum(is_image).reshape(rows, length) - 1]

    images = batch["prepared_images"]
    positions = sequential_positions(rows, length) if images is None or images.positions is None else images.positions
    return DecoderInputs._make([input_ids, batch["attention_mask"] != 0, is_image, features, positions, None])
