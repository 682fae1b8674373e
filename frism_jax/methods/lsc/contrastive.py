"""The nearest-centroid probe of the Linear Separability Ceiling (arXiv 2507.07574), and that probe as a loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from frism_jax.data.episodes import Side
from frism_jax.models.decoder import group_masks, mean_pool
from frism_jax.processing.batching import Batch
from frism_jax.training.method import Loss
from frism_jax.training.step import Metrics

TEMPERATURE = 0.07
_EPSILON = 1e-20
"""This keeps a vector of zeros, such as a padding row's, from becoming NaN."""


def l2_normalize(x: Any) -> Any:
    """Scales the vectors along the last axis of a NumPy or JAX array to length 1."""
    return x / ((x * x).sum(axis=-1, keepdims=True) + _EPSILON) ** 0.5


def margin(
    states: Float[Array | np.ndarray, "... members width"],
    sides: Int[Array | np.ndarray, "... members"],
    token_counts: Int[Array | np.ndarray, "... members"] | None = None,
) -> Float[Array | np.ndarray, "..."]:
    """Returns `cos(query, centroid of its side) - cos(query, centroid of the other side)`.

    `states` has a vector for each member of an episode, and `sides` its `Side`, or 0 for padding. The leading axes
    broadcast. A centroid is the mean of unit vectors or, given each member's `token_counts`, the mean of all tokens.
    The probe classifies the query correctly where the margin is above 0.
    """
    vectors = l2_normalize(states) if token_counts is None else states * token_counts[..., None]

    def centroid(side: Side) -> Any:
        is_on_side = sides == int(side)
        return l2_normalize((vectors * is_on_side[..., None]).sum(axis=-2))

    return (centroid(Side.QUERY) * (centroid(Side.SAME) - centroid(Side.OTHER))).sum(axis=-1)


def loss_weights(fraction_done: Float[Array, ""], contrastive: float) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns the weights of the next-token loss and of the contrastive loss, at this fraction `t` of the training.

    The first is `1 - cos(πt/2)`, which rises from 0 to 1. The second is `contrastive · cos(πt/2) · min(2t, 1)`, which
    peaks half way.
    """
    cosine = jnp.cos(jnp.pi * fraction_done / 2)
    return 1 - cosine, contrastive * cosine * jnp.minimum(2 * fraction_done, 1)


def combined_loss(contrastive: float, batch_size: int, accumulate: int = 1, centroid: str = "images") -> Loss:
    """Returns the paper's loss, a scheduled sum of the next-token loss and the probe's cross-entropy.

    The probe reads the final hidden states, averaged over each image's tokens. Its loss is the mean over `batch_size`
    episodes, which arrive in `accumulate` microbatches. `centroid` is the recipe's key.
    """

    def loss(
        next_token: Float[Array, ""], hidden: Float[Array, "batch length width"], batch: Batch
    ) -> tuple[Float[Array, ""], Metrics]:
        if batch.episodes is None:
            raise ValueError("The contrastive loss needs a batch with episode labels.")
        image_indices, sides, fraction_done = map(jnp.asarray, batch.episodes)
        sides = sides.reshape(len(sides), -1, sides.shape[-1])  # A row that is not packed has one episode.
        masks = group_masks(image_indices, sides.shape[-1])
        token_counts = masks.sum(axis=-1)[:, None] if centroid == "tokens" else None
        margins = margin(mean_pool(hidden, masks)[:, None], sides, token_counts)
        # The cross-entropy over two cosines depends only on their difference.
        episode_losses = jax.nn.softplus(-margins / TEMPERATURE)
        is_episode = sides.any(axis=-1)  # Padding has no sides.
        probe_loss = jnp.sum(episode_losses, where=is_episode) * accumulate / batch_size
        next_token_weight, probe_weight = loss_weights(fraction_done[0], contrastive)
        total = next_token_weight * next_token + probe_weight * probe_loss
        return total, {"next_token": next_token, "contrastive": probe_loss}

    return loss
