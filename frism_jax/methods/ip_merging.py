"""IP-Merging (arXiv 2510.14387): add the donor's delta only along directions that the VLM's own delta shares.

S = |cosines between the i-th right singular vectors of the VLM's delta and of τ|, for i below the rank
W = W_vlm + (Σ s_vlm / Σ s_donor) · τ_rank · V_vlm diag(softmax(temperature · S) ^ power) V_vlmᵀ
"""

import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from frism_jax.merging.algebra.sparsify import safe_ratio
from frism_jax.merging.algebra.window import Matrix
from frism_jax.merging.exact import exact_jit
from frism_jax.merging.spectra import Basis

K = TypeVar("K", bound=Hashable)
_matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class Sharpness(NamedTuple):
    temperature: float
    power: float


@jax.jit
def similarities(vlm: Basis, donor: Basis) -> Float[Array, " rank"]:
    """The sign of a singular vector is arbitrary, so the cosines are absolute."""
    return jnp.abs((vlm.input_directions * donor.input_directions).sum(axis=-1))


def size_ratio(vlm: Basis, donor: Basis) -> Float[Array, ""]:
    """Returns how many times as far as the donor the VLM has moved, by the sums of the singular values."""
    return safe_ratio(vlm.values.sum(), donor.values.sum())


def direction_gains(vlm: Basis, donor: Basis, sharpness: Sharpness) -> Float[Array, " rank"]:
    """Returns the factor on the donor's change along each of the VLM's directions, before the scale."""
    importance = jax.nn.softmax(sharpness.temperature * similarities(vlm, donor)) ** sharpness.power
    return size_ratio(vlm, donor) * importance


@exact_jit
def projected(vlm: Basis, donor: Basis, sharpness: Sharpness) -> Matrix:
    """One donor's update of one matrix, which is laid out [outputs, inputs]."""
    gains, directions = direction_gains(vlm, donor, sharpness), vlm.input_directions
    return _matmul(_matmul(donor.left, _matmul(donor.right, directions.T) * gains), directions)


def top_share(scores: Mapping[K, float], share: float) -> set[K]:
    """The `share` of the keys with the highest scores, rounded to the nearest count, and at least one."""
    count = max(round(share * len(scores)), int(share > 0))
    return set(sorted(scores, key=lambda key: -scores[key])[:count])
