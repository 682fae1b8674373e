"""`frism plan`: whether a FRISM merge or a training fits a set of accelerators, without having them."""

import dataclasses
import os
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from conversion.errors import InputError
from conversion.workers import run_in_threads
from frism_jax import progress
from frism_jax.jobs.merge.settings import resolve_recipe, trains
from frism_jax.jobs.plan.compiler import CompiledProgram, can_compile, compile_only_devices, compile_program
from frism_jax.jobs.plan.stages import Stage, Stages
from frism_jax.jobs.plan.tuning import TrainingWorkload, TuningStages, training_workload
from frism_jax.jobs.plan.workload import Workload, workload
from frism_jax.models.placement import mesh_shape
from frism_jax.parallel.chips import Topology, parse_topology
from frism_jax.parallel.device_memory import device_bytes
from frism_jax.parallel.mesh import AXES, AnyMesh, make_mesh
from frism_jax.recipes import read_recipe
from frism_jax.recipes.training import is_training, read_stages
from frism_jax.training.flops import count_flops

USABLE, USABLE_BY_ESTIMATE = 0.9, 0.85
"""The share of a device's memory that a run may need. The rest is for the runtime and for fragmentation."""
ASSUMED_UTILISATION = 0.4
_RANKS = (4096, 3072, 2048, 1536, 1024, 768, 512, 256, 128, 64, 32, 16)


def plan(
    recipe: str | os.PathLike[str] | None = None, *, topology: str, estimate: bool = False, **keys: Any
) -> dict[str, Any]:
    """Returns what `frism plan --json` prints. No weights are read.

    Args:
        recipe: As for `merge` or `train`, whose keys `keys` are.
        topology: Such as `v5p:2x2x2`, `v6e:4x4`, `h100:8` or `80gb`.
        estimate: Work from shapes even where the TPU compiler is installed. That takes seconds, not minutes.
    """
    target, work = parse_topology(topology), _work(read_recipe(recipe), keys)
    main = _Plan(work, target, can_compile(target) and not estimate)
    rows, step, stages = main.rows(), main.compiled.get("training"), main.stages
    flops = {name: count_flops(stages.all()[name].programs()[0].jaxpr) for name in stages.steps}
    total = sum(flops[name] * (steps or 0) for name, steps in stages.steps.items())
    hours = total / (ASSUMED_UTILISATION * target.chip.flops * target.devices) / 3600
    frozen = jax.tree.leaves((stages.params, stages.bases))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(stages.params))
    whole = [device_bytes(leaf) for leaf in frozen if leaf.sharding.shard_shape(leaf.shape) == leaf.shape]
    return {
        "topology": str(target),
        "devices": target.devices,
        "mesh": dict(stages.mesh.shape),
        "compiled": all(row["compiled"] for row in rows.values()),
        "estimate": not all(row["compiled"] for row in rows.values()),
        "could_compile": can_compile(target),
        "compute_dtype": stages.dtype,
        "attention": stages.kernel or "plain",
        "rank": getattr(work.settings, "rank", None),
        "batch_size": work.rows,
        "length": work.length,
        "length_from": work.length_from,
        "fits": all(row["fits"] for row in rows.values()),
        "peak_bytes_per_device": max(row["peak_bytes"] for row in rows.values()),
        "hbm_bytes_per_device": target.chip.memory,
        "stages": rows,
        "kv_cache_bytes_per_device": stages.kv_cache,
        "parameters": parameters,
        "frozen_bytes_per_parameter": rows["training"]["frozen_bytes"] * target.devices / parameters,
        "largest_replicated_bytes": max(whole, default=0) if target.devices > 1 else None,
        "step_result_bytes": step[0].result_bytes if step else None,
        "flops_per_step": flops["training"],
        "collectives_per_step": step[0].collectives if step else None,
        "assumed_utilisation": ASSUMED_UTILISATION,
        "training_hours": None if None in stages.steps.values() else hours,
        "smallest_fitting": _smallest(main),
        "rank_that_fits": None if all(row["fits"] for row in rows.values()) else _rank_that_fits(main),
    }


def _work(recipe: dict[str, Any], keys: dict[str, Any]) -> Workload | TrainingWorkload:
    if is_training(recipe | keys):
        return training_workload(read_stages(recipe, keys), "data" in keys)
    if not trains(settings := resolve_recipe(None, recipe | keys, ())):
        raise InputError("This merge trains nothing, so there is no step to plan. frism inspect gives its costs.")
    return workload(settings)


class _Plan:
    def __init__(self, work: Any, topology: Topology, compiles: bool) -> None:
        self.work, self.topology, self.compiles = work, topology, compiles
        settings, chip = work.settings, topology.chip
        shape = mesh_shape(settings, work.config, topology.devices, settings.batch_size, settings.accumulate)
        meshes: list[AnyMesh]
        if compiles:
            devices = compile_only_devices(topology)
            meshes = [make_mesh(shape, devices), make_mesh(devices=devices[:1])]
        else:
            device = AbstractDevice(topology.name, None, chip.platform)
            meshes = [
                AbstractMesh(own, AXES, (AxisType.Auto,) * 3, abstract_device=device) for own in (shape, (1, 1, 1))
            ]
        self.stages = Stages(work, *meshes) if isinstance(work, Workload) else TuningStages(work, *meshes)
        self.compiled = self._compile() if compiles else {}
        """By stage. One that the compiler finds no room for is absent."""

    def _compile(self) -> dict[str, list[CompiledProgram]]:
        stages = {name: own for name, own in self.stages.all().items() if own.frozen <= self.topology.chip.memory}
        jobs = [(name, program.lower()) for name, stage in stages.items() for program in stage.programs()]
        jobs.sort(key=lambda job: job[0] != "training")  # It takes longest.
        found: dict[str, list[Any]] = {name: [] for name in stages}
        with progress.task("Compiling", len(jobs)) as advance:
            for name, result in run_in_threads(lambda job: [(job[0], compile_program(job[1]))], jobs, 1):
                found[name].append(result)
                advance(1)
        return {name: results for name, results in found.items() if None not in results}

    def _row(self, name: str, stage: Stage) -> dict[str, Any]:
        compiled = self.compiled.get(name)
        temporary = stage.buffers + (max(program.scratch_bytes for program in compiled) if compiled else stage.scratch)
        room = (USABLE if compiled else USABLE_BY_ESTIMATE) * self.topology.chip.memory
        return {
            "frozen_bytes": stage.frozen,
            "temporary_bytes": temporary,
            "peak_bytes": stage.frozen + temporary,
            "compiled": bool(compiled),
            "fits": bool(compiled or not self.compiles) and stage.frozen + temporary <= room,
        }

    def rows(self) -> dict[str, dict[str, Any]]:
        return {name: self._row(name, stage) for name, stage in self.stages.all().items()}

    def fits(self) -> bool:
        return all(row["fits"] for row in self.rows().values())


def _smallest(main: _Plan) -> str | None:
    """Other sizes are estimated, with their default mesh."""
    work = dataclasses.replace(main.work, settings=dataclasses.replace(main.work.settings, mesh=None))
    own = main.topology
    for size in sorted({*own.chip.slices, own.size}, key=lambda size: Topology(own.name, size).devices):
        other = Topology(own.name, size)
        if main.fits() if other == own else _Plan(work, other, False).fits():
            return str(other)
    return None


def _rank_that_fits(main: _Plan) -> int | None:
    if not isinstance(main.work, Workload):
        return None
    for rank in (rank for rank in _RANKS if rank < (main.work.settings.rank or main.work.config.decoder.width)):
        work = dataclasses.replace(main.work, settings=dataclasses.replace(main.work.settings, rank=rank))
        if _Plan(work, main.topology, False).fits():
            return rank
    return None
