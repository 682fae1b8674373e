"""What `frism plan` needs to know of `frism train`: each stage's memory and its traced step, from shapes alone."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from conversion.names import Tree
from conversion.source import Source, scratch_folder
from frism_jax.jobs.plan.workload import ASSUMED_LENGTH, config_of, largest_view
from frism_jax.jobs.train.initial_model import InitialModel, choose_image_pipeline
from frism_jax.methods.training_methods import load_training_method
from frism_jax.models.assembly import llava_config
from frism_jax.models.family import Family, ModelConfig
from frism_jax.models.loading import identify
from frism_jax.models.soft_prompt import SoftPrompt
from frism_jax.parallel.device_memory import abstract_on_mesh, device_bytes
from frism_jax.parallel.mesh import AnyMesh, batch_shards, padded_batch_size
from frism_jax.parallel.sharding import batch_sharding
from frism_jax.planning import estimates
from frism_jax.planning.abstract_model import AbstractModel
from frism_jax.planning.exchange import loading_stage, total_bytes
from frism_jax.planning.stage import RunPlan, Stage
from frism_jax.planning.training import layer_parameters, training_stage
from frism_jax.planning.work import HostMemory, Work
from frism_jax.processing.batching import Batch, EpisodeLabels
from frism_jax.recipes.training import TrainRecipe
from frism_jax.training import tuning
from frism_jax.training.batches import split_into_microbatches
from frism_jax.training.image_loader import RowSizes, empty_image_batch, view_shapes
from frism_jax.training.image_pipeline import ImagePipeline
from frism_jax.training.method import TrainingMethod
from frism_jax.training.stage_loader import StageLoader, stack_tokens
from frism_jax.training.step import make_trainer

_FLOAT32_BYTES = 4
_STORED_BYTES_PER_PARAMETER = 2
_PLACEHOLDER_STEPS = 100
"""The schedule needs a number of steps, which changes no shape."""


class PlannedStage(NamedTuple):
    """A stage's recipe, the sizes of its largest row, and its number of steps if that is known."""

    recipe: TrainRecipe
    sizes: RowSizes
    steps: int | None


@dataclasses.dataclass(frozen=True)
class TrainingWorkload:
    """What a training recipe will run.

    Attributes:
        settings: The stage with the smallest microbatch, which the mesh must suit.
        length_from: Where the rows' length comes from: "data", "max_length" or "assumed".
    """

    settings: TrainRecipe
    stages: Sequence[PlannedStage]
    family: Family
    config: ModelConfig
    pipeline: ImagePipeline
    length_from: str

    @property
    def rows(self) -> int:
        """The last stage's batch size."""
        return self.stages[-1].recipe.batch_size

    @property
    def microbatches(self) -> int:
        """The number of parts in which the last stage takes a batch."""
        return self.stages[-1].recipe.accumulate

    @property
    def length(self) -> int:
        """The tokens in the last stage's longest row."""
        return self.stages[-1].sizes.length


def training_workload(stages: Sequence[TrainRecipe], measure: bool) -> TrainingWorkload:
    """Returns the workload of these stages. With `measure`, sizes come from the data, and otherwise from configs."""
    return _measured_workload(stages) if measure else _assumed_workload(stages)


def _smallest_microbatch(stages: Sequence[TrainRecipe]) -> TrainRecipe:
    return min(stages, key=lambda stage: stage.microbatch_size)


def _measured_workload(stages: Sequence[TrainRecipe]) -> TrainingWorkload:
    """Reads the data and the checkpoints' headers, as a training does before it loads any weights."""
    # The recipe's mesh and kernel are meant for the planned devices, not for this machine's.
    local_stages = [dataclasses.replace(stage, mesh=None, fused_attention=None) for stage in stages]
    initial = InitialModel(local_stages, given_keys=set())
    unloaded = initial.open_unloaded()
    method = load_training_method(stages[0].method)
    planned = []
    for stage in stages:
        examples = method.read_examples(stage)
        loader = StageLoader(unloaded, initial.chat, examples, stage, method.batching(stage), initial.pipeline)
        planned.append(PlannedStage(stage, loader.largest, loader.steps))
    settings = _smallest_microbatch(stages)
    return TrainingWorkload(settings, planned, unloaded.family, unloaded.config, initial.pipeline, "data")


def _assumed_workload(stages: Sequence[TrainRecipe]) -> TrainingWorkload:
    """Reads only configs, and gives every stage the rows that the method assumes, with one view per image."""
    first = stages[0]
    source = _config_source(first)
    family, config = identify(source)
    length = first.max_length or min(ASSUMED_LENGTH, config.decoder.max_length)
    example = load_training_method(first.method).assumed_example(first, length)
    if config.vision:
        pipeline = choose_image_pipeline(first, source, set(), config_of)
        patches = largest_view(config, first, length).visible.size if config.vision.frames else 0
        sizes = RowSizes(length, example.answer_length, example.images, patches)
    else:
        pipeline = ImagePipeline()
        sizes = RowSizes(length, example.answer_length, views=0, patches=0)
    planned = [PlannedStage(stage, sizes, stage.steps) for stage in stages]
    length_from = "max_length" if first.max_length else "assumed"
    return TrainingWorkload(_smallest_microbatch(stages), planned, family, config, pipeline, length_from)


def _config_source(stage: TrainRecipe) -> Source:
    """Returns a folder with the config of the VLM, or of the LLaVA that joins the recipe's tower and language model."""
    if stage.vlm:
        return config_of(stage.vlm)
    source = Source("The new model", scratch_folder())
    tower = config_of(stage.vision_tower or "")
    llm = config_of(stage.llm or "")
    llava_config(tower, llm, llm.config.get("vocab_size", 0)).save_pretrained(source.folder)
    return source


def plan_training(work: TrainingWorkload, mesh: AnyMesh, memory: int) -> RunPlan:
    """Returns the training's stages on `mesh`. The recipe's are called "stage 1" and so on, and its last "training"."""
    model = AbstractModel.create(work.family, work.config, work.settings, mesh, memory)
    planner = _StagePlanner(model, load_training_method(work.settings.method), work.pipeline)
    names = [*(f"stage {number}" for number in range(1, len(work.stages))), "training"]
    planned = dict(zip(names, work.stages, strict=True))
    stages = {"loading": loading_stage(model)}
    stages |= {name: planner.plan(stage.recipe, stage.sizes, stage.steps) for name, stage in planned.items()}
    stages["export"] = planner.export(work.stages[-1].recipe)
    return RunPlan(model, stages, _STORED_BYTES_PER_PARAMETER * model.parameter_count)


class _StagePlanner:
    """Works out the memory and the step of any stage of one training."""

    def __init__(self, model: AbstractModel, method: TrainingMethod, pipeline: ImagePipeline) -> None:
        self._model = model
        self._module = model.module
        self._params = model.params
        self._mesh = model.mesh
        self._itemsize = model.dtype.itemsize
        self._method = method
        self._pipeline = pipeline
        adapter, self._adapter_params = pipeline.adapter_shapes(model.module, model.dtype)
        self._adapter = abstract_on_mesh(adapter, model.mesh)

    def plan(self, stage: TrainRecipe, sizes: RowSizes, steps: int | None) -> Stage:
        """Builds the step that `frism train` would run, on shapes, and adds up the memory that it needs."""
        batch = self._batch_shapes(stage, sizes)
        trainable = self._trainable_shapes(stage)
        frozen = (self._params, self._adapter)
        optimizer = tuning.make_optimizer(stage, stage.steps or _PLACEHOLDER_STEPS)
        objective = tuning.make_objective(self._module, stage, self._pipeline, self._method.loss(stage))
        trainer = make_trainer(objective, trainable, optimizer, self._mesh, split_into_microbatches(stage.accumulate))
        state = abstract_on_mesh((trainable, jax.eval_shape(optimizer.init, trainable)), self._mesh)
        planned = training_stage(
            self._model,
            trainer,
            state,
            frozen,
            batch,
            steps=steps,
            microbatches=stage.accumulate,
            resident_bytes=device_bytes(frozen),
            scratch=self._scratch_bytes(stage, sizes, trainable, batch),
        )
        # Each example is taken to be seen once. Its images are opened then, and with `cache_tower` encoded and stored.
        cached_bytes = total_bytes(batch.images) if stage.caches_images else 0
        images = stage.batch_size * min(1, sizes.views)
        per_step = Work(images=images, cache_written_bytes=cached_bytes, cache_read_bytes=cached_bytes)
        return planned.with_work(per_step * (steps or 0))

    def export(self, stage: TrainRecipe) -> Stage:
        """Sizes the writing of the adapter, or of the model, whose untrained tensors are copied from its checkpoint."""
        trained_bytes = total_bytes(self._trainable_shapes(stage))
        if stage.as_adapter:
            work = Work(output_bytes=trained_bytes)
        else:
            bytes_per_parameter = _FLOAT32_BYTES if stage.out_dtype == "float32" else _STORED_BYTES_PER_PARAMETER
            work = Work(
                input_bytes=_STORED_BYTES_PER_PARAMETER * self._model.parameter_count,
                output_bytes=bytes_per_parameter * self._model.parameter_count + total_bytes(self._adapter),
            )
        frozen = device_bytes((self._params, self._adapter))
        buffers = device_bytes(self._trainable_shapes(stage))
        return Stage(frozen, buffers, 0, list, host=HostMemory(per_device=buffers), work=work)

    def _batch_shapes(self, stage: TrainRecipe, sizes: RowSizes) -> Batch:
        """Returns the shapes of the stage's largest batch. Only one row of it is ever allocated."""
        row = stack_tokens([], 1, sizes)
        if sizes.views:
            images = empty_image_batch(self._module, self._params, self._pipeline, 1, sizes, stage.caches_images)
            row = row._replace(images=images)
        if stage.prefix or stage.postfix or self._method.batching(stage).with_episode_labels:
            sides = np.zeros((1, sizes.views), np.int32)
            row = row._replace(episodes=EpisodeLabels(row.inputs.token_ids, sides, np.zeros(1, np.float32)))
        rows = padded_batch_size(stage.batch_size, self._mesh, stage.accumulate)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), row)
        return abstract_on_mesh(batch, self._mesh, batch_sharding(self._mesh))

    def _trainable_shapes(self, stage: TrainRecipe) -> Tree:
        vectors = np.zeros((stage.prefix + stage.postfix, self._module.config.decoder.width), np.float32)
        soft_prompt = SoftPrompt.from_vectors(vectors, stage.prefix) if len(vectors) else None
        adapter_params = self._adapter_params if self._method.trains_image_pipeline else None
        init = functools.partial(tuning.init_trainable, soft=soft_prompt, stage=stage, rng=jax.random.key(0))
        return abstract_on_mesh(jax.eval_shape(init, self._params, adapter_params), self._mesh)

    def _scratch_bytes(self, stage: TrainRecipe, sizes: RowSizes, trainable: Tree, batch: Batch) -> int:
        """Estimates what one device holds during a step, beyond the step's inputs and outputs."""
        config = self._module.config.decoder
        rows = padded_batch_size(stage.batch_size, self._mesh, stage.accumulate) // stage.accumulate
        decoder = estimates.training_step_bytes(
            config, self._mesh, rows, sizes.length, self._itemsize, layer_parameters(self._model)
        )
        suffix_length = tuning.differentiated_suffix(trainable, stage, batch)
        if suffix_length:
            decoder += estimates.suffix_bytes(config, self._mesh, rows, sizes.length, self._itemsize, suffix_length)

        # A trainable parameter has a copy and a gradient in the compute dtype, that gradient in float32, and under
        # gradient accumulation also a running sum in float32.
        float32_gradients = 2 if stage.accumulate > 1 else 1
        bytes_per_parameter = 2 * self._itemsize + float32_gradients * _FLOAT32_BYTES
        gradients = device_bytes(trainable) * bytes_per_parameter // _FLOAT32_BYTES

        tower = self._tower_bytes_per_view(stage, sizes) * sizes.views * rows // batch_shards(self._mesh)
        return decoder + gradients + tower

    def _tower_bytes_per_view(self, stage: TrainRecipe, sizes: RowSizes) -> int:
        """Estimates one block's activations, plus the saved input of each block that a gradient passes through."""
        tower = self._module.config.vision
        if not tower:
            return 0
        blocks = self._pipeline.differentiated_blocks(self._module)
        if stage.tower_tuning != "frozen":
            blocks += tower.depth
        patches = sizes.patches or ((tower.image_size or 0) // tower.patch_size) ** 2
        arrays_per_block = 1 + len(tower.taps)  # The earlier hidden states that the projector reads are carried along.
        saved_inputs = arrays_per_block * blocks * patches * tower.width * self._itemsize
        # All views share one copy of a block's weights, so an itemsize of 0 leaves the weights out.
        activations = estimates.vision_bytes(tower, view_shapes(self._module, sizes.patches), itemsize=0)
        return activations + saved_inputs
