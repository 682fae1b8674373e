"""Decides which shards of an interrupted merge can be kept."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from conversion import storage
from conversion.checkpoint import Checkpoint
from conversion.components import RenamedCheckpoint
from conversion.folding import AdaptedCheckpoint
from conversion.shard_cache import ShardCache, digest_tensors
from conversion.source import Source
from conversion.token_rows import TokenAlignedCheckpoint
from frism_jax.cache import digest
from frism_jax.jobs.finished_shards import open_finished_shards
from frism_jax.jobs.merge.inputs import MergeInputs
from frism_jax.merging.alignment import Alignment
from frism_jax.methods.base import FittedMerge

InputsOf = Callable[[str], list[tuple[Checkpoint, str]]]
"""Takes the name of a tensor of the output, and returns the checkpoints and the names that it is made from."""


def open_shard_cache(inputs: MergeInputs, fitted: FittedMerge, work_folder: Path) -> ShardCache | None:
    """Returns the cache of this merge's finished shards, or None if its method cannot resume."""
    if not fitted.can_resume:
        return None
    settings = (inputs.pinned_recipe.run_key(), fitted.scale, fitted.checksum(), fitted.findings())
    inputs_of = functools.partial(input_tensors, inputs.alignment)
    return shard_cache_for(work_folder, settings, inputs.sources.all(), inputs_of)


def shard_cache_for(work_folder: Path, settings: Any, sources: Sequence[Source], inputs_of: InputsOf) -> ShardCache:
    """Returns a cache whose shards are reused only if the settings, the inputs and this program are all unchanged."""
    return open_finished_shards(sources, work_folder, settings, functools.partial(_digest_input_tensors, inputs_of))


def input_tensors(alignment: Alignment, name: str) -> list[tuple[Checkpoint, str]]:
    """Returns the checkpoints and the names that the VLM's tensor `name` is made from in the output."""
    slot = alignment.targets.get(name)
    if slot is None:  # The tensor is copied from the VLM.
        return [(alignment.vlm.checkpoint, name)]
    return [(model.checkpoint, model.name(slot) or "") for model in alignment.models]


def _digest_input_tensors(inputs_of: InputsOf, names: Sequence[str]) -> str:
    """Returns a digest of the stored values from which the named tensors of the output are made.

    A file's size and time do not show that its content is the same. A Hub commit and an object's version in a bucket
    do, so those models are not read.
    """
    tensors = [tensor for name in names for tensor in inputs_of(name)]
    return digest([digest_tensors(model, [stored]) for model, stored in tensors if _can_change_unseen(model, stored)])


def _can_change_unseen(checkpoint: Checkpoint, name: str) -> bool:
    if isinstance(checkpoint, RenamedCheckpoint):
        return _can_change_unseen(checkpoint.original, checkpoint.original_names[name])
    if isinstance(checkpoint, TokenAlignedCheckpoint):  # Its token rows may come from any of the models.
        return name in checkpoint.aligned_names or _can_change_unseen(checkpoint.original, name)
    source = checkpoint.source
    is_versioned = bool(source.revision) or storage.is_remote(source.weights_folder)
    return isinstance(checkpoint, AdaptedCheckpoint) or not is_versioned
