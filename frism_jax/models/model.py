"""A loaded model: a Flax module, its parameters, and where they came from."""

import functools
import inspect
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from conversion.errors import InputError
from conversion.files import hash_files
from conversion.names import NameTable, Tree
from conversion.reader import Checkpoint, Tensors
from conversion.source import FUSION_FOLDER, SOFT_PROMPT_FOLDER
from frism_jax.cache import digest
from frism_jax.methods.igvlm.adapter import IGVLMAdapter, encode_instructions, project_branches, run_static_branch
from frism_jax.methods.igvlm.text_encoder import TokenizedText
from frism_jax.models.decoder import Decoder
from frism_jax.models.family import Family, LanguageModel, ModelConfig, TowerInputs
from frism_jax.models.soft_prompt import SoftPrompt
from frism_jax.nn.matmul import MIXED
from frism_jax.parallel.mesh import make_mesh, padded_batch_size
from frism_jax.parallel.sharding import replicated, shard_batch, shardings
from frism_jax.processing.batching import DecoderInputs
from frism_jax.processing.chat import Chat, load_processor
from frism_jax.processing.positions import grid_positions
from frism_jax.recipes.fusion import FusionOptions

_NOT_OF_THE_TOWER = {"README.md", "report.html", "generation_config.json", SOFT_PROMPT_FOLDER, FUSION_FOLDER}


class Model(struct.PyTreeNode):
    """An immutable pytree whose leaves are `params`. `replace(params=...)` gives a changed model."""

    params: Tree
    module: LanguageModel = struct.field(pytree_node=False)
    family: Family = struct.field(pytree_node=False)
    checkpoint: Checkpoint = struct.field(pytree_node=False)
    table: NameTable = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    guide: IGVLMAdapter | None = None
    """iGVLM's adapter, whose arrays are leaves too. `replace(guide=None)` gives the plain model."""
    soft: SoftPrompt | None = None
    """Trained vectors that stand around every prompt."""
    members: tuple["Model", ...] = ()
    """In a fused model, the members after the first. They have no decoder."""
    fusion: FusionOptions | None = struct.field(pytree_node=False, default=None)

    def __repr__(self) -> str:
        return f"Model({self.checkpoint.name!r})"

    @property
    def config(self) -> ModelConfig:
        return self.module.config

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self.params)[0].dtype

    @property
    def precision(self) -> str:
        """The `compute_dtype` that gives this model."""
        return MIXED if self.config.decoder.mixed else self.dtype.name

    @property
    def fingerprint(self) -> str:
        """Of the model as it was loaded, for cache keys."""
        return self.checkpoint.fingerprint + ("" if self.precision == "float32" else f"-{self.precision}")

    @functools.cached_property
    def tower_fingerprint(self) -> str:
        """Of all that decides an image's plain or steered features.

        Most adapters share it with their base, and so do merges that store no image options.
        """
        source, slots = self.checkpoint.source, sorted(self.table.slots.items())
        files = [
            path for path in source.side_files() if path.relative_to(source.folder).parts[0] not in _NOT_OF_THE_TOWER
        ]
        names = [name for name, (rule, _) in slots if not rule.path.startswith("decoder/")]
        return digest([digest(self.checkpoint.read(name)) for name in names], hash_files(files), self.precision)

    @property
    def copies(self) -> int:
        """How many tokens stand where the plain tower gives one."""
        return self.guide.copies if self.guide else 1

    @property
    def decoder(self) -> Decoder:
        """The module for `params["decoder"]`."""
        return Decoder(self.config.decoder)

    @functools.cached_property
    def processor(self) -> Any:
        """The processor, or for a language model its tokenizer. Read on first use."""
        return load_processor(self.checkpoint.source, self.family, self.config)

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.checkpoint.source, self.family, self.config)

    def logits(
        self,
        input_ids: Int[Array | np.ndarray, "batch length"],
        attention_mask: Int[Array | np.ndarray, "batch length"] | None = None,
        **image_inputs: Any,
    ) -> Float[Array, "batch expanded_length vocab"]:
        """Logits for what the processor returns. Pixels are sorted on the host, so they cannot be traced.

        With a `guide`, `instructions` gives a text for each row. By default it is the question after the row's images.
        With a `soft` prompt the rows are longer by its vectors. A fused model takes `images`, a list of Pillow images
        or paths, and one image token for each in `input_ids`; its rows come back padded on the right.
        """
        return apply_module(
            self.module, "__call__", self.params, self.inputs(input_ids, attention_mask, **image_inputs)
        )

    def inputs(
        self, input_ids: Any, attention_mask: Any = None, instructions: Sequence[str] | None = None, **image_inputs: Any
    ) -> DecoderInputs:
        """What the decoder reads, for what the processor returns. This runs the vision tower."""
        config = self.config.decoder
        input_ids, attention_mask = (
            x if x is None or isinstance(x, jax.Array) else np.asarray(x) for x in (input_ids, attention_mask)
        )
        if input_ids.ndim != 2:
            raise InputError(f"input_ids has the shape {input_ids.shape}. Pass [batch, length].")
        if (
            not isinstance(input_ids, jax.core.Tracer)
            and not 0 <= np.min(input_ids) <= np.max(input_ids) < config.vocab_size
        ):
            raise InputError(f"input_ids must lie from 0 to {config.vocab_size - 1}. Use the model's own tokenizer.")
        if self.fusion and any(value is not None for value in image_inputs.values()):
            from frism_jax.inference.prompts import fused_inputs  # It builds on this module.

            return fused_inputs(self, np.asarray(input_ids), attention_mask, **image_inputs)
        views = self.views(**image_inputs)
        asked = self._instructions(input_ids, instructions) if views else ()
        copies = self.copies if views else 1
        if copies > 1:
            input_ids, attention_mask = _doubled(input_ids, attention_mask, self.config.image_token_id)
        rows, length = input_ids.shape
        if length > config.max_length:
            raise InputError(f"The input has {length} tokens, and the model reads {config.max_length}. Shorten it.")
        visible = np.ones((rows, length), bool) if attention_mask is None else attention_mask != 0
        positions = np.tile(np.arange(length, dtype=np.int32)[:, None], (rows, 1, 3))
        is_image, features = np.zeros((rows, length), bool), jnp.zeros((rows, length, config.feature_width))
        if views:
            is_image = input_ids == self.config.image_token_id
            tokens = self._embed_rows(views, asked, is_image.sum(axis=1))
            if not isinstance(is_image, jax.core.Tracer) and is_image.sum() != len(tokens):
                raise InputError(f"The text has {is_image.sum()} image tokens, but the images give {len(tokens)}.")
            features = tokens[jnp.cumsum(is_image).reshape(rows, length) - 1]
            if grids := [(own.grid[0], copies * own.grid[1]) for own in views if own.grid]:
                left = iter(grids)
                for row, (marks, shown) in enumerate(zip(np.asarray(is_image), np.asarray(visible), strict=True)):
                    positions[row, shown] = grid_positions(marks[shown], left)
        inputs = DecoderInputs._make([input_ids, visible, is_image, features, positions])
        return self.soft.around(inputs) if self.soft else inputs

    def _instructions(self, input_ids: Any, given: Sequence[str] | None) -> Sequence[str]:
        if given is not None and (not self.guide or isinstance(given, str) or len(given) != len(input_ids)):
            raise InputError("instructions is for an iGVLM model, and is a list with one text for each row.")
        if not self.guide or given is not None:
            return given or ()
        marker = self.config.image_token_id
        after = (
            row[np.flatnonzero(row == marker)[-1] + 1 :] if marker in row else None for row in np.asarray(input_ids)
        )
        return ["" if ids is None else self.chat.question_in(ids.tolist()) for ids in after]

    def _embed_rows(
        self, views: list[TowerInputs], asked: Sequence[str], counts: Any
    ) -> Float[Array, "tokens features"]:
        """The tokens of all images, each steered by its own row's instruction. Rows have `counts` image tokens."""
        if not self.guide:
            return jnp.concatenate([*map(self.embed_images, views)])
        words, ends, parts = self.guide.words(asked), np.cumsum(counts), list[Array]()
        for own in views:
            # A run of tiles may span rows, so each of its tiles is taken alone.
            count = len(jax.tree.leaves(own.pixels)[0])
            for part in [TowerInputs(own.pixels[n : n + 1]) for n in range(count)] if own.order is None else [own]:
                row = min(int(np.searchsorted(ends, sum(map(len, parts)), "right")), len(ends) - 1)
                parts += self.embed_asked(part, [jax.tree.map(operator.itemgetter([row]), words)])
        return jnp.concatenate(parts)

    def views(self, **image_inputs: Any) -> list[TowerInputs]:
        """The processor's image outputs, sorted into what the tower is run on."""
        given = {name: value for name, value in image_inputs.items() if value is not None}
        given.pop("mm_token_type_ids", None)
        if video := [name for name in given if "video" in name or name == "second_per_grid_ts"]:
            raise InputError(f"Video input ({', '.join(video)}) is not implemented. Pass frames as images.")
        if not given:
            return []
        if not self.family.vision:
            raise InputError(f"{self.checkpoint.source.name} reads no images, but got {', '.join(given)}.")
        try:
            inspect.signature(self.family.vision.views).bind(self.config, **given)
        except TypeError as error:
            raise InputError(f"The image inputs do not fit ({error}). Pass what the processor returns.") from error
        return self.family.vision.views(self.config, **given)

    def embed_images(self, views: TowerInputs) -> Float[Array, "tokens features"]:
        """The images' tokens, from the plain tower."""
        return self.embed_asked(views, [None])[0]

    def embed_asked(
        self, views: TowerInputs, asked: Sequence[TokenizedText | None]
    ) -> list[Float[Array, "tokens features"]]:
        """The images' tokens for each instruction, or for None the plain ones. The plain branch runs once for all.

        The tower takes one view a device at a time, so one compilation serves any number.
        """
        group, count = padded_batch_size(1, self.mesh), len(jax.tree.leaves(views.pixels)[0])
        guide, meanings = self.guide, [words and encode_instructions(self.guide, words) for words in asked]
        parts = []
        for start in range(0, count, group):
            chosen = np.arange(start, start + group).clip(max=count - 1)
            pixels = shard_batch(jax.tree.map(operator.itemgetter(chosen), views.pixels), self.mesh)
            if guide and any(meanings):
                seen = run_static_branch(self.module, guide.options, self.params, pixels)
                parts.append([project_branches(self.module, self.params, seen, own and guide, own) for own in meanings])
            else:
                parts.append([apply_module(self.module, "embed_images", self.params, pixels)[:, :, None]] * len(asked))
        found = [jax.lax.collapse(jnp.concatenate(own)[:count], 0, 2) for own in zip(*parts, strict=True)]
        return [(rows if views.order is None else rows[views.order]).reshape(-1, rows.shape[-1]) for rows in found]

    def towers(self) -> dict[Any, "Model"]:
        """For each device of this host, a model that only embeds images. So each device can take its own."""
        if self.mesh.size == 1:
            return {self.mesh.devices.flat[0]: self}
        tower = {name: part for name, part in self.params.items() if name != "decoder"}
        whole = replicated((tower, self.guide), self.mesh)

        def on(device: Any) -> "Model":
            own = jax.tree.map(lambda x: next(s.data for s in x.addressable_shards if s.device == device), whole)
            return self.replace(params=own[0], guide=own[1], mesh=make_mesh(devices=[device]))

        return {device: on(device) for device in self.mesh.local_devices}

    def with_tensors(self, tensors: Tensors, names: Collection[str]) -> "Model":
        """This model with the named checkpoint tensors read from `tensors`; the other leaves are shared."""
        changed = self.table.to_tree(tensors, shardings(self.params, self.mesh), only=names)
        return self.replace(params=overlay(self.params, changed))


def _doubled(input_ids: Any, attention_mask: Any, image_token: int | None) -> list[np.ndarray]:
    """Each image token twice, for interleaved branches. Rows are padded on the right."""
    ids = np.asarray(input_ids)
    times, mask = 1 + (ids == image_token), np.ones_like(ids) if attention_mask is None else np.asarray(attention_mask)
    room = times.sum(axis=1).max() - times.sum(axis=1)
    return [
        np.stack([np.pad(row.repeat(n), (0, more)) for row, n, more in zip(x, times, room, strict=True)])
        for x in (ids, mask)
    ]


def overlay(tree: Tree, part: Tree) -> Tree:
    """`tree` with the leaves of `part` in place of its own."""
    return tree | {key: overlay(tree[key], value) if isinstance(value, dict) else value for key, value in part.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_module(module: LanguageModel, method: str, params: Tree, *arguments: Any) -> Any:
    return module.apply({"params": params}, *arguments, method=method)
