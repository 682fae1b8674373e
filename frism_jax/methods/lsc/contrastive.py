"""The Linear Separability Ceiling (arXiv 2507.07574): its nearest-centroid probe, and that probe as a loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from frism_jax.data.episodes import Side
from frism_jax.models.decoder import group_masks, mean_pool
from frism_jax.processing.batching import Batch
from frism_jax.recipes import TrainRecipe
from frism_jax.training.step import Metrics
from frism_jax.training.tuning import Loss

TEMPERATURE = 0.07


def unit(x: Any) -> Any:
    return x / ((x * x).sum(axis=-1, keepdims=True) + 1e-20) ** 0.5


def margin(
    states: Float[Array | np.ndarray, "*batch members width"], sides: Int[Array | np.ndarray, "*#batch members"]
) -> Float[Array | np.ndarray, "*batch"]:
    """The query's cosine to its own side's centroid, less that to the other's. The probe is right if it is above 0."""
    query, own, other = (
        unit((unit(states) * (sides == int(side))[..., None]).sum(axis=-2))
        for side in (Side.QUERY, Side.OWN, Side.OTHER)
    )
    return (query * (own - other)).sum(axis=-1)


def loss_weights(progress: Float[Array, ""], contrastive: float) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Of the next-token loss, which rises from 0 to 1, and of the contrastive one, which peaks half way."""
    left = jnp.cos(jnp.pi * progress / 2)
    return 1 - left, contrastive * left * jnp.minimum(2 * progress, 1)


def combined_loss(stage: TrainRecipe) -> Loss | None:
    def loss(next_token: Array, hidden: Array, batch: Batch) -> tuple[Array, Metrics]:
        assert batch.marks
        owners, sides, progress = map(jnp.asarray, batch.marks)
        margins = margin(mean_pool(hidden, group_masks(owners, sides.shape[1])), sides)
        # The cross-entropy over two cosines depends only on their difference. Padding rows have no sides.
        each = jax.nn.softplus(-margins / TEMPERATURE)
        contrast = jnp.sum(each, where=sides.any(axis=1)) * stage.accumulate / stage.batch_size
        weights = loss_weights(progress[0], stage.contrastive)
        return weights[0] * next_token + weights[1] * contrast, {"next_token": next_token, "contrastive": contrast}

    return loss if stage.contrastive else None
