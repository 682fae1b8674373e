"""A loaded model: a Flax module, its parameters, and where they came from."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from conversion.errors import InputError
from conversion.names import NameTable, Tree
from conversion.reader import Checkpoint, Tensors
from frism_jax.models.chat import load_processor
from frism_jax.models.decoder import Decoder
from frism_jax.models.family import Family, LanguageModel, ModelConfig, Tiles
from frism_jax.parallel.mesh import whole_batch
from frism_jax.parallel.sharding import shard_batch, shardings


class Model(struct.PyTreeNode):
    """An immutable pytree whose leaves are `params`. `replace(params=...)` gives a changed model."""

    params: Tree
    module: LanguageModel = struct.field(pytree_node=False)
    family: Family = struct.field(pytree_node=False)
    checkpoint: Checkpoint = struct.field(pytree_node=False)
    table: NameTable = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        return f"Model({self.checkpoint.source.name!r})"

    @property
    def config(self) -> ModelConfig:
        return self.module.config

    @property
    def decoder(self) -> Decoder:
        """The module for `params["decoder"]`."""
        return Decoder(self.config.decoder)

    @functools.cached_property
    def processor(self) -> Any:
        """transformers' processor, or for a language model its tokenizer. Read on first use."""
        return load_processor(self.checkpoint.source, self.family.vision is not None)

    def logits(
        self,
        input_ids: Int[Array | np.ndarray, "batch length"],
        attention_mask: Int[Array | np.ndarray, "batch length"] | None = None,
        **image_inputs: Any,
    ) -> Float[Array, "batch length vocab"]:
        """Logits for what the processor returns. Pixels are sorted on the host, so they cannot be traced."""
        features = None
        if image_inputs := {name: value for name, value in image_inputs.items() if value is not None}:
            if not self.family.vision:
                raise InputError(f"{self.checkpoint.source.name} reads no images, but got {', '.join(image_inputs)}.")
            features = self.embed_images(self.family.vision.tiles(self.config, **image_inputs))
            if not isinstance(input_ids, jax.core.Tracer):
                slots = int(np.sum(np.asarray(input_ids) == self.config.image_token_id))
                if slots != len(features):
                    raise InputError(f"The text has {slots} image tokens, but the images give {len(features)}.")
        return _apply(self.module, "__call__", self.params, input_ids, attention_mask, features)

    def embed_images(self, tiles: Tiles) -> Float[Array, "tokens width"]:
        """Features of the tiles, one tile a device at a time: one compilation serves every image."""
        group = whole_batch(1, self.mesh)
        padded = np.pad(tiles, [(0, -len(tiles) % group), (0, 0), (0, 0), (0, 0)])
        parts = [
            _apply(
                self.module,
                "embed_images",
                self.params,
                shard_batch(padded[start : start + group], self.mesh),
            )
            for start in range(0, len(padded), group)
        ]
        return jnp.concatenate(parts)[: len(tiles)].reshape(-1, self.config.decoder.width)

    def with_tensors(self, tensors: Tensors, names: Collection[str]) -> "Model":
        """This model with the named checkpoint tensors read from `tensors`; the other leaves are shared."""
        changed = self.table.to_tree(tensors, shardings(self.params, self.mesh), only=names)
        return self.replace(params=overlay(self.params, changed))


def overlay(tree: Tree, part: Tree) -> Tree:
    """`tree` with the leaves of `part` in place of its own."""
    return tree | {key: overlay(tree[key], value) if isinstance(value, dict) else value for key, value in part.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(module: LanguageModel, method: str, params: Tree, *arguments: Any) -> Any:
    return module.apply({"params": params}, *arguments, method=method)
