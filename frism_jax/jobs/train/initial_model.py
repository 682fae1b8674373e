"""The model that a training starts from. It is checked from its configs, then from its headers, and only then read."""

from collections.abc import Callable, Sequence, Set

import jax

from conversion import hosts
from conversion.checkpoint import Checkpoint
from conversion.errors import InputError
from conversion.filenames import FUSION_FOLDER
from conversion.names import Tree
from conversion.source import Source, locate
from frism_jax.cache import digest
from frism_jax.data.example import Example
from frism_jax.methods.loading import load_model
from frism_jax.methods.training_methods import TRAINING_METHODS, load_training_method
from frism_jax.models.assembly import AssembledCheckpoint, assembled_source
from frism_jax.models.family import ModelConfig
from frism_jax.models.loading import identify, model_without_weights
from frism_jax.models.model import Model
from frism_jax.models.placement import place
from frism_jax.models.soft_prompt import SoftPrompt, read_soft_prompt
from frism_jax.parallel.device_memory import bytes_per_device, check_device_memory
from frism_jax.parallel.mesh import all_devices, checked_shape
from frism_jax.processing.chat import ChatFormat
from frism_jax.recipes.training import TrainRecipe
from frism_jax.training.image_pipeline import ImagePipeline
from frism_jax.training.pooled_image_loader import PooledImagePipeline

_FLOAT32_COPIES_TO_TUNE = 3
"""A fully tuned parameter has a gradient and Adam's two moments."""


def choose_image_pipeline(
    stage: TrainRecipe, source: Source, given_keys: Set[str], locate: Callable[[str], Source]
) -> ImagePipeline:
    """Returns the pipeline that a registered method offers for this model and recipe, or else the plain one."""
    for name in TRAINING_METHODS:
        method = load_training_method(name)
        pipeline = method.image_pipeline(stage, name == stage.method, source, given_keys, locate)
        if pipeline is None:
            continue
        if stage.pool_images:
            raise InputError(f"pool_images needs a plain vision tower, and this run has that of {name}. Leave it out.")
        return pipeline
    return PooledImagePipeline() if stage.pool_images else ImagePipeline()


def _locate_on_all_hosts(name: str) -> Source:
    return hosts.run_on_all(lambda: locate(name))


class InitialModel:
    """Finds the models that a recipe names, and checks them against it. Creating it reads only configs.

    Args:
        given_keys: The recipe keys that the user has set.

    Attributes:
        sources: Each model that is read, by its recipe key.
        pipeline: How the training step turns images into features.
    """

    def __init__(self, stages: Sequence[TrainRecipe], given_keys: Set[str]) -> None:
        self._stages = stages
        self._settings = settings = stages[0]
        if settings.mesh:
            for stage in stages:
                checked_shape(settings.mesh, len(all_devices()), stage.batch_size, stage.accumulate)
        names = {"vlm": settings.vlm, "vision_tower": settings.vision_tower, "llm": settings.llm}
        self.sources = {key: _locate_on_all_hosts(name) for key, name in names.items() if name}
        if settings.vlm:
            self._source = self.sources["vlm"]
        else:
            self._source = assembled_source(self.sources["vision_tower"], self.sources["llm"])
            if not any(stage.train_projector for stage in stages):
                raise InputError("A fresh projector must be trained. Set train_projector: true.")

        family, config = identify(self._source)
        self._check_trainable(config)
        smallest = min(stages, key=lambda stage: stage.microbatch_size)  # The mesh must suit every stage.
        self._placement = place(settings, config, smallest.batch_size, smallest.accumulate)
        self.chat = ChatFormat(self._source, family, config)
        self._stored_soft_prompt = self._read_soft_prompt(config)

        self.pipeline = choose_image_pipeline(settings, self._source, given_keys, _locate_on_all_hosts)
        self.sources |= self.pipeline.sources()
        if config.vision:
            self.pipeline.check_architecture(family.module(config))

    def _check_trainable(self, config: ModelConfig) -> None:
        """Refuses a fused model, and a language model if the recipe needs a vision tower or a projector."""
        name = self._source.name
        if FUSION_FOLDER in self._source.addon_folders:
            raise InputError(f"{name} is a fused model, which cannot be trained. Train its members.")
        if config.vision:
            return
        tunes_tower = any(stage.tower_tuning != "frozen" for stage in self._stages)
        if tunes_tower or load_training_method(self._settings.method).needs_vision:
            raise InputError(f"{name} reads no images. Name a VLM, or give a vision_tower and an llm.")
        has_soft_prompt = self._settings.prefix or self._settings.postfix
        if not has_soft_prompt and any(stage.llm_tuning == "frozen" for stage in self._stages):
            raise InputError(f"{name} has no projector, so nothing would train. Set llm_tuning.")

    def _read_soft_prompt(self, config: ModelConfig) -> SoftPrompt | None:
        """Returns the soft prompt that the model already has. The recipe must give the same lengths."""
        soft_prompt = read_soft_prompt(self._source, config.decoder.width)
        if soft_prompt and soft_prompt.lengths != (self._settings.prefix, self._settings.postfix):
            prefix, postfix = soft_prompt.lengths
            raise InputError(f"{self._source.name} has a soft prompt. Set prefix: {prefix} and postfix: {postfix}.")
        return soft_prompt

    def open_unloaded(self) -> Model:
        """Returns the model with shapes in place of parameters. The weights are downloaded, but not read."""
        settings = self._settings
        if settings.vlm:
            checkpoint = Checkpoint(self._source)
        else:
            tower = Checkpoint(self.sources["vision_tower"])
            llm = Checkpoint(self.sources["llm"])
            checkpoint = AssembledCheckpoint(self._source, tower, llm, settings.seed)
        unloaded = model_without_weights(checkpoint, *self._placement)
        hosts.run_on_all(lambda: self._check_device_memory(unloaded))
        soft_prompt = self._stored_soft_prompt
        if soft_prompt is None:
            scale = unloaded.config.decoder.embedding_scale
            soft_prompt = SoftPrompt.from_random_tokens(
                checkpoint, unloaded.table, settings.prefix, settings.postfix, settings.seed, scale
            )
        return self.pipeline.attach_adapter(unloaded.replace(soft=soft_prompt))

    def _check_device_memory(self, unloaded: Model) -> None:
        """Refuses devices that cannot hold the weights and the state of a fully tuned decoder."""
        needed = bytes_per_device(unloaded.params, unloaded.mesh)
        if any(stage.llm_tuning == "full" and stage.steps != 0 for stage in self._stages):
            decoder = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, "float32"), unloaded.params["decoder"])
            needed += _FLOAT32_COPIES_TO_TUNE * bytes_per_device({"decoder": decoder}, unloaded.mesh)
        check_device_memory(
            unloaded.mesh, needed, "This training", "Use more devices, or tune less; frism plan tells what fits."
        )

    def load(self, unloaded: Model, examples: Sequence[Example]) -> tuple[Model, Tree | None]:
        """Reads the weights. Returns the model, and the float32 parameters of the image pipeline's adapter."""
        model = load_model(unloaded.checkpoint, *self._placement).replace(soft=unloaded.soft)
        return self.pipeline.load(model, examples, self._settings.seed)

    def fingerprint(self, unloaded: Model) -> str:
        """Returns a digest of all the weights that the training starts from."""
        return digest(unloaded.checkpoint_fingerprint, *self.pipeline.fingerprints())
