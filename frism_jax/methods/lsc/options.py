"""The recipe keys of training on episodes, as docs/recipes.md shows them. This module imports no JAX."""

import dataclasses

from frism_jax.recipes.values import NonNegativeFloat, PositiveInt


@dataclasses.dataclass(frozen=True, kw_only=True)
class LSCOptions:
    """The weight of the contrastive loss, ways to make episodes easier or cheaper to learn from, and a control."""

    contrastive: NonNegativeFloat = 0.0
    """The weight of [the contrastive loss](vision.md#remedies)."""
    copy_query: bool = False
    """Replace each query by an example from the same side, as [an easier first stage](vision.md#drills). Captions are
    refused."""
    counterbalance: bool = False
    """Fill each batch with [groups of four](vision.md#drills) that only a comparison of the images solves. `batch_size`
    must be a multiple of 4."""
    queries: PositiveInt = 1
    """The number of drawn episodes that [share their examples](vision.md#pooled-images), which a batch then computes
    once. It is 1 or even, and must divide `batch_size`, or with `counterbalance` half of it."""
    shuffle_labels: bool = False
    """Permute the labels among the episodes. This is a control: the model can learn only the form of an answer."""
