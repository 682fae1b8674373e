"""Decides which shards of an interrupted merge can be kept."""

from collections.abc import Iterator, Sequence

import xxhash

from conversion import storage
from conversion.folding import AdaptedCheckpoint
from conversion.reader import Checkpoint
from conversion.workers import run_in_threads
from frism_jax.cache import digest
from frism_jax.merging.alignment import Alignment

_CHUNK_ENTRIES = 1 << 21


def digest_inputs(alignment: Alignment, names: Sequence[str]) -> str:
    """Returns a digest of the stored values from which the named tensors of the output are made.

    A file's size and time do not show that its content is the same. A Hub commit and an object's version in a bucket
    do, so those models are not read.
    """

    def of_tensor(name: str) -> Iterator[tuple[str, list[str]]]:
        slot = alignment.targets.get(name)
        if slot is None:
            stored = [(alignment.vlm.checkpoint, name)]
        else:
            stored = [(model.checkpoint, model.name(slot) or "") for model in alignment.models]
        yield name, [_digest_tensor(*pair) for pair in stored if _can_change_unseen(pair[0])]

    return digest(dict(run_in_threads(of_tensor, names, 4 * _CHUNK_ENTRIES)))


def _can_change_unseen(checkpoint: Checkpoint) -> bool:
    source = checkpoint.source
    return isinstance(checkpoint, AdaptedCheckpoint) or not (source.revision or storage.is_remote(source.home))


def _digest_tensor(checkpoint: Checkpoint, name: str) -> str:
    hasher = xxhash.xxh3_128()
    for rows in checkpoint.specs[name].chunks(_CHUNK_ENTRIES):
        hasher.update(checkpoint.read_rows(name, rows).reshape(-1).view("u1").data)
    return hasher.hexdigest()
