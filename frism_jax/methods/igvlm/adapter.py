"""iGVLM as an image encoder: a second branch of the frozen vision tower, which the question conditions.

    features = projector(static + Z(norm(dynamic)))

The static branch is the plain tower. The dynamic branch has the same weights, and shares all computation before the
first modulated block. docs/vision.md says which parts are the paper's.
"""

import dataclasses
import functools
import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float

from conversion.checkpoint import Checkpoint
from conversion.errors import InputError
from conversion.names import Tree
from conversion.source import source_at
from frism_jax import progress
from frism_jax.cache import Cache, Entry, digest
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.methods.igvlm.files import StoredAdapter, write_igvlm_adapter
from frism_jax.methods.igvlm.layers import adapter_layers, modulated_blocks
from frism_jax.methods.igvlm.options import IGVLMOptions
from frism_jax.methods.igvlm.text_encoder import TextFeatures, TextModel, TokenizedText
from frism_jax.models.family import LanguageModel, TowerInputs
from frism_jax.models.image_encoder import SHORTEN_PROMPT
from frism_jax.models.image_features import FeatureKey, cache_tower_features
from frism_jax.models.model import Model, apply_module
from frism_jax.models.tower import encode_views
from frism_jax.models.vit import ViT, ViTState
from frism_jax.nn.conditioning import Conditioning, States
from frism_jax.parallel.sharding import shard
from frism_jax.processing.chat import ChatFormat
from frism_jax.processing.model_batch import ModelBatch, PreparedImages, batch_grid_positions, repeat_image_tokens
from frism_jax.recipes import ImageOptions

_HINT = re.compile(r"^Hint: .*?\nQuestion: ", re.DOTALL)
"""The text that benchmarks such as MathVista put before the question itself."""

InstructedViews = tuple[TowerInputs, TokenizedText]
"""Views of one image, and the one instruction that conditions them."""


class IGVLMAdapter(struct.PyTreeNode):
    """iGVLM's parameters and its frozen text encoder. It implements `ImageEncoder`, and is a model's `guide`."""

    params: Tree
    """The trainable parameters, which are those of `AdapterLayers`."""
    text_params: Tree
    """The parameters of the text encoder."""
    text: TextModel = struct.field(pytree_node=False)
    options: IGVLMOptions = struct.field(pytree_node=False)

    @classmethod
    def load(cls, stored: StoredAdapter, module: LanguageModel, mesh: Mesh, dtype: str) -> "IGVLMAdapter":
        """Reads a stored adapter and its text encoder onto `mesh`."""
        params = jax.tree.map(lambda array: array.astype(dtype), shard(stored.read(module), mesh))
        return cls(params, stored.text.load(mesh, dtype), stored.text, stored.options)

    @property
    def tokens_per_tower_token(self) -> int:
        """How many image tokens stand for each of the plain model's. Interleaving gives one from each branch."""
        return 2 if self.options.fusion == "interleave" else 1

    @property
    def pools_tiles(self) -> bool:
        """Whether each tile's tokens are averaged into one."""
        return self.options.pool_tokens

    @property
    def advice_for_long_prompts(self) -> str:
        """The same advice as for the plain model."""
        return SHORTEN_PROMPT

    def instruction(self, question: str) -> str:
        """Returns the part of the question that conditions the tower. Earlier turns of a conversation never do."""
        if self.options.guided_by == "nothing":
            return ""
        if self.options.guided_by == "first_line":
            lines = _HINT.sub("", question).strip().splitlines()
            return lines[0] if lines else ""
        return question

    def tokenize(self, questions: Sequence[str]) -> TokenizedText:
        """Returns the questions' instructions, tokenized for the text encoder."""
        return self.text.tokenize([self.instruction(question) for question in questions])

    def check_examples(self, examples: Sequence[Example]) -> None:
        """Warns if an instruction is longer than the text encoder reads."""
        if self.options.conditioning == "none":
            return
        with_images = [example for example in examples if example.images]
        too_long = [example for example in with_images if self.text.is_too_long(self.instruction(example.question))]
        if too_long:
            progress.warn(
                f"{too_long[0].origin}: the instruction has over {self.text.module.length} tokens, which is all that "
                f"the text encoder reads ({len(too_long)} of {len(with_images)} do). Only its start conditions the "
                "tower; the language model reads it whole. Put what to look for first."
            )

    def feature_key(self, picture: Picture, question: str) -> FeatureKey:
        """Returns the picture's key and the instruction."""
        return picture.key, self.instruction(question)

    def cache_features(
        self,
        model: Model,
        chat: ChatFormat,
        pictures: Mapping[FeatureKey, Picture],
        options: ImageOptions,
        cache: Cache,
    ) -> dict[FeatureKey, Entry]:
        """Runs the static branch once for each picture, and the dynamic branch once for each of its instructions."""
        # The images are encoded on several threads, from which a tokenizer cannot be called.
        tokenized = {instruction: self.text.tokenize([instruction]) for instruction in {key[1] for key in pictures}}

        def embed(tower: Model, views: TowerInputs, keys: Sequence[FeatureKey]) -> list[Array]:
            return embed_with_instructions(tower, views, [tokenized[key[1]] for key in keys])

        # The tower's fingerprint covers the adapter's files, but no change that was made after loading.
        changes = model.state_at_load.changes(model, lambda path: path.startswith("guide/"))
        is_changed = changes or self.options != model.state_at_load.encoder_options
        embed_key = [digest(changes, self.options)] if is_changed else []
        return cache_tower_features(model, chat, pictures, options, cache, embed=embed, embed_key=embed_key)

    def prepare_batch(
        self, model: Model, input_ids: Any, attention_mask: Any, instructions: Any = None, **image_inputs: Any
    ) -> ModelBatch:
        """Pairs each view with the instruction of its row. By default that is the question after the row's images."""
        image_token_id = model.config.image_token_id
        views = model.views(**image_inputs)
        if instructions is None:
            instructions = [_question_after_images(model, row) for row in np.asarray(input_ids)]
        elif isinstance(instructions, str) or len(instructions) != len(input_ids):
            raise InputError("instructions is for an iGVLM model, and is a list with one text for each row.")
        tokens_per_row = (np.asarray(input_ids) == image_token_id).sum(axis=1)
        pairs = _pair_with_rows(model, views, self.tokenize(instructions), tokens_per_row)

        pooled = _tokens_per_tile(model) if self.pools_tiles else 1
        input_ids, attention_mask = repeat_image_tokens(
            input_ids, attention_mask, image_token_id, self.tokens_per_tower_token, pooled
        )
        grids = [(view.grid[0], self.tokens_per_tower_token * view.grid[1]) for view in views if view.grid]
        images = PreparedImages(pairs, batch_grid_positions(input_ids, attention_mask, image_token_id, grids))
        return ModelBatch(input_ids=input_ids, attention_mask=attention_mask, prepared_images=images)

    def embed_batch(self, model: Model, encoder_inputs: list[InstructedViews]) -> Float[Array, "image_tokens features"]:
        """Encodes each view under its instruction."""
        return jnp.concatenate([embed_with_instructions(model, views, [text])[0] for views, text in encoder_inputs])

    def save(self, model: Model, folder: Path, out_dtype: str | None) -> None:
        """Writes the adapter, always in float32, and a copy of its text encoder."""
        write_igvlm_adapter(folder, self, Checkpoint(source_at(folder)), model.table)


def adapter_of(model: Model) -> IGVLMAdapter:
    """Returns the model's iGVLM adapter, or raises an InputError if it has none."""
    if not isinstance(model.guide, IGVLMAdapter):
        raise InputError(f"{model.checkpoint.name} has no iGVLM adapter. Name the output of an iGVLM training.")
    return model.guide


def _question_after_images(model: Model, token_ids: np.ndarray) -> str:
    image_positions = np.flatnonzero(token_ids == model.config.image_token_id)
    if not len(image_positions):
        return ""
    return model.chat_format.question_in(token_ids[image_positions[-1] + 1 :].tolist())


def _tokens_per_tile(model: Model) -> int:
    tile = jax.eval_shape(model.config.tower.dummy_input)
    return apply_module.eval_shape(model.module, "embed_images", model.params, tile).shape[1]


def _pair_with_rows(
    model: Model, views: Sequence[TowerInputs], instructions: TokenizedText, tokens_per_row: np.ndarray
) -> list[InstructedViews]:
    """Finds the row that each view belongs to by counting image tokens, and pairs it with that row's instruction."""
    row_ends = np.cumsum(tokens_per_row)
    tokens_so_far = 0
    pairs = []
    for inputs in views:
        if inputs.order is None:  # These are the tiles of the whole batch, so each may belong to another row.
            parts = [TowerInputs(inputs.pixels[index : index + 1]) for index in range(inputs.view_count)]
            token_count = _tokens_per_tile(model)
        else:
            parts = [inputs._replace(grid=None)]
            token_count = len(inputs.order)
        for part in parts:
            row = min(int(np.searchsorted(row_ends, tokens_so_far, "right")), len(row_ends) - 1)
            pairs.append((part, jax.tree.map(operator.itemgetter([row]), instructions)))
            tokens_so_far += token_count
    return pairs


def embed_with_instructions(
    model: Model, views: TowerInputs, instructions: Sequence[TokenizedText]
) -> list[Float[Array, "tokens features"]]:
    """Returns the views' image tokens under each instruction. The static branch runs once for all of them."""
    adapter = adapter_of(model)
    text_features = [encode_instructions(adapter, instruction) for instruction in instructions]

    def encode(pixels: Any) -> list[Array]:
        static = run_static_branch(model.module, adapter.options, model.params, pixels)
        return [project_branches(model.module, model.params, static, adapter, text) for text in text_features]

    return encode_views(encode, views, model.mesh)


class StaticBranch(NamedTuple):
    """The result of the frozen tower on some views, which every question about them shares."""

    fork: ViTState | None
    """The state before the first modulated block, where the dynamic branch starts."""
    outputs: list[States]
    """What the plain model's projector reads."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_static_branch(module: LanguageModel, options: IGVLMOptions, params: Tree, pixels: Any) -> StaticBranch:
    """Runs the frozen tower. If `options` call for a dynamic branch, the state at its start is kept too."""
    config = module.config.tower
    has_dynamic_branch = options.conditioning != "none"
    fork_taps = [modulated_blocks(module, options).start] if has_dynamic_branch else []
    tower: Any = ViT(dataclasses.replace(config, taps=(*config.taps, *fork_taps)))
    last, tapped = tower.apply({"params": params["vision"]}, pixels)

    projector_taps = tapped[: len(config.taps)]
    outputs = module.tower_outputs(last, projector_taps)
    if not has_dynamic_branch:
        return StaticBranch(None, outputs)
    return StaticBranch(ViTState.of(tapped[-1], projector_taps, pixels), outputs)


@jax.jit
def encode_instructions(adapter: IGVLMAdapter, instructions: TokenizedText) -> TextFeatures:
    """Runs the frozen text encoder."""
    return adapter.text.module.apply({"params": adapter.text_params}, instructions)  # type: ignore[return-value]


@functools.partial(jax.jit, static_argnums=0)
def run_dynamic_branch(
    module: LanguageModel, params: Tree, static: StaticBranch, adapter: IGVLMAdapter, text: TextFeatures
) -> list[list[States]]:
    """Runs the text-conditioned ViT branch and fuses it with the frozen branch, as `AdapterLayers` describes."""
    blocks = modulated_blocks(module, adapter.options)

    def run_tower(conditioning: Conditioning) -> list[States]:
        block_params = jax.tree.map(operator.itemgetter(slice(blocks.start, blocks.stop)), params["vision"]["layers"])
        tower: Any = ViT(module.config.tower, parent=None)
        variables = {"params": params["vision"] | {"layers": block_params}}
        last, tapped = tower.apply(variables, static.fork, blocks, conditioning)
        return module.tower_outputs(last, tapped)

    layers: Any = adapter_layers(module, adapter.options)
    return layers.apply({"params": adapter.params}, text, static.outputs, run_tower)


@functools.partial(jax.jit, static_argnums=0)
def project_branches(
    module: LanguageModel, params: Tree, static: StaticBranch, adapter: IGVLMAdapter, text: TextFeatures
) -> Float[Array, "views tokens copies features"]:
    """Returns the image tokens of the fused branches. With `fusion: interleave` each patch gives two copies.

    With `pool_tokens`, a view has one token, which is the mean of those.
    """
    output_sets = run_dynamic_branch(module, params, static, adapter, text)
    bound = module.bind({"params": params})
    tokens = jnp.stack([bound.project(outputs) for outputs in output_sets], axis=2)
    return tokens.mean(axis=1, keepdims=True) if adapter.options.pool_tokens else tokens
