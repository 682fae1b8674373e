"""The device mesh. One device is a mesh of one."""

import jax
from jax.sharding import AxisType, Mesh

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")


def make_mesh(shape: tuple[int, int, int] | None = None) -> Mesh:
    """A mesh of `shape` over `AXES`. By default all devices share both the weights and the batch."""
    return jax.make_mesh(shape or (1, jax.device_count(), 1), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def whole_batch(rows: int, mesh: Mesh) -> int:
    """The smallest batch of at least `rows` that divides over the mesh."""
    shards = mesh.shape["data"] * mesh.shape["fsdp"]
    return -(-rows // shards) * shards
