"""Trained vectors that stand before and after every prompt, and their file."""

from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from conversion import storage, writer
from conversion.errors import InputError
from conversion.names import NameTable
from conversion.reader import Checkpoint, TensorFile, TensorSpec
from conversion.record import check_version
from conversion.source import SOFT_PROMPT_FOLDER, Source
from frism_jax.processing.batching import SOFT, DecoderInputs

SOFT_VERSION = 1
_FILE = f"{SOFT_PROMPT_FOLDER}/vectors.safetensors"
_COMMON_TOKENS = 5000
"""A tokenizer's first ids are mostly its most frequent tokens."""


class SoftPrompt(NamedTuple):
    prefix: Float[Array | np.ndarray, "before width"]
    postfix: Float[Array | np.ndarray, "after width"]

    @classmethod
    def of(cls, vectors: Float[Array | np.ndarray, "count width"], before: int) -> "SoftPrompt":
        return cls(vectors[:before], vectors[before:])

    @classmethod
    def drawn(cls, checkpoint: Checkpoint, table: NameTable, before: int, after: int, seed: int) -> "SoftPrompt | None":
        """The embeddings of random tokens."""
        if not before + after:
            return None
        name = next(name for name, (rule, _) in table.slots.items() if rule.path == "decoder/embed/embedding")
        rows = checkpoint.read_rows(name, range(min(_COMMON_TOKENS, checkpoint.specs[name].shape[0])))
        return cls.of(np.random.default_rng(seed).choice(rows.astype(np.float32), before + after), before)

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.prefix), len(self.postfix)

    def widened(self, feature_width: int) -> "SoftPrompt":
        """As image features, which add nothing after the first layers."""
        return SoftPrompt(*(jnp.pad(x, [(0, 0), (0, feature_width - x.shape[1])]) for x in self))

    def among(
        self, features: Float[Array, "batch length features"], owners: Int[Array | np.ndarray, "batch length"]
    ) -> Float[Array, "batch length features"]:
        vectors, is_soft = jnp.concatenate(self.widened(features.shape[-1])), jnp.asarray(owners == SOFT)
        return jnp.where(is_soft[..., None], vectors[jnp.cumsum(is_soft, axis=1) - 1], features)

    def around(self, inputs: DecoderInputs) -> DecoderInputs:
        """The positions count as if the rows had no padding."""
        (before, after), shown = self.counts, inputs.visible[..., None]
        first = jnp.min(inputs.positions, (1, 2), keepdims=True, where=shown, initial=inputs.visible.shape[1])
        middle = inputs.positions - first + before
        last = jnp.max(middle, (1, 2), keepdims=True, where=shown, initial=0)

        def joined(start: Array | int, x: Array, end: Array | int) -> Array:
            sides, x = ((start, before), (end, after)), jnp.asarray(x)
            ends = [jnp.broadcast_to(own, (len(x), count, *x.shape[2:])).astype(x.dtype) for own, count in sides]
            return jnp.concatenate([ends[0], x, ends[1]], axis=1)

        prefix, postfix = map(jnp.asarray, self.widened(inputs.image_features.shape[-1]))
        return DecoderInputs(
            joined(0, inputs.token_ids, 0),
            joined(True, inputs.visible, True),
            joined(True, inputs.is_image, True),
            joined(prefix, inputs.image_features, postfix),
            joined(jnp.arange(before)[:, None], middle, last + 1 + jnp.arange(after)[:, None]),
        )


def read_soft_prompt(source: Source, width: int) -> SoftPrompt | None:
    if SOFT_PROMPT_FOLDER not in source.attached:
        return None
    file = TensorFile(source.folder / _FILE)
    check_version(file.path, file.metadata.get("format_version"), SOFT_VERSION)
    before, shapes = file.metadata.get("prefix", ""), {name: spec.shape[1:] for name, spec in file.specs.items()}
    if shapes != {"vectors": (width,)} or not before.isdecimal():
        raise InputError(
            f"{file.path} holds no soft prompt of width {width}. Use it with the model that it was made for."
        )
    return SoftPrompt.of(writer.round_to("vectors", file.read("vectors"), np.dtype("f4")), int(before))


def write_soft_prompt(folder: Path, soft: SoftPrompt | None) -> None:
    storage.remove(folder / SOFT_PROMPT_FOLDER)
    if soft:
        (folder / SOFT_PROMPT_FOLDER).mkdir()
        vectors = np.concatenate(soft, dtype=np.float32)
        tensors = writer.LazyTensors({"vectors": TensorSpec(vectors.shape, vectors.dtype)}, lambda name: vectors)
        metadata = {"format_version": str(SOFT_VERSION), "prefix": str(len(soft.prefix))}
        writer.write_tensor_file(folder / _FILE, tensors, metadata)
