"""Each stage of a FRISM merge from shapes alone: what stays on a device, and the real programs that run beside it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from conversion.layout import Slot
from conversion.stacks import trade
from frism_jax.evaluate.drift import kl_per_example
from frism_jax.inference import continuous_batching, generation
from frism_jax.jobs.plan import estimates
from frism_jax.jobs.plan.workload import Workload
from frism_jax.merging import spectra
from frism_jax.merging.deltas import projections
from frism_jax.merging.selection import select
from frism_jax.methods.frism import gates
from frism_jax.methods.frism import objective as frism
from frism_jax.methods.frism.training import built_in_loss, project_compiled
from frism_jax.models.decoder import PROJECTIONS, Decoder
from frism_jax.models.loading import choose_kernel, configure_module
from frism_jax.models.model import apply_module
from frism_jax.models.placement import compute_dtype
from frism_jax.nn.matmul import stored_dtype
from frism_jax.parallel.device_memory import device_bytes, on_mesh
from frism_jax.parallel.mesh import AnyMesh, padded_batch_size, platform, tokens_per_batch
from frism_jax.parallel.sharding import batch_spec
from frism_jax.processing.batching import Batch, stack_answered
from frism_jax.training.batches import split_into_microbatches
from frism_jax.training.step import make_trainer


@dataclasses.dataclass(frozen=True)
class Stage:
    """Bytes are those of the fullest device."""

    frozen: int
    buffers: int
    """Batches, caches and the like, whose sizes follow from their shapes."""
    scratch: int
    """An estimate of what the programs need while they run. The compiler knows better."""
    programs: Callable[[], list[Any]]


class Stages:
    """`mesh` is the whole run's, and `one` that of a single device."""

    def __init__(self, work: Workload, mesh: AnyMesh, one: AnyMesh) -> None:
        self.work, self.mesh, self._one = work, mesh, one
        settings = work.settings
        self.dtype = compute_dtype(settings, platform(mesh))
        self.kernel = choose_kernel(work.config, mesh, self.dtype, settings.fused_attention)
        traceable = "xla" if self.kernel == "cudnn" else self.kernel  # cuDNN must be installed even to be traced.
        self._module, shapes = configure_module(work.family, work.config, self.dtype, traceable)
        self._config, self._stored = self._module.config.decoder, stored_dtype(self.dtype)
        self._size = self._stored.itemsize
        self._decoder = Decoder(self._config)
        self.params = on_mesh(shapes, mesh)
        depth = self._config.depth
        slots = [
            Slot(f"layers.{n}.{name}.weight", "projections", n) for n in range(depth) for name in PROJECTIONS.values()
        ]
        chosen = select(slots, depth, settings.modules, settings.layers)
        rows = dict.fromkeys((slot.module for slot in chosen), depth * len(settings.donor))
        self.bases, self._scales = on_mesh(frism.frozen_shapes(shapes, rows, settings.rank), mesh)
        self._largest = max((projections(self.params)[name] for name in rows), key=lambda kernel: kernel.size)
        self._weights = device_bytes(self.params)
        retyped = settings.out_dtype or settings.adapter_rank  # Then the tower is read again too.
        self._with_copy = self._weights + device_bytes(self.params if retyped else self.params["decoder"])
        """A candidate merge, or the donor, stands beside the VLM."""
        self.kv_cache, self.steps = 0, dict[str, int | None](training=settings.steps)

    def all(self) -> dict[str, Stage]:
        names = ("vision", "generation", "teacher", "decomposition", "basis", "training", "export")
        return {name: getattr(self, name) for name in names}

    def _batch(self, rows: int) -> Batch:
        c, work = self._config, self.work
        row = stack_answered([], 1, work.length, work.answer_length, c.width, c.feature_width)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), row)
        return on_mesh(shapes, self.mesh, batch_spec(self.mesh))

    def _forward(self) -> tuple[Batch, int]:
        rows = padded_batch_size(max(1, tokens_per_batch(self.mesh) // self.work.length), self.mesh)
        return self._batch(rows), estimates.forward(self._config, self.mesh, rows, self.work.length, self._size)

    def _matrix(self, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(self._one, PartitionSpec()))

    @functools.cached_property
    def vision(self) -> Stage:
        tower = self._module.config.vision
        assert tower
        params = on_mesh({name: part for name, part in self.params.items() if name != "decoder"}, self._one)
        pixels = on_mesh(self.work.view, self._one, batch_spec(self._one))
        return Stage(
            self._weights + device_bytes(params) * (self.mesh.size > 1),
            device_bytes(pixels),
            estimates.vision(tower, self.work.view, self._size),
            lambda: [apply_module.trace(self._module, "embed_images", params, pixels)],
        )

    @functools.cached_property
    def generation(self) -> Stage:
        (batch, scratch), c, length = self._forward(), self._config, self.work.length
        rows = generation.concurrent_sequences(self.work.settings.examples, length, self.mesh)
        held, entering = (
            continuous_batching.cache_shapes(c, n, length, self._stored, self.mesh) for n in (rows, len(batch.labels))
        )
        self.kv_cache = device_bytes(held)
        return Stage(
            self._with_copy,
            2 * self.kv_cache + device_bytes(batch.inputs),  # The cache is copied when it grows.
            scratch + 2 * device_bytes(entering),
            lambda: continuous_batching.trace_programs(
                c, self.params["decoder"], batch.inputs, rows, length, self.mesh
            ),
        )

    @functools.cached_property
    def teacher(self) -> Stage:
        """Measuring the KL takes the teacher's pass and then forms logits, so it stands for both."""
        (batch, scratch), params = self._forward(), self.params["decoder"]
        scratch += estimates.logits(self._config)
        return Stage(
            self._with_copy,
            device_bytes(batch),
            scratch,
            lambda: [kl_per_example.trace(self._decoder, params, params, batch)],
        )

    @functools.cached_property
    def decomposition(self) -> Stage:
        shape, rank = self._largest.shape[1:], self.work.settings.rank
        delta, vectors = self._matrix(*shape), self._matrix(min(shape), min(shape))
        return Stage(
            self._weights,
            device_bytes([delta, vectors]),
            3 * device_bytes(delta) + 4 * device_bytes(vectors),
            lambda: [spectra.gram.on("tpu").trace(delta), spectra.ordered.on("tpu").trace(delta, vectors, rank)],
        )

    @functools.cached_property
    def basis(self) -> Stage:
        """Each device projects whole layers' deltas, and holds them until the devices have traded parts."""
        shape, devices = self._largest.shape[1:], self.mesh.size
        delta, vectors = (
            self._matrix(*shape),
            self._matrix(min(shape), min(*shape, self.work.settings.rank or shape[0])),
        )
        stacks = projections(self.bases).values()
        staged = max(-(-len(own.left) // devices) * (own.left.size + own.right.size) // len(own.left) for own in stacks)
        return Stage(
            self._weights + device_bytes(self.bases),
            device_bytes([delta, vectors]) + 2 * staged * self._size * (devices > 1),
            2 * device_bytes(delta) + device_bytes(vectors),
            lambda: [project_compiled.on("tpu").trace(delta, vectors)],
        )

    @functools.cached_property
    def training(self) -> Stage:
        settings, c, mesh = self.work.settings, self._config, self.mesh
        rows, gate = padded_batch_size(self.work.rows, mesh, settings.accumulate), frism.GATINGS[settings.gating]
        batch, frozen = self._batch(rows), (self.params["decoder"], self.bases, self._scales)
        objective = frism.make_objective(self._decoder, gate, built_in_loss(settings, self.work.answer_length))
        params = jax.eval_shape(functools.partial(frism.init_gates, gate), self.bases)
        optimizer = frism.make_optimizer(settings.learning_rate)
        step = make_trainer(objective, params, optimizer, mesh, split_into_microbatches(settings.accumulate)).step
        state = on_mesh((params, jax.eval_shape(optimizer.init, params)), mesh)
        layer = sum(x.size for x in jax.tree.leaves((self.params["decoder"]["layers"], self.bases))) // c.depth
        return Stage(
            self._weights + device_bytes(self.bases),
            device_bytes(state) + 2 * device_bytes(batch),  # The next batch is read ahead.
            estimates.step(c, mesh, rows // settings.accumulate, self.work.length, self._size, layer),
            lambda: [step.trace(state, frozen, batch)],
        )

    @functools.cached_property
    def export(self) -> Stage:
        """One matrix is merged on each device, and the stack of them is then put in its shards to be measured."""
        (depth, *shape), mesh, settings = self._largest.shape, self.mesh, self.work.settings
        rank = min(*shape, settings.rank or shape[0])
        delta, vectors = self._matrix(*shape[::-1]), self._matrix(min(shape), rank)
        by_layer = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        stack = jax.ShapeDtypeStruct((-(-depth // mesh.size) * mesh.size, *shape), self._stored, sharding=by_layer)

        def programs() -> list[Any]:
            merging = gates.gated.on("tpu").trace(delta, vectors, self._matrix(rank), self._matrix())
            return [merging, *([trade(depth, self._largest.sharding).trace(stack)] if mesh.size > 1 else [])]

        operands = (3 + 2 * len(settings.donor)) * device_bytes(delta) + device_bytes(vectors)
        return Stage(
            self._with_copy, operands + device_bytes(stack) * (mesh.size > 1), 3 * device_bytes(delta), programs
        )
