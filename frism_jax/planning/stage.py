"""A run, described by its stages: what each keeps on a device, and which programs it executes there."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from frism_jax.planning.abstract_model import AbstractModel


@dataclasses.dataclass(frozen=True)
class Stage:
    """One phase of a run. Its sizes are in bytes, on the fullest device."""

    frozen: int
    """The weights, and the other arrays that stay unchanged throughout the stage."""
    buffers: int
    """Batches, KV caches, optimizer state and the like, whose sizes follow exactly from their shapes."""
    scratch: int
    """An estimate of what the programs need while they run. A compiler's figure replaces it where there is one."""
    programs: Callable[[], Sequence[jax.stages.Traced]]
    """Traces the programs that the real run executes. Tracing is slow, so it is done only on demand."""


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """The stages of a merge or of a training run, on one mesh."""

    model: AbstractModel
    stages: Mapping[str, Stage]
    """By name, in the order in which they run. The last one that trains must be named "training"."""
    steps: Mapping[str, int | None]
    """For each stage that trains, its number of steps, or None if that depends on data that was not read."""
    method_arrays: Any = ()
    """A tree with the shapes of the arrays that the method keeps frozen beside the model's parameters."""
    kv_cache_bytes: int = 0
    """The size per device of the KV cache, if the run generates."""


@dataclasses.dataclass(frozen=True)
class MethodPlan:
    """A merge method's part of a `RunPlan`, which follows the stages that prepare the calibration data."""

    stages: Mapping[str, Stage]
    """By name, in the order in which they run. One must be named "training"."""
    steps: int
    """The number of training steps."""
    arrays: Any
    """A tree with the shapes of the arrays that the method keeps frozen beside the model's parameters."""
