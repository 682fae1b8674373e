"""iGVLM as a method of `frism train`: it trains an adapter that conditions the vision tower on the question."""

import dataclasses
import functools
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from conversion.checkpoint import Checkpoint
from conversion.errors import InputError
from conversion.filenames import IGVLM_FOLDER
from conversion.names import Tree
from conversion.source import Source
from frism_jax import progress
from frism_jax.data.example import Example
from frism_jax.methods.finetune import FineTuning
from frism_jax.methods.igvlm.adapter import (
    IGVLMAdapter,
    StaticBranch,
    adapter_of,
    encode_instructions,
    project_branches,
    run_static_branch,
)
from frism_jax.methods.igvlm.files import StoredAdapter
from frism_jax.methods.igvlm.initialization import initial_adapter_params
from frism_jax.methods.igvlm.layers import CONDITIONING_LAYERS, check_options_fit, init_adapter_params, modulated_blocks
from frism_jax.methods.igvlm.options import IGVLMOptions, IGVLMSources, IGVLMStageOptions
from frism_jax.methods.igvlm.report import training_sections
from frism_jax.methods.igvlm.text_encoder import TextFeatures, TextModel, TokenizedText
from frism_jax.models.family import LanguageModel
from frism_jax.models.model import Model
from frism_jax.parallel.sharding import shard, to_host
from frism_jax.processing.chat import ChatFormat
from frism_jax.recipes.training import TrainRecipe
from frism_jax.report.page import Section
from frism_jax.training.image_pipeline import Conditioner, ImagePipeline
from frism_jax.training.tuning import cast

_MAX_CACHED_INSTRUCTIONS = 2048
"""The text encoder's outputs for this many instructions take about 400 MB of memory."""


class IGVLMTraining(FineTuning):
    """Fine-tuning that also trains an iGVLM adapter: a new one, or the one that the model or `adapter` holds."""

    needs_vision = True
    trains_image_pipeline = True

    def check_recipe(self, stage: TrainRecipe, is_selected: bool) -> None:
        """Refuses an ablation that leaves the adapter without parameters, and warns of a rate that no layer has."""
        options = stage.options(IGVLMOptions)
        if options.conditioning == "none" and options.fusion != "add":
            raise InputError(
                f"With conditioning: none and fusion: {options.fusion} the branch has nothing to train. Drop one."
            )
        trains_modulation = is_selected and options.conditioning != "none"
        if stage.options(IGVLMStageOptions).modulation_learning_rate and not trains_modulation:
            cause = "conditioning: none" if is_selected else f"method: {stage.method}"
            progress.warn(f"modulation_learning_rate has no effect, since no modulation is trained with {cause}.")

    def image_pipeline(
        self,
        stage: TrainRecipe,
        is_selected: bool,
        source: Source,
        given_keys: Set[str],
        locate: Callable[[str], Source],
    ) -> ImagePipeline | None:
        """Returns the pipeline of a stored adapter if there is one, or of a new adapter if iGVLM is selected."""
        options = stage.options(IGVLMOptions)
        names = stage.options(IGVLMSources)
        if names.adapter or IGVLM_FOLDER in source.addon_folders:
            sources = {"adapter": locate(names.adapter)} if names.adapter else {}
            holder = sources.get("adapter", source)
            stored = StoredAdapter(holder)
            _check_keys_match_stored(options, stored.options, given_keys, holder.name)
            return IGVLMPipeline(IGVLMAdapter({}, {}, stored.text, stored.options), sources, stored)
        if is_selected:
            text_encoder = locate(names.text_encoder)
            adapter = IGVLMAdapter({}, {}, TextModel.open(text_encoder), options)
            return IGVLMPipeline(adapter, {"text_encoder": text_encoder})
        unused_keys = [key for key in (*dataclasses.asdict(options), "text_encoder") if key in given_keys]
        if unused_keys:
            progress.warn(f"These keys have no effect on a fine-tuning: {', '.join(unused_keys)}.")
        return None

    def check_examples(self, examples: Sequence[Example]) -> None:
        """Refuses data that has no image at all."""
        if examples and not any(example.images for example in examples):
            raise InputError('No example has an image, so iGVLM has nothing to learn. Call the field "image".')


def _check_keys_match_stored(options: IGVLMOptions, stored: IGVLMOptions, given_keys: Set[str], holder: str) -> None:
    """Refuses a key that the user has set against the architecture of the stored adapter."""
    for key, stored_value in dataclasses.asdict(stored).items():
        if key in given_keys and getattr(options, key) != stored_value:
            raise InputError(f"The adapter in {holder} has {key}: {stored_value}. Keep that.")
    if "text_encoder" in given_keys:
        progress.warn(f"text_encoder has no effect: the adapter in {holder} comes with one.")


class IGVLMPipeline(ImagePipeline):
    """Runs the frozen tower, and beside it the branch that each row's question conditions.

    `ImagePipeline` describes the methods.

    Args:
        adapter: It supplies the options and the text encoder's files. Its arrays are not used.
        sources: The models that the recipe names for the adapter, by their keys.
        stored: The trained adapter to start from. Without one, the parameters are initialised.
    """

    def __init__(
        self, adapter: IGVLMAdapter, sources: dict[str, Source] | None = None, stored: StoredAdapter | None = None
    ) -> None:
        self._adapter = adapter
        self._sources = sources or {}
        self._stored = stored

    def sources(self) -> dict[str, Source]:
        """Returns the text encoder of a new adapter, or the model that `adapter` names."""
        return self._sources

    def check_architecture(self, module: LanguageModel) -> None:
        """Refuses a `blocks` that is more than the tower has, and pooling in a model that has no plain tiles."""
        check_options_fit(module, self._adapter.options)

    def attach_adapter(self, unloaded: Model) -> Model:
        """Checks that a stored adapter was trained with this tower, and that the text encoder has all its tensors."""
        if self._stored:
            self._stored.check_fit(unloaded.checkpoint, unloaded.table)
        self._adapter.text.table()  # This raises if a tensor is missing.
        return unloaded.replace(guide=self._adapter)

    def fingerprints(self) -> tuple[str | None, str | None]:
        """Returns the fingerprints of the model that `adapter` names, if any, and of the text encoder."""
        holder = self._sources.get("adapter")
        return Checkpoint(holder).fingerprint if holder else None, self._adapter.text.checkpoint.fingerprint

    def load(self, model: Model, examples: Sequence[Example], seed: int) -> tuple[Model, Tree | None]:
        """Loads the text encoder, and reads or initialises the adapter's parameters."""
        adapter = self._adapter.replace(text_params=self._adapter.text.load(model.mesh, model.dtype.name))
        if self._stored:
            params = self._stored.read(model.module)
        else:
            params = initial_adapter_params(model.module, adapter, [example.question for example in examples], seed)
        params = shard(params, model.mesh)
        return model.replace(guide=adapter.replace(params=cast(params, model.dtype))), params

    def adapter_of(self, model: Model) -> IGVLMAdapter:
        """Returns the model's `IGVLMAdapter`."""
        return adapter_of(model)

    def with_adapter_params(self, model: Model, adapter_params: Tree | None) -> Model:
        """Replaces the adapter's parameters, and keeps its text encoder."""
        return model.replace(guide=adapter_of(model).replace(params=adapter_params))

    def keys_in_force(self) -> dict[str, Any]:
        """Returns the adapter's `IGVLMOptions`."""
        return dataclasses.asdict(self._adapter.options)

    def learning_rates(self, stage: TrainRecipe) -> dict[str, float]:
        """Gives `modulation_learning_rate`, if it is set, to the layers through which the question enters."""
        rate = stage.options(IGVLMStageOptions).modulation_learning_rate
        return {} if rate is None else dict.fromkeys(CONDITIONING_LAYERS, rate)

    def tower_cache_key(self) -> Any:
        """Returns the options that decide at which block, if any, the conditioned branch forks off."""
        options = self._adapter.options
        return options.blocks, options.conditioning == "none"

    def conditioner(self) -> Conditioner:
        """Returns the function that tokenises the instruction of each question."""
        return self._adapter.tokenize

    def cached_conditioner(self, model: Model, questions: Sequence[str]) -> Conditioner:
        """Runs the text encoder once on each distinct instruction, unless their features would take too much memory."""
        adapter = adapter_of(model)
        instructions = dict.fromkeys(["", *map(adapter.instruction, questions)])  # A padding row's is empty.
        if len(instructions) > _MAX_CACHED_INSTRUCTIONS:
            return self.conditioner()
        features = {text: to_host(encode_instructions(adapter, adapter.text.tokenize([text]))) for text in instructions}

        def look_up(batch_questions: Sequence[str]) -> TextFeatures:
            rows = [features[adapter.instruction(question)] for question in batch_questions]
            return jax.tree.map(lambda *leaves: np.concatenate(leaves), *rows)

        return look_up

    def blank_conditioning(self, rows: int) -> TokenizedText:
        """Returns empty instructions, padded to the text encoder's length."""
        return self._adapter.text.module.dummy_input(rows)

    def run_tower(self, module: LanguageModel, params: Tree, pixels: Any) -> StaticBranch:
        """Runs the frozen branch, and also keeps the states from which the conditioned branch starts."""
        return run_static_branch(module, self._adapter.options, params, pixels)

    def project(
        self,
        module: LanguageModel,
        params: Tree,
        tower_outputs: StaticBranch,
        conditioning: TokenizedText | TextFeatures,
        adapter: IGVLMAdapter,
        adapter_params: Tree | None,
    ) -> Float[Array, "views tokens copies features"]:
        """Runs the conditioned branch, fuses it with the frozen one, and projects the result."""
        if adapter_params is not None:
            adapter = adapter.replace(params=adapter_params)
        if isinstance(conditioning, TokenizedText):
            conditioning = encode_instructions(adapter, conditioning)
        return project_branches(module, params, tower_outputs, adapter, conditioning)

    def private_report_sections(self, model: Model, chat: ChatFormat, examples: Sequence[Example]) -> list[Section]:
        """Returns a figure of where some questions change the features of a training image."""
        return training_sections(model, chat, examples)

    def adapter_shapes(self, module: LanguageModel, dtype: np.dtype) -> tuple[IGVLMAdapter, Tree]:
        """Returns the shapes of the adapter, with its text encoder, and of its parameters alone."""
        text_module = self._adapter.text.module
        options = self._adapter.options
        params = init_adapter_params.eval_shape(module, options, text_module.blocks.width, jax.random.key(0))
        params = jax.eval_shape(functools.partial(cast, dtype=dtype), params)
        return self._adapter.replace(params=params, text_params=text_module.shapes(dtype.name)), params

    def differentiated_blocks(self, module: LanguageModel) -> int:
        """Returns the number of blocks that the question modulates."""
        return len(modulated_blocks(module, self._adapter.options))
