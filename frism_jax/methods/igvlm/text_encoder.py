"""The text towers of CLIP and SigLIP, on the ViT's blocks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from conversion import names
from conversion.errors import InputError, first_line
from conversion.names import NameTable, Tree, rules_for_checkpoint
from conversion.reader import Checkpoint
from conversion.source import Source
from frism_jax.models.families.towers import LAYERS, block_rules
from frism_jax.models.vit import ViTConfig, layer_norm, stacked_blocks
from frism_jax.parallel.sharding import shardings
from frism_jax.processing.processor import read_tokenizer

_KINDS = {"clip": True, "clip_text_model": True, "siglip": False, "siglip_text_model": False}
"""By `model_type`, whether attention is causal."""
_RULES = [
    names.Rule("text_model.embeddings.token_embedding.weight", "embed/embedding"),
    names.Rule("text_model.embeddings.position_embedding.weight", "positions"),
    *block_rules("text_model.encoder.layers.{}.", LAYERS, "layers"),
    *names.norm("text_model.final_layer_norm", "norm"),
    *names.linear("text_model.head", "pooler"),
]
_UNUSED = ("vision_model.", "logit_", "_projection.")


class TokenizedText(NamedTuple):
    token_ids: Int[Array | np.ndarray, "rows words"]
    visible: Bool[Array | np.ndarray, "rows words"]


class TextFeatures(NamedTuple):
    states: Float[Array, "rows words width"]
    visible: Bool[Array, "rows words"]
    pooled: Float[Array, "rows width"]
    """transformers' `pooler_output`."""


class TextEncoder(nn.Module):
    """CLIP is causal and pools at the end token. SigLIP sees its padding, as in its training, and pools the last."""

    blocks: ViTConfig
    vocab_size: int
    length: int

    @nn.compact
    def __call__(self, words: TokenizedText) -> TextFeatures:
        c, visible = self.blocks, jnp.asarray(words.visible)
        x = nn.Embed(self.vocab_size, c.width, name="embed")(jnp.asarray(words.token_ids))
        x += self.param("positions", nn.initializers.normal(), (self.length, c.width))
        (x, _), _ = stacked_blocks(c)((x, []), jnp.arange(c.depth), None, None, None)
        x = layer_norm(c.norm_epsilon, "norm")(x)
        if c.causal:
            return TextFeatures(x, visible, x[jnp.arange(len(x)), visible.sum(axis=1) - 1])
        return TextFeatures(x, visible, nn.Dense(c.width, name="pooler")(x[:, -1]))

    def blank(self, rows: int = 1) -> TokenizedText:
        return TokenizedText(np.zeros((rows, self.length), np.int32), np.ones((rows, self.length), bool))

    def shapes(self, dtype: Any) -> Tree:
        shapes = jax.eval_shape(lambda: self.init(jax.random.key(0), self.blank()))["params"]
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(dtype)), shapes)


@dataclasses.dataclass(frozen=True, eq=False)
class TextModel:
    """A text encoder's files. Its config is read at once, and the rest on first use."""

    source: Source
    module: TextEncoder

    @classmethod
    def at(cls, source: Source) -> "TextModel":
        import transformers

        if (kind := source.config.get("model_type")) not in _KINDS:
            raise InputError(f"{source.name} is of the family '{kind}'. Name a CLIP or SigLIP model as text_encoder.")
        c = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False).get_text_config()
        sizes = c.hidden_size, c.num_hidden_layers, c.num_attention_heads, c.intermediate_size
        blocks = ViTConfig(None, 0, *sizes, c.layer_norm_eps, c.hidden_act, causal=_KINDS[kind])  # type: ignore[call-arg]
        return cls(source, TextEncoder(blocks, c.vocab_size, c.max_position_embeddings))

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.source)

    @functools.cached_property
    def tokenizer(self) -> Any:
        try:
            return read_tokenizer(self.source)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise InputError(
                f"Cannot load the tokenizer of {self.source.name} ({first_line(error)}). Copy it from the original."
            ) from error

    def table(self, dtype: Any = "float32") -> NameTable:
        """Checked against the checkpoint's headers."""
        rules = rules_for_checkpoint(_RULES, {"text_model.": ("",)}, self.checkpoint.specs)
        table = NameTable(rules, self.module.shapes(dtype), _UNUSED)
        table.check(self.checkpoint, self.source.name)
        return table

    def load(self, mesh: Mesh, dtype: Any) -> Tree:
        return self.table(dtype).to_tree(self.checkpoint, shardings(self.module.shapes(dtype), mesh))

    def words(self, texts: Sequence[str]) -> TokenizedText:
        """A text that is too long keeps its start and its end token."""
        options = {"padding": "max_length", "padding_side": "right", "truncation": True, "return_attention_mask": True}
        found = self.tokenizer(list(texts), max_length=self.module.length, return_tensors="np", **options)
        return TokenizedText(found["input_ids"].astype(np.int32), found["attention_mask"] != 0)

    def is_too_long(self, text: str) -> bool:
        return len(self.tokenizer(text, verbose=False)["input_ids"]) > self.module.length
