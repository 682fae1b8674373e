"""From a recipe's `DeviceOptions` to where and how a model runs."""

from typing import NamedTuple

from jax.sharding import Mesh

from frism_jax.models.family import ModelConfig
from frism_jax.models.loading import choose_kernel
from frism_jax.parallel.mesh import Shape, all_devices, checked_shape, default_shape, make_mesh, platform
from frism_jax.recipes import DeviceOptions


class Placement(NamedTuple):
    mesh: Mesh
    dtype: str
    fused: bool | None


def mesh_shape(
    options: DeviceOptions, config: ModelConfig, devices: int, batch_size: int | None = None, parts: int = 1
) -> Shape:
    """Without a `batch_size` nothing is trained, and by default the heads are split as far as they go."""
    if options.mesh:
        return checked_shape(options.mesh, devices, batch_size, parts)
    return default_shape(devices, batch_size // parts if batch_size else 1, config.decoder.kv_heads)


def compute_dtype(options: DeviceOptions, platform: str) -> str:
    return options.compute_dtype or ("float32" if platform == "cpu" else "bfloat16")


def place(options: DeviceOptions, config: ModelConfig, batch_size: int | None = None, parts: int = 1) -> Placement:
    """Refuses what the devices cannot do. No weights are needed."""
    mesh = make_mesh(mesh_shape(options, config, len(all_devices()), batch_size, parts))
    dtype = compute_dtype(options, platform(mesh))
    choose_kernel(config, mesh, dtype, options.fused_attention)
    return Placement(mesh, dtype, options.fused_attention)
