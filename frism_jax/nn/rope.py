"""Rotary position embeddings (RoPE), in the half-split layout of Hugging Face checkpoints.

Dimension i of a head's first half is paired with dimension i of its second half, and the pair is rotated by the angle
`position · frequency[i]`.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Rotation = tuple[Float[Array, "#batch 1 length half"], Float[Array, "#batch 1 length half"]]
"""The cosines and the sines of each token's angles."""


@dataclasses.dataclass(frozen=True)
class Rope:
    """The configuration of a rotary embedding. It holds tuples, so that a config that contains it is hashable."""

    frequencies: tuple[float, ...]
    """The angle per position, for each pair of a head's dimensions."""
    axes: tuple[int, ...] | None = None
    """For multimodal RoPE: which of a token's coordinates, such as time, row or column, each frequency multiplies.

    By default all use the first.
    """

    def rotation(self, positions: Int[Array, "batch length coordinates"]) -> Rotation:
        """Returns the cosines and sines with which `rotate` rotates the tokens at `positions`."""
        position_per_frequency = positions[..., np.array(self.axes or (0,))]
        angles = position_per_frequency[:, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return jnp.cos(angles), jnp.sin(angles)


def frequencies(size: int, theta: float) -> Float[np.ndarray, " half"]:
    """Returns the standard frequencies `theta ** (-2i / size)` for a head of `size` dimensions."""
    return theta ** -(np.arange(0, size, 2) / size)


def llama3_scaled(
    unscaled: Float[np.ndarray, " half"], factor: float, low: float, high: float, length: int
) -> Float[np.ndarray, " half"]:
    """Returns the frequencies under Llama 3's scaling for long contexts.

    A frequency that completes fewer than `low` periods in the original context `length` is divided by `factor`. One
    that completes more than `high` is unchanged, and those in between are interpolated.
    """
    periods = length * unscaled / (2 * np.pi)
    unscaled_weight = np.clip((periods - low) / (high - low), 0, 1)
    return unscaled * (unscaled_weight + (1 - unscaled_weight) / factor)


def rotate(x: Float[Array, "batch heads length size"], rotation: Rotation) -> Float[Array, "batch heads length size"]:
    """Applies the rotary embedding to queries or keys, in float32, and returns them in their original dtype."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
