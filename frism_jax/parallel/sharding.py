"""Which array goes where, as an ordered table of rules on names. The models name no axis."""

import math
import re
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from conversion.stacks import place
from frism_jax.parallel.mesh import AXES, BATCH_AXES, AnyMesh, batch_shards

T = TypeVar("T")
Axes = tuple[str, ...]

_FSDP, _TENSOR, _BOTH = ("fsdp",), ("tensor",), ("tensor", "fsdp")
RULES: tuple[tuple[str, tuple[Axes, Axes]], ...] = (
    (r"embed/embedding$", (_BOTH, ())),
    (r"head/kernel$", ((), _BOTH)),
    (r"(o_proj|down_proj|fc2)/kernel(/left)?$", (_TENSOR, _FSDP)),
    (r"(o_proj|down_proj)/kernel/right$", (_TENSOR, _FSDP)),
    (r"kernel(/left|/right)?$", (_FSDP, _TENSOR)),
)
"""The first match names the mesh axes of an array's last two dimensions. Anything else is replicated.

An array under `layers` is a stack with one row per layer, and that axis is never split. So a stack of vectors, such
as FRISM's scales and gates, is replicated even though it stands at a kernel's path.

The vocabulary is split over every device, so that only hidden states travel when logits are formed.
"""


def _spec(name: str, shape: tuple[int, ...], mesh: AnyMesh) -> PartitionSpec:
    """An axis that does not divide its dimension tries the other one, and failing that is left out."""
    wanted = next((axes for rule, axes in RULES if re.search(rule, name)), None)
    is_stack = "layers" in name.split("/")
    if wanted is None or len(shape) - is_stack < 2:
        return PartitionSpec()
    kept: list[set[str]] = [set(), set()]
    for axis, own in [(axis, side) for side, axes in enumerate(wanted) for axis in axes if mesh.shape[axis] > 1]:
        for side in (own, 1 - own):
            if shape[side - 2] % math.prod(mesh.shape[a] for a in {axis, *kept[side]}) == 0:
                kept[side].add(axis)
                break
    return PartitionSpec(*[None] * (len(shape) - 2), *(tuple(a for a in _BOTH if a in axes) for axes in kept))


def shardings(tree: Any, mesh: AnyMesh) -> Any:
    """A sharding for each leaf."""

    def one(path: Any, leaf: Any) -> NamedSharding:
        return NamedSharding(mesh, _spec(jax.tree_util.keystr(path, simple=True, separator="/"), leaf.shape, mesh))

    return jax.tree.map_with_path(one, tree)


def shard(tree: T, mesh: Mesh) -> T:
    return jax.tree.map(place, tree, shardings(tree, mesh))


def replicated(tree: T, mesh: Mesh) -> T:
    return jax.jit(_same, out_shardings=NamedSharding(mesh, PartitionSpec()))(tree)


def _same(tree: T) -> T:
    return tree


def batch_spec(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def batch_and_heads_spec(mesh: AnyMesh, rows: int, heads: int) -> PartitionSpec:
    """For the axes [batch, heads], each where it divides."""
    return PartitionSpec(
        None if rows % batch_shards(mesh) else BATCH_AXES, None if heads % mesh.shape["tensor"] else "tensor"
    )


def shard_batch(batch: T, mesh: Mesh) -> T:
    """Splits the first axis of every leaf over the mesh. A host need only have filled in its `local_rows`."""
    for leaf in jax.tree.leaves(batch):
        _assert_rows_divide(len(leaf), mesh)
    return jax.tree.map(lambda leaf: place(leaf, batch_spec(mesh)), batch)


def _assert_rows_divide(rows: int, mesh: AnyMesh) -> None:
    assert rows % batch_shards(mesh) == 0, f"{rows} rows do not divide over {batch_shards(mesh)} devices."


def local_rows(rows: int, mesh: Mesh) -> set[int]:
    """The rows of a batch that this host's devices hold."""
    _assert_rows_divide(rows, mesh)
    spans = batch_spec(mesh).addressable_devices_indices_map((rows,)).values()
    return {row for span in spans if span for row in range(rows)[span[0]]}


def mesh_of(x: jax.Array) -> AbstractMesh | None:
    """Our mesh of several devices, if `x`, which may be traced, lies on one."""
    mesh = jax.typeof(x).sharding.mesh
    return mesh if mesh.axis_names == AXES and mesh.size > 1 and mesh.are_all_axes_auto else None


def constrain_batch_sharding(x: jax.Array) -> jax.Array:
    """Holds activations split by example, so that the compiler gathers weights and not the batch."""
    mesh = mesh_of(x)
    return jax.lax.with_sharding_constraint(x, batch_spec(mesh)) if mesh and len(x) % batch_shards(mesh) == 0 else x


def constrain_head_sharding(x: jax.Array) -> jax.Array:
    """Holds the keys or values of all layers split by example and by head."""
    if not (mesh := mesh_of(x)):
        return x
    split = PartitionSpec(None, *batch_and_heads_spec(mesh, *x.shape[1:3]))
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, split))


def to_host(tree: T) -> T:
    """The whole arrays, in NumPy, on every host."""

    def one(x: Any) -> np.ndarray:
        is_here = not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated
        return np.asarray(x) if is_here else process_allgather(x, tiled=True)

    return jax.tree.map(one, tree)
