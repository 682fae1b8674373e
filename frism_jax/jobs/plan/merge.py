"""Plans a merge that trains: the stages that prepare its calibration data, followed by those of its method."""

import dataclasses
import itertools
import math
from typing import Any, Protocol, cast

import jax

from conversion.errors import InputError
from conversion.source import Source, locate
from frism_jax import progress
from frism_jax.data.images import Picture
from frism_jax.evaluate.drift import kl_per_example
from frism_jax.inference import continuous_batching
from frism_jax.inference.generation import concurrent_sequences
from frism_jax.jobs.merge.examples import checked_chat, gather_examples
from frism_jax.jobs.plan.workload import ASSUMED_LENGTH, config_of, largest_view
from frism_jax.methods.recipe import MergeRecipe
from frism_jax.models.family import Family, ModelConfig
from frism_jax.models.loading import identify
from frism_jax.models.model import apply_module
from frism_jax.parallel.device_memory import abstract_on_mesh, device_bytes
from frism_jax.parallel.mesh import AnyMesh, padded_batch_size, tokens_per_batch
from frism_jax.parallel.sharding import batch_sharding
from frism_jax.planning import estimates
from frism_jax.planning.abstract_model import AbstractModel
from frism_jax.planning.stage import MethodPlan, RunPlan, Stage
from frism_jax.processing.batching import Batch

_LENGTH_MULTIPLE = 8
"""Batches are padded to a multiple of this many tokens."""


class MergePlanner(Protocol):
    """The functions of the module that a method's `planner()` returns."""

    def batch_rows(self, recipe: MergeRecipe) -> int:
        """Returns the number of sequences in a training batch."""

    def donor_answer_tokens(self, recipe: MergeRecipe) -> int:
        """Returns the longest answer that a donor may give, or 0 if no donor is asked."""

    def plan_method(
        self, recipe: MergeRecipe, model: AbstractModel, single_device: AnyMesh, length: int, answer_length: int
    ) -> MethodPlan:
        """Returns the method's stages, for sequences of `length` tokens with answers of up to `answer_length`."""


@dataclasses.dataclass(frozen=True)
class MergeWorkload:
    """What a merge recipe will run, whatever the devices."""

    settings: MergeRecipe
    planner: MergePlanner
    family: Family
    config: ModelConfig
    length: int
    """The padded length of the longest prompt with its answer."""
    length_from: str
    """Where the length comes from: "data", "max_length" or "assumed"."""
    view: Any
    """The shapes of the largest input that the vision tower is given at once."""

    @property
    def rows(self) -> int:
        """The number of sequences in a training batch."""
        return self.planner.batch_rows(self.settings)

    @property
    def answer_length(self) -> int:
        """The length of the longest answer, from the VLM or from a donor."""
        longest = max(self.settings.max_new_tokens, self.planner.donor_answer_tokens(self.settings))
        return min(self.length, longest)


def merge_workload(recipe: MergeRecipe) -> MergeWorkload:
    """Reads the VLM's config, and measures the recipe's data if it names any. No weights are read."""
    planner = cast(MergePlanner | None, recipe.merge_method.planner())
    if planner is None:
        raise InputError("This merge trains nothing, so there is no step to plan. frism inspect gives its costs.")
    # Measuring data takes the model's processor as well as its config.
    source = locate(recipe.vlm or "") if recipe.data else config_of(recipe.vlm or "")
    family, config = identify(source)

    # A model without a vision tower takes the first branch too, which refuses it with the merge's usual message.
    if recipe.data or not config.vision:
        longest, view = _measure_data(source, family, config, recipe, planner.donor_answer_tokens(recipe))
        length = min(longest, recipe.max_length or longest)
        length_from = "data"
    else:
        length = recipe.max_length or min(ASSUMED_LENGTH, config.decoder.max_length)
        length_from = "max_length" if recipe.max_length else "assumed"
        view = largest_view(config, recipe, length)
    padded_length = math.ceil(length / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
    return MergeWorkload(recipe, planner, family, config, padded_length, length_from, view)


def plan_merge(work: MergeWorkload, mesh: AnyMesh, single_device: AnyMesh) -> RunPlan:
    """Returns the merge's stages on `mesh`. `single_device` is a mesh of one such device, for unsharded programs."""
    model = AbstractModel.create(work.family, work.config, work.settings, mesh)
    forward_rows = padded_batch_size(max(1, tokens_per_batch(mesh) // work.length), mesh)
    forward_batch = model.batch(forward_rows, work.length, work.answer_length)
    slots = concurrent_sequences(work.settings.examples, work.length, mesh)
    method = work.planner.plan_method(work.settings, model, single_device, work.length, work.answer_length)
    stages = {
        "vision": _vision_stage(model, work.view, single_device),
        "generation": _generation_stage(model, work.settings, forward_batch, slots),
        "teacher": _teacher_stage(model, work.settings, forward_batch),
        **method.stages,
    }
    return RunPlan(model, stages, {"training": method.steps}, method.arrays, _kv_cache_bytes(model, slots, work.length))


def _measure_data(
    source: Source, family: Family, config: ModelConfig, recipe: MergeRecipe, donor_answer_tokens: int
) -> tuple[int, Any]:
    """Returns the length of the longest prompt with its answer, and the shapes of the vision tower's largest input."""
    examples = gather_examples(recipe)
    chat = checked_chat(source, examples.all(), needs_vision=True)
    image_processing = family.image_processing()

    pictures: dict[str, Picture] = {}
    for example in examples.all():
        pictures |= {picture.key: picture for picture in example.images}
    extra_tokens = {}  # For each image, its tokens beyond the one placeholder that the prompt already has.
    views = []
    for key in progress.track(list(pictures), "Measuring images"):
        token_ids, image_inputs = image_processing.prepare(config, chat.processor, pictures[key].open(), recipe)
        extra_tokens[key] = len(token_ids) - 1
        views.append(_shapes_of_one_view(image_processing.views(config, **image_inputs)[0].pixels))

    lengths = []
    for example in itertools.chain.from_iterable(examples.splits):
        text_tokens = len(chat.prompt_ids(example.question, len(example.images)))
        image_tokens = sum(extra_tokens[picture.key] for picture in example.images)
        lengths.append(text_tokens + image_tokens + recipe.max_new_tokens)
    largest_image_tokens = max(extra_tokens.values())
    for example in examples.donor:  # A donor's prompt is placed after one of the calibration images.
        lengths.append(len(chat.prompt_ids(example.question, 1)) + largest_image_tokens + donor_answer_tokens)
    return max(lengths), max(views, key=lambda view: jax.tree.leaves(view)[0].size)


def _shapes_of_one_view(pixels: Any) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct((1, *array.shape[1:]), array.dtype), pixels)


def _vision_stage(model: AbstractModel, view: Any, single_device: AnyMesh) -> Stage:
    """Each device encodes different images, with a whole copy of the vision tower."""
    tower_params = abstract_on_mesh(
        {name: tree for name, tree in model.params.items() if name != "decoder"}, single_device
    )
    pixels = abstract_on_mesh(view, single_device, batch_sharding(single_device))
    frozen = device_bytes(model.params)
    if model.mesh.size > 1:
        frozen += device_bytes(tower_params)
    return Stage(
        frozen=frozen,
        buffers=device_bytes(pixels),
        scratch=estimates.vision_bytes(model.module.config.tower, view, model.dtype.itemsize),
        programs=lambda: [apply_module.trace(model.module, "embed_images", tower_params, pixels)],
    )


def _generation_stage(model: AbstractModel, recipe: MergeRecipe, prefill_batch: Batch, slots: int) -> Stage:
    """The VLM, a donor or a candidate merge answers the prompts, in a decode batch of `slots` sequences."""
    config = model.decoder.config
    inputs = prefill_batch.inputs
    rows, length = inputs.token_ids.shape
    forward_bytes = estimates.forward_bytes(config, model.mesh, rows, length, model.dtype.itemsize)

    def programs() -> list[jax.stages.Traced]:
        return continuous_batching.trace_programs(config, model.params["decoder"], inputs, slots, length, model.mesh)

    return Stage(
        frozen=model.bytes_with_candidate_merge(recipe),
        buffers=2 * _kv_cache_bytes(model, slots, length) + device_bytes(inputs),  # The cache is copied when it grows.
        scratch=forward_bytes + 2 * _kv_cache_bytes(model, rows, length),
        programs=programs,
    )


def _teacher_stage(model: AbstractModel, recipe: MergeRecipe, batch: Batch) -> Stage:
    """Measuring a KL is the teacher's forward pass followed by logits, so that program stands for both."""
    config = model.decoder.config
    params = model.params["decoder"]
    rows, length = batch.inputs.token_ids.shape
    forward_bytes = estimates.forward_bytes(config, model.mesh, rows, length, model.dtype.itemsize)
    return Stage(
        frozen=model.bytes_with_candidate_merge(recipe),
        buffers=device_bytes(batch),
        scratch=forward_bytes + estimates.logits_bytes(config),
        programs=lambda: [kl_per_example.trace(model.decoder, params, params, batch)],
    )


def _kv_cache_bytes(model: AbstractModel, rows: int, length: int) -> int:
    return device_bytes(continuous_batching.cache_shapes(model.decoder.config, rows, length, model.dtype, model.mesh))
