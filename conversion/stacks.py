"""Puts host arrays on a mesh. Of a stack of layers, each layer is made once, for one device of one host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from conversion import hosts
from conversion.workers import on_devices


def place(value: Any, sharding: NamedSharding) -> jax.Array:
    """Each host takes its own shards of `value`, so the rest of it need not be filled in."""
    if isinstance(value, jax.Array):
        return jax.device_put(value, sharding)
    value = np.asarray(value)
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def stack(make: Callable[[int], Any], like: Any, shardings: Any) -> Any:
    """The tree `like`, on `shardings`, where `make(n)` gives row n of each leaf, or None for zeros.

    The devices first hold whole layers, and then trade parts of them. Axis 0 must not be sharded.
    """
    leaves, structure = jax.tree.flatten(like)
    targets, count = jax.tree.leaves(shardings), len(leaves[0])
    mesh = targets[0].mesh
    assert all(len(leaf) == count for leaf in leaves), "Every leaf must have one row per layer."
    assert all(target.mesh == mesh for target in targets), "Every leaf must lie on the same mesh."
    by_layer, each = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), -(-count // mesh.size)
    owned: Any = by_layer.addressable_devices_indices_map((each * mesh.size,))

    def fill(device: Any) -> list[jax.Array]:
        parts = [np.zeros((each, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        for row, layer in enumerate(range(count)[owned[device][0]]):
            for part, value in zip(parts, jax.tree.leaves(make(layer)), strict=False):
                part[row] = value
        return jax.block_until_ready(jax.device_put(parts, device))

    filled = hosts.run_on_all(lambda: on_devices(fill, list(owned), list(owned)))
    stacks = []
    for leaf, target, *parts in zip(leaves, targets, *filled, strict=True):
        sharding = target if mesh.size == 1 else by_layer
        whole = jax.make_array_from_single_device_arrays((each * mesh.size, *leaf.shape[1:]), sharding, parts)
        stacks.append(whole if mesh.size == 1 else jax.block_until_ready(trade(count, target)(whole)))
    return jax.tree.unflatten(structure, stacks)


@functools.cache
def trade(count: int, target: NamedSharding) -> Any:
    """From whole layers on each device to `target`. Left to itself, XLA would gather the whole stack everywhere."""
    assert not target.spec or not target.spec[0], f"A stack cannot be split by layer, as in {target.spec}."
    mesh = target.mesh
    last_first = mesh.axis_names[::-1]
    axes = [tuple(a for a in last_first if a in (e if isinstance(e, tuple) else (e,))) for e in target.spec]
    dimension = {axis: place for place, own in enumerate(axes) for axis in own}

    def exchange(x: jax.Array) -> jax.Array:
        for axis in last_first:
            if axis in dimension:
                x = jax.lax.all_to_all(x, axis, dimension[axis], 0, tiled=True)
            else:
                x = jax.lax.all_gather(x, axis, tiled=True)
        return x[:count]

    specs: dict[str, Any] = {"in_specs": PartitionSpec(mesh.axis_names), "out_specs": PartitionSpec(*axes)}
    return jax.jit(jax.shard_map(exchange, mesh=mesh, check_vma=False, **specs), out_shardings=target)
