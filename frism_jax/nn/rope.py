"""Rotary position embeddings, in the half-split layout of Hugging Face checkpoints."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Rotation = tuple[Float[Array, "#batch 1 length half"], Float[Array, "#batch 1 length half"]]


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """One for each pair of a head's dimensions."""
    axes: tuple[int, ...] | None = None
    """Which of a token's coordinates each frequency turns by. By default, the first."""

    def rotation(self, positions: Int[Array, "batch length coordinates"]) -> Rotation:
        """The cosine and sine of each position's angles."""
        own = positions[..., np.array(self.axes or (0,))]
        angles = own[:, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return jnp.cos(angles), jnp.sin(angles)


def frequencies(size: int, theta: float) -> Float[np.ndarray, " half"]:
    return theta ** -(np.arange(0, size, 2) / size)


def llama3_scaled(
    plain: Float[np.ndarray, " half"], factor: float, low: float, high: float, length: int
) -> Float[np.ndarray, " half"]:
    """Slows the waves that turn under `low` times in the original `length`, and keeps those over `high`."""
    kept = np.clip((length * plain / (2 * np.pi) - low) / (high - low), 0, 1)
    return plain * (kept + (1 - kept) / factor)


def rotate(x: Float[Array, "batch heads length size"], by: Rotation) -> Float[Array, "batch heads length size"]:
    cos, sin = by
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
