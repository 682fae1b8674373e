"""Deltas between parameter trees."""

from collections.abc import Mapping

import jax.numpy as jnp

from conversion.errors import InputError
from conversion.names import Tree
from frism_jax.models.decoder import PROJECTIONS


def in_projections(leaves: Tree) -> Tree:
    """Puts a value for each projection, such as `{"q_proj": x}`, at its kernel's place in a parameter tree."""
    return {"decoder": {"layers": {name: {"kernel": leaf} for name, leaf in leaves.items()}}}


def projections(tree: Tree) -> Tree:
    """The inverse of `in_projections`."""
    return {name: leaves["kernel"] for name, leaves in tree["decoder"]["layers"].items() if name in PROJECTIONS}


def delta(donor: Tree, base: Tree) -> Tree:
    """`donor - base` in float32 for the seven projections of each decoder block.

    The result is a subtree of a model's parameters, with leaves of shape [layers, inputs, outputs].
    """
    if not isinstance(donor, Mapping) or not isinstance(base, Mapping):
        raise InputError("delta takes parameter trees. Pass donor.params and base.params.")
    new, old = projections(donor), projections(base)
    for name in PROJECTIONS:
        if new[name].shape != old[name].shape:
            raise InputError(f"{name} is {new[name].shape} in the donor and {old[name].shape} in the base.")
    return in_projections({name: jnp.subtract(new[name].astype(jnp.float32), old[name]) for name in PROJECTIONS})
