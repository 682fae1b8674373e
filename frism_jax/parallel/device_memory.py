"""Whether arrays will fit on this host's devices, from their shapes."""

import math
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from conversion import disk_space
from frism_jax.parallel.mesh import AnyMesh
from frism_jax.parallel.sharding import shardings


def device_bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def on_mesh(tree: Any, mesh: AnyMesh, sharding: NamedSharding | None = None) -> Any:
    placed = jax.tree.map(lambda _: sharding, tree) if sharding else shardings(tree, mesh)
    return jax.tree.map(lambda x, own: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=own), tree, placed)


def bytes_per_device(shapes: Any, mesh: Mesh) -> int:
    return device_bytes(on_mesh(shapes, mesh))


def check_devices(mesh: Mesh, each: int, what: str, fix: str) -> None:
    """`each` is in bytes. CPU devices share the host's memory."""
    device = mesh.local_devices[0]
    if device.platform == "cpu":
        disk_space.check_memory(each * len(mesh.local_devices), what, fix)
    elif "bytes_limit" in (stats := device.memory_stats() or {}):
        disk_space.require_free(each, stats["bytes_limit"] - stats.get("bytes_in_use", 0), what, "on each device", fix)
