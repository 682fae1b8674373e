"""The device mesh. One device is a mesh of one."""

import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from conversion import hosts
from conversion.errors import InputError

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 4096
_THREADS_A_DEVICE = 8

Shape = tuple[int, int, int]
AnyMesh = Mesh | AbstractMesh


def order_cpu_collectives(processes: bool = False) -> None:
    """For several CPU devices or `processes`. It takes effect only if JAX has not started.

    XLA lets a collective start while a loop's are still going on. Gloo then mixes their messages up, and within a
    process they can block all of its threads. The other scheduler orders them, through the buffers that it reuses.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    forced = re.search(r"host_platform_device_count=(\d+)", flags)
    devices = max(jax.config.values["jax_num_cpu_devices"], int(forced[1]) if forced else 1)
    if devices > 1:
        os.environ.setdefault("PJRT_NPROC", str(max(_THREADS_A_DEVICE * devices, os.cpu_count() or 1)))
    # An accelerator's library reads these flags too, and stops at one that it does not know.
    accelerated = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    on_cpu = jax.config.values["jax_platforms"] == "cpu" or not accelerated
    if on_cpu and (devices > 1 or processes) and "xla_cpu_scheduler_type" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED".strip()


def all_devices() -> list[Any]:
    order_cpu_collectives()
    if jax.process_count() != hosts.count():
        raise InputError(
            f"This is one of {jax.process_count()} hosts. Pass --distributed on all of them; "
            "from Python, call jax.distributed.initialize() first."
        )
    return jax.devices()


def make_mesh(shape: Shape | None = None, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh of `shape` over `AXES`. By default all devices share both the weights and the batch."""
    devices = devices or all_devices()[: math.prod(shape) if shape else None]
    shape = shape or (1, len(devices), 1)
    if len({getattr(device, "slice_index", 0) for device in devices}) > 1:
        # Between slices the network is slow. The first axes, which talk least, cross it.
        grid = np.array(sorted(devices, key=lambda device: (device.slice_index, device.id))).reshape(shape)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def default_shape(devices: int, rows: int, kv_heads: int) -> Shape:
    """FSDP over as many devices as the batch has rows for, and the heads split over the rest."""
    splits = [tensor for tensor in range(1, devices + 1) if devices % tensor == 0 == kv_heads % tensor]
    tensor = min(splits, key=lambda tensor: -rows % (devices // tensor))
    return 1, devices // tensor, tensor


def checked_shape(asked: Shape, devices: int, batch_size: int | None = None, parts: int = 1) -> Shape:
    """`asked` with its -1 filled in. Refuses a mesh that does not match the devices or divide the batch."""
    known = math.prod(size for size in asked if size > 0)
    data, fsdp, tensor = shape = tuple(size if size > 0 else max(1, devices // known) for size in asked)
    rows = batch_size // parts if batch_size else devices
    working = [(1, devices // n, n) for n in range(1, devices + 1) if devices % n == 0 == rows % (devices // n)]
    meshes = " or ".join(f"mesh={format_mesh(shape)}" for shape in working[:3])
    if math.prod(shape) != devices:
        raise InputError(
            f"The mesh {format_mesh(shape)} (data, fsdp, tensor) has {math.prod(shape)} places, but the number of "
            f"devices is {devices}. Set {meshes}, or leave it out."
        )
    if batch_size and batch_size % (unit := data * fsdp * parts):
        near = sorted({max(unit, batch_size // unit * unit), -(-batch_size // unit) * unit})
        raise InputError(
            f"batch_size {batch_size}{f', in {parts} parts,' * (parts > 1)} does not divide over the "
            f"{data * fsdp} devices that share it in the mesh {format_mesh(shape)}. "
            f"Set batch_size to {' or '.join(map(str, near))}, or set {meshes}."
        )
    return data, fsdp, tensor


def format_mesh(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def platform(mesh: AnyMesh) -> str:
    device = mesh.devices.flat[0] if isinstance(mesh, Mesh) else mesh.abstract_device
    return device.platform if device else "cpu"


def batch_shards(mesh: AnyMesh) -> int:
    return mesh.shape["data"] * mesh.shape["fsdp"]


def padded_batch_size(rows: int, mesh: AnyMesh, parts: int = 1) -> int:
    """The smallest batch of at least `rows` whose `parts` each divide over the mesh."""
    unit = batch_shards(mesh) * parts
    return -(-rows // unit) * unit


def tokens_per_batch(mesh: AnyMesh) -> int:
    """How many tokens a pass without gradients takes."""
    return batch_shards(mesh) * (_CPU_TOKENS if platform(mesh) == "cpu" else _ACCELERATOR_TOKENS)
