"""The stages of `frism train` from shapes alone."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from conversion.source import IGVLM_FOLDER, Source, scratch_folder
from frism_jax.data.conversations import read_training_examples
from frism_jax.data.episode_readers import SHOTS
from frism_jax.jobs.plan import estimates
from frism_jax.jobs.plan.stages import Stage
from frism_jax.jobs.plan.workload import ASSUMED_LENGTH, config_of, largest_view
from frism_jax.jobs.train.initial_model import InitialModel
from frism_jax.methods.igvlm.adapter import IGVLMAdapter, init_adapter_params, modulated_blocks
from frism_jax.methods.igvlm.files import StoredAdapter
from frism_jax.methods.igvlm.text_encoder import TextModel
from frism_jax.methods.lsc import contrastive
from frism_jax.models.assembly import llava_config
from frism_jax.models.family import Family, ModelConfig
from frism_jax.models.loading import choose_kernel, configure_module, identify
from frism_jax.models.placement import compute_dtype
from frism_jax.models.soft_prompt import SoftPrompt
from frism_jax.nn.matmul import stored_dtype
from frism_jax.parallel.device_memory import device_bytes, on_mesh
from frism_jax.parallel.mesh import AnyMesh, batch_shards, padded_batch_size, platform
from frism_jax.parallel.sharding import batch_spec
from frism_jax.processing.batching import EpisodeLabels, stack_answered
from frism_jax.recipes import TrainRecipe
from frism_jax.training import tuning
from frism_jax.training.batches import split_into_microbatches
from frism_jax.training.stage_loader import Sizes, StageLoader, empty_image_batch, view_shapes
from frism_jax.training.step import make_trainer

_LABEL_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class TrainingWorkload:
    """What a training recipe will run."""

    settings: TrainRecipe
    """Of the stage with the smallest batch, which the mesh must suit."""
    stages: Sequence[tuple[TrainRecipe, Sizes, int | None]]
    """Each with its largest row, and its steps if they are known."""
    family: Family
    config: ModelConfig
    guide: IGVLMAdapter | None
    length_from: str

    @property
    def rows(self) -> int:
        return self.stages[-1][0].batch_size

    @property
    def length(self) -> int:
        return self.stages[-1][1].length


def training_workload(stages: Sequence[TrainRecipe], measure: bool) -> TrainingWorkload:
    """With `measure`, the sizes come from the data, which takes the checkpoints' headers too."""
    first, least = stages[0], min(stages, key=lambda stage: stage.batch_size // stage.accumulate)
    if measure:
        here = [dataclasses.replace(stage, mesh=None, fused_attention=None) for stage in stages]
        plan = (start := InitialModel(here, set())).plan()
        courses = [StageLoader(plan, start.chat, read_training_examples(stage), stage) for stage in stages]
        sized = [(stage, own.largest, own.steps) for stage, own in zip(stages, courses, strict=True)]
        return TrainingWorkload(least, sized, plan.family, plan.config, plan.guide, "data")
    source = config_of(first.vlm) if first.vlm else Source("The new model", scratch_folder())
    if not first.vlm:
        tower, llm = config_of(first.vision_tower or ""), config_of(first.llm or "")
        llava_config(tower, llm, llm.config.get("vocab_size", 0)).save_pretrained(source.folder)
    family, config = identify(source)
    holder, guide = config_of(first.adapter) if first.adapter else source, None
    if first.adapter or IGVLM_FOLDER in holder.attached:
        guide = IGVLMAdapter({}, {}, (stored := StoredAdapter(holder)).text, stored.options)
    elif first.method == "igvlm" and config.vision:
        guide = IGVLMAdapter({}, {}, TextModel.at(config_of(first.text_encoder)), first.guide_options)
    length = first.max_length or min(ASSUMED_LENGTH, config.decoder.max_length)
    patches = largest_view(config, first, length).real.size if config.vision and config.vision.frames else 0
    views = 2 * (first.shots or SHOTS) + 1 if first.method == "lsc" else int(bool(config.vision))
    sizes = Sizes(length, min(_LABEL_TOKENS, length) if first.method == "lsc" else length // 2, views, patches)
    origin = "max_length" if first.max_length else "assumed"
    return TrainingWorkload(least, [(stage, sizes, stage.steps) for stage in stages], family, config, guide, origin)


class TuningStages:
    """As `Stages`, for training. The last is called "training"."""

    bases, kv_cache = (), 0

    def __init__(self, work: TrainingWorkload, mesh: AnyMesh, one: AnyMesh) -> None:
        self.mesh, settings = mesh, work.settings
        self.dtype = compute_dtype(settings, platform(mesh))
        self.kernel = choose_kernel(work.config, mesh, self.dtype, settings.fused_attention)
        traceable = "xla" if self.kernel == "cudnn" else self.kernel
        self.module, shapes = configure_module(work.family, work.config, self.dtype, traceable)
        self._stored = stored_dtype(self.dtype)
        self.params, self.guide = on_mesh(shapes, mesh), work.guide
        if guide := work.guide:
            own = init_adapter_params.eval_shape(
                self.module, guide.options, guide.text.module.blocks.width, jax.random.key(0)
            )
            own = jax.eval_shape(functools.partial(tuning.cast, dtype=self._stored), own)
            self.guide = on_mesh(
                guide.replace(params=own, text_params=guide.text.module.shapes(self._stored.name)), mesh
            )
        names = [*(f"stage {n}" for n in range(1, len(work.stages))), "training"]
        self._stages = {name: self._stage(*own[:2]) for name, own in zip(names, work.stages, strict=True)}
        self.steps = {name: own[2] for name, own in zip(names, work.stages, strict=True)}

    def all(self) -> dict[str, Stage]:
        return self._stages

    def _stage(self, stage: TrainRecipe, sizes: Sizes) -> Stage:
        module, mesh, guide, c = self.module, self.mesh, self.guide, self.module.config.decoder
        rows, size = padded_batch_size(stage.batch_size, mesh, stage.accumulate), self._stored.itemsize
        sights = empty_image_batch(module, self.params, guide, 1, sizes, stage.cache_tower) if sizes.views else None
        row = stack_answered([], 1, sizes.length, sizes.answer, 1, 1)._replace(sights=sights)
        vectors = np.zeros((stage.prefix + stage.postfix, c.width), np.float32)
        soft = SoftPrompt.of(vectors, stage.prefix) if len(vectors) else None
        if soft or stage.contrastive:
            sides = np.zeros((1, sizes.views), np.int32)
            row = row._replace(marks=EpisodeLabels(row.inputs.token_ids, sides, np.zeros(1, np.float32)))
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), row)
        batch, frozen = on_mesh(batch, mesh, batch_spec(mesh)), (self.params, guide)
        first = functools.partial(tuning.init_trainable, soft=soft, stage=stage, key=jax.random.key(0))
        trained = on_mesh(jax.eval_shape(first, self.params, guide and guide.params), mesh)
        optimizer = tuning.make_optimizer(stage, stage.steps or 100)
        objective = tuning.make_objective(module, stage, contrastive.combined_loss(stage))
        step = make_trainer(objective, trained, optimizer, mesh, split_into_microbatches(stage.accumulate))
        state = on_mesh((trained, jax.eval_shape(optimizer.init, trained)), mesh)
        layer, part = sum(x.size for x in jax.tree.leaves(self.params["decoder"]["layers"])), rows // stage.accumulate
        scratch = estimates.step(c, mesh, part, sizes.length, size, layer // c.depth)
        if count := tuning.ends_alone(trained, stage, batch):
            scratch += estimates.ends(c, mesh, part, sizes.length, size, count)
        # A copy in the compute dtype, its gradient, and that in float32, once more if parts are added up.
        scratch += device_bytes(trained) * (size + 2 + 2 * (stage.accumulate > 1)) // 2
        scratch += self._tower(stage, sizes, size) * sizes.views * part // batch_shards(mesh)
        # The first values stay beside the state, and the next batch is read ahead.
        buffers = device_bytes([state, trained]) + 2 * device_bytes(batch)
        return Stage(device_bytes(frozen), buffers, scratch, lambda: [step.step.trace(state, frozen, batch)])

    def _tower(self, stage: TrainRecipe, sizes: Sizes, size: int) -> int:
        """For one view: a block's activations, and the input of each block that is steered or tuned."""
        if not (tower := self.module.config.vision):
            return 0
        view = view_shapes(self.module, sizes.patches)
        patches = sizes.patches or ((tower.image_size or 0) // tower.patch_size) ** 2
        blocks = len(modulated_blocks(self.module, self.guide.options)) if self.guide else 0
        blocks += tower.depth * (stage.tower_tuning != "frozen")
        return estimates.vision(tower, view, 0) + (1 + len(tower.taps)) * blocks * patches * tower.width * size
