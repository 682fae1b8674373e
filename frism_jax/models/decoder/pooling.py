"""Means of hidden states over groups of tokens, such as the tokens of each image in a prompt."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


def group_masks(
    group_indices: Int[Array | np.ndarray, "batch length"], groups: int
) -> Bool[Any, "batch groups length"]:
    """Returns a mask of the tokens in each group. A token with a negative group index belongs to none."""
    return group_indices[:, None] == np.arange(groups)[:, None]


def mean_pool(
    hidden: Float[Array, "batch length width"], masks: Bool[Array, "batch groups length"]
) -> Float[Array, "batch groups width"]:
    """Returns the mean hidden state of each group of tokens, in float32. An empty group gives zeros."""
    sums = jnp.matmul(masks.astype(jnp.float32), hidden.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)
    return sums / jnp.maximum(masks.sum(axis=-1, keepdims=True), 1)
