"""The text towers of CLIP and SigLIP, which encode iGVLM's instructions. They are built from the ViT's blocks."""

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
from conversion.checkpoint import Checkpoint
from conversion.errors import InputError, first_line
from conversion.names import NameTable, Tree, rules_for_checkpoint
from conversion.source import Source
from frism_jax.models.families.towers import CLIP_LAYER_NAMES, block_rules
from frism_jax.models.vit import ViTConfig, stacked_blocks
from frism_jax.nn.adaln import layer_norm
from frism_jax.parallel.sharding import shardings
from frism_jax.processing.processor import read_tokenizer

_IS_CAUSAL = {"clip": True, "clip_text_model": True, "siglip": False, "siglip_text_model": False}
"""Whether attention is causal, for each `model_type` that can be a text encoder."""
_RULES = [
    names.Rule("text_model.embeddings.token_embedding.weight", "embed/embedding"),
    names.Rule("text_model.embeddings.position_embedding.weight", "positions"),
    *block_rules("text_model.encoder.layers.{}.", CLIP_LAYER_NAMES, "layers"),
    *names.norm("text_model.final_layer_norm", "norm"),
    *names.linear("text_model.head", "pooler"),
]
_UNUSED_TENSORS = ("vision_model.", "logit_", "_projection.")


class TokenizedText(NamedTuple):
    """Texts, padded to the text encoder's fixed length."""

    token_ids: Int[Array | np.ndarray, "rows length"]
    visible: Bool[Array | np.ndarray, "rows length"]
    """The attention mask, which is False for padding."""


class TextFeatures(NamedTuple):
    """The text encoder's outputs."""

    states: Float[Array, "rows length width"]
    """transformers' `last_hidden_state`."""
    visible: Bool[Array, "rows length"]
    pooled: Float[Array, "rows width"]
    """transformers' `pooler_output`."""


class TextEncoder(nn.Module):
    """The Flax module of a text tower.

    CLIP's attention is causal, and it pools the state of the end token. SigLIP attends to its padding, as it did in
    training, and pools the last position through a linear layer.
    """

    blocks: ViTConfig
    vocab_size: int
    length: int

    @nn.compact
    def __call__(self, text: TokenizedText) -> TextFeatures:
        """Encodes a batch of texts."""
        config = self.blocks
        visible = jnp.asarray(text.visible)
        x = nn.Embed(self.vocab_size, config.width, name="embed")(jnp.asarray(text.token_ids))
        x += self.param("positions", nn.initializers.normal(), (self.length, config.width))
        (x, _), _ = stacked_blocks(config)((x, []), jnp.arange(config.depth), None, None, None)
        x = layer_norm(config.norm_epsilon, "norm")(x)
        if config.causal:
            end_positions = visible.sum(axis=1) - 1
            return TextFeatures(x, visible, x[jnp.arange(len(x)), end_positions])
        return TextFeatures(x, visible, nn.Dense(config.width, name="pooler")(x[:, -1]))

    def dummy_input(self, rows: int = 1) -> TokenizedText:
        """Returns an input of the right shape, whose token ids are all zero."""
        return TokenizedText(np.zeros((rows, self.length), np.int32), np.ones((rows, self.length), bool))

    def shapes(self, dtype: Any) -> Tree:
        """Returns the parameter tree with a `ShapeDtypeStruct` of `dtype` at each leaf."""
        shapes = jax.eval_shape(lambda: self.init(jax.random.key(0), self.dummy_input()))["params"]
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(dtype)), shapes)


@dataclasses.dataclass(frozen=True, eq=False)
class TextModel:
    """The files of a text encoder. Its config is read at once, and its tokenizer and weights on first use."""

    source: Source
    module: TextEncoder

    @classmethod
    def open(cls, source: Source) -> "TextModel":
        """Opens a CLIP or SigLIP model, which may have a vision tower too."""
        import transformers

        model_type = source.config.get("model_type")
        if model_type not in _IS_CAUSAL:
            raise InputError(
                f"{source.name} is of the family '{model_type}'. Name a CLIP or SigLIP model as text_encoder."
            )
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False).get_text_config()
        blocks = ViTConfig(
            image_size=None,
            patch_size=0,
            width=config.hidden_size,
            depth=config.num_hidden_layers,
            heads=config.num_attention_heads,
            mlp_width=config.intermediate_size,
            norm_epsilon=config.layer_norm_eps,
            activation=config.hidden_act,
            causal=_IS_CAUSAL[model_type],
        )
        return cls(source, TextEncoder(blocks, config.vocab_size, config.max_position_embeddings))

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """The model's weight files."""
        return Checkpoint(self.source)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        try:
            return read_tokenizer(self.source)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise InputError(
                f"Cannot load the tokenizer of {self.source.name} ({first_line(error)}). Copy it from the original."
            ) from error

    def table(self, dtype: Any = "float32") -> NameTable:
        """Returns the mapping from tensor names to parameters, after checking it against the checkpoint's headers."""
        rules = rules_for_checkpoint(_RULES, {"text_model.": ("",)}, self.checkpoint.specs)
        table = NameTable(rules, self.module.shapes(dtype), _UNUSED_TENSORS)
        table.check(self.checkpoint, self.source.name)
        return table

    def load(self, mesh: Mesh, dtype: Any) -> Tree:
        """Reads the text tower's parameters onto `mesh`."""
        return self.table(dtype).to_tree(self.checkpoint, shardings(self.module.shapes(dtype), mesh))

    def tokenize(self, texts: Sequence[str]) -> TokenizedText:
        """Tokenizes and pads the texts. One that is too long keeps its start and its end token."""
        encoded = self.tokenizer(
            list(texts),
            max_length=self.module.length,
            padding="max_length",
            padding_side="right",
            truncation=True,
            return_attention_mask=True,
            return_tensors="np",
        )
        return TokenizedText(encoded["input_ids"].astype(np.int32), encoded["attention_mask"] != 0)

    def is_too_long(self, text: str) -> bool:
        """Returns whether the text has more tokens than the encoder reads."""
        return len(self.tokenizer(text, verbose=False)["input_ids"]) > self.module.length
