"""Which array goes where, as an ordered table of rules on names. The models know nothing of it."""

import re
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from frism_jax.parallel.mesh import BATCH_AXES

T = TypeVar("T")

RULES: tuple[tuple[str, tuple[str | None, ...]], ...] = (
    (r"(o_proj|down_proj|fc2)/kernel$", ("tensor", "fsdp")),
    (r"kernel$", ("fsdp", "tensor")),
    (r"kernel/(left|right)$", ("fsdp", "tensor")),
    (r"embedding$", ("tensor", "fsdp")),
)
"""The first match names the mesh axes of an array's last dimensions. Anything else is replicated."""


def shardings(tree: Any, mesh: Mesh) -> Any:
    """A sharding for each leaf. A dimension that does not divide over its axis is replicated."""

    def place(path: Any, leaf: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        axes = next((axes for rule, axes in RULES if re.search(rule, name) and len(axes) <= leaf.ndim), ())
        padded = (None,) * (leaf.ndim - len(axes)) + axes
        kept = [a if a and size % mesh.shape[a] == 0 else None for a, size in zip(padded, leaf.shape, strict=True)]
        return NamedSharding(mesh, PartitionSpec(*kept))

    return jax.tree.map_with_path(place, tree)


def shard(tree: T, mesh: Mesh) -> T:
    return jax.device_put(tree, shardings(tree, mesh))


def shard_batch(batch: T, mesh: Mesh) -> T:
    """Splits the first axis of every leaf over the mesh."""
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec(BATCH_AXES)))
