"""Rotary position embeddings, in the half-split layout of Hugging Face checkpoints."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Rotation = tuple[Float[Array, "batch 1 length half"], Float[Array, "batch 1 length half"]]


def rotation(positions: Int[Array, "batch length"], size: int, theta: float) -> Rotation:
    """The cosine and sine of each position's angles."""
    frequencies = (theta ** -(np.arange(0, size, 2) / size)).astype(np.float32)
    angles = positions[:, None, :, None].astype(jnp.float32) * frequencies
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "batch heads length size"], by: Rotation) -> Float[Array, "batch heads length size"]:
    cos, sin = by
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
