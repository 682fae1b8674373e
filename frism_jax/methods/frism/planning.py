"""FRISM's part of `frism plan`: the stages from the decomposition of the deltas to the export, from shapes alone.

The module implements `frism_jax.jobs.plan.merge.MergePlanner`.
"""

import functools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from conversion.layout import Slot
from conversion.stacks import reshard_stack
from frism_jax.merging import spectra
from frism_jax.merging.deltas import projections
from frism_jax.merging.selection import select
from frism_jax.methods.frism import gates, objective
from frism_jax.methods.frism.options import FrismOptions
from frism_jax.methods.frism.training import project_compiled
from frism_jax.methods.recipe import MergeRecipe
from frism_jax.models.decoder import PROJECTIONS
from frism_jax.parallel.device_memory import abstract_on_mesh, device_bytes
from frism_jax.parallel.mesh import AnyMesh, padded_batch_size
from frism_jax.planning import estimates
from frism_jax.planning.abstract_model import AbstractModel
from frism_jax.planning.stage import MethodPlan, Stage
from frism_jax.training.batches import split_into_microbatches
from frism_jax.training.step import make_trainer

_COMPILED_FOR = "tpu"
"""Programs are traced only to be compiled, and only the TPU's compiler works without the hardware."""


def batch_rows(recipe: MergeRecipe) -> int:
    """Returns the number of sequences in a training batch. Donor prompts double it: one per calibration example."""
    options = _options(recipe)
    return 2 * options.batch_size if options.donor_prompts else options.batch_size


def donor_answer_tokens(recipe: MergeRecipe) -> int:
    """Returns the longest answer that a donor may give to a donor prompt, or 0 if there are no such prompts."""
    options = _options(recipe)
    return options.donor_max_new_tokens if options.donor_prompts else 0


def plan_method(
    recipe: MergeRecipe, model: AbstractModel, single_device: AnyMesh, length: int, answer_length: int
) -> MethodPlan:
    """Returns FRISM's stages, for sequences of `length` tokens of which up to `answer_length` are the answer."""
    planner = _StagePlanner(recipe, model, single_device)
    stages = {
        "decomposition": planner.decomposition(),
        "basis": planner.basis(),
        "training": planner.training(length, answer_length),
        "export": planner.export(),
    }
    return MethodPlan(stages, _options(recipe).steps, planner.svd_factors)


def _options(recipe: MergeRecipe) -> FrismOptions:
    return cast(FrismOptions, recipe.merge_method)


def _selected_projections(recipe: MergeRecipe, depth: int) -> list[str]:
    """Returns the names of the projections that the recipe merges in at least one layer."""
    slots = []
    for layer in range(depth):
        slots += [Slot(f"layers.{layer}.{name}.weight", "projections", layer) for name in PROJECTIONS.values()]
    selected = select(slots, depth, recipe.modules, recipe.layers)
    return list(dict.fromkeys(slot.module for slot in selected))


class _StagePlanner:
    """Sizes each stage. Those that work on one matrix at a time are sized for the largest matrix.

    Attributes:
        svd_factors: The shapes of each selected projection's `Basis`, stacked over layers and donors.
    """

    def __init__(self, recipe: MergeRecipe, model: AbstractModel, single_device: AnyMesh) -> None:
        self._recipe = recipe
        self._options = _options(recipe)
        self._model = model
        self._single_device = single_device

        depth = model.decoder.config.depth
        names = _selected_projections(recipe, depth)
        stack_heights = dict.fromkeys(names, depth * len(recipe.donor))
        frozen_shapes = objective.frozen_shapes(model.params, stack_heights, self._options.rank)
        self.svd_factors, self._scales = abstract_on_mesh(frozen_shapes, model.mesh)

        kernels = projections(model.params)
        self._largest_stack = max((kernels[name] for name in names), key=lambda stack: stack.size)
        self._matrix_shape = self._largest_stack.shape[1:]
        self._smaller_side = min(self._matrix_shape)
        self._rank = min(self._smaller_side, self._options.rank or self._smaller_side)

    def decomposition(self) -> Stage:
        """Sizes the stage in which each device finds the singular vectors of one delta at a time."""
        delta = self._local_array(*self._matrix_shape)
        vectors = self._local_array(self._smaller_side, self._smaller_side)

        def programs() -> list[Any]:
            gram = spectra.gram_compiled.on(_COMPILED_FOR).trace(delta)
            return [
                gram,
                spectra.basis_from_eigenvectors_compiled.on(_COMPILED_FOR).trace(delta, vectors, self._options.rank),
            ]

        return Stage(
            frozen=device_bytes(self._model.params),
            buffers=device_bytes([delta, vectors]),
            # A rough allowance for copies of the delta (scaled, projected, sorted) and for the eigensolver's work.
            scratch=3 * device_bytes(delta) + 4 * device_bytes(vectors),
            programs=programs,
        )

    def basis(self) -> Stage:
        """Sizes the stage in which each device projects whole deltas onto their singular vectors.

        The devices then exchange the results, so that each holds its shard of every layer.
        """
        delta = self._local_array(*self._matrix_shape)
        vectors = self._local_array(self._smaller_side, self._rank)
        buffers = device_bytes([delta, vectors])
        if self._model.mesh.size > 1:
            # Until the exchange, a device holds the unsharded factors of its layers twice: as separate arrays, and
            # stacked into one.
            buffers += 2 * max(map(self._unsharded_factor_bytes, projections(self.svd_factors).values()))
        return Stage(
            frozen=device_bytes([self._model.params, self.svd_factors]),
            buffers=buffers,
            # A rough allowance for the transposed delta, its projection, and a copy of the vectors.
            scratch=2 * device_bytes(delta) + device_bytes(vectors),
            programs=lambda: [project_compiled.on(_COMPILED_FOR).trace(delta, vectors)],
        )

    def training(self, length: int, answer_length: int) -> Stage:
        """Sizes the training of the gates, from the same step function that the real run compiles."""
        options = self._options
        model = self._model
        config = model.decoder.config
        rows = padded_batch_size(batch_rows(self._recipe), model.mesh, options.accumulate)
        batch = model.batch(rows, length, answer_length)

        gate = objective.GATINGS[options.gating]
        loss = objective.built_in_loss(options, self._recipe.kl_budget, answer_length)
        gate_params = jax.eval_shape(functools.partial(objective.init_gates, gate), self.svd_factors)
        optimizer = objective.make_optimizer(options.learning_rate)
        trainer = make_trainer(
            objective.make_objective(model.decoder, gate, loss),
            gate_params,
            optimizer,
            model.mesh,
            split_into_microbatches(options.accumulate),
        )
        state = abstract_on_mesh((gate_params, jax.eval_shape(optimizer.init, gate_params)), model.mesh)
        frozen = (model.params["decoder"], self.svd_factors, self._scales)

        stacks = jax.tree.leaves((model.params["decoder"]["layers"], self.svd_factors))
        layer_parameters = sum(stack.size for stack in stacks) // config.depth
        microbatch_rows = rows // options.accumulate
        return Stage(
            frozen=device_bytes([model.params, self.svd_factors]),
            buffers=device_bytes(state) + 2 * device_bytes(batch),  # The next batch is read ahead.
            scratch=estimates.training_step_bytes(
                config, model.mesh, microbatch_rows, length, model.dtype.itemsize, layer_parameters
            ),
            programs=lambda: [trainer.step.trace(state, frozen, batch)],
        )

    def export(self) -> Stage:
        """Sizes the stage in which each device merges one matrix at a time.

        The merged matrices are then sharded like the VLM's, so that the merged model can be run to measure its KL.
        """
        mesh = self._model.mesh
        depth = self._largest_stack.shape[0]
        delta = self._local_array(*self._matrix_shape[::-1])  # Checkpoints store [outputs, inputs].
        vectors = self._local_array(self._smaller_side, self._rank)
        merged_stack = jax.ShapeDtypeStruct(
            (math.ceil(depth / mesh.size) * mesh.size, *self._matrix_shape),
            self._model.dtype,
            sharding=NamedSharding(mesh, PartitionSpec(mesh.axis_names)),
        )

        def programs() -> list[Any]:
            traced = [
                gates.gated.on(_COMPILED_FOR).trace(delta, vectors, self._local_array(self._rank), self._local_array())
            ]
            if mesh.size > 1:
                traced.append(reshard_stack(depth, self._largest_stack.sharding).trace(merged_stack))
            return traced

        matrices = 3 + 2 * len(self._recipe.donor)  # The weight, the update and their sum, and each donor and base.
        buffers = matrices * device_bytes(delta) + device_bytes(vectors)
        if mesh.size > 1:
            buffers += device_bytes(merged_stack)
        return Stage(
            frozen=self._model.bytes_with_candidate_merge(self._recipe),
            buffers=buffers,
            # A rough allowance for the transposed delta, its projection, and the gated product.
            scratch=3 * device_bytes(delta),
            programs=programs,
        )

    def _local_array(self, *shape: int) -> Any:
        """Returns the shape of a float32 array that lies whole on one device."""
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(self._single_device, PartitionSpec()))

    def _unsharded_factor_bytes(self, basis: spectra.Basis) -> int:
        """Returns the size of the factors that one device computes, of a stack that is divided among the devices."""
        matrices = basis.left.shape[0]
        entries_per_matrix = (basis.left.size + basis.right.size) // matrices
        return math.ceil(matrices / self._model.mesh.size) * entries_per_matrix * self._model.dtype.itemsize
