"""Decides which shards can be kept of an interrupted job that writes a model's weights."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from conversion import hosts, storage, writer
from conversion.files import hash_files
from conversion.model_files import model_files
from conversion.shard_cache import ShardCache
from conversion.source import Source
from frism_jax.cache import code_version, digest


def open_finished_shards(
    sources: Sequence[Source], work_folder: Path, settings: Any, digest_inputs: Callable[[Sequence[str]], str]
) -> ShardCache:
    """Returns the cache of the finished shards of a model that is made from `sources`. Every host must call it.

    A shard is reused only if the models' files, the job's `settings` and this program are all unchanged. A file's size
    and time do not show that its content is the same, so `digest_inputs` must hash the named tensors' stored values.
    """
    files = hosts.from_leader(lambda: _digest_files(sources))
    return ShardCache(work_folder, digest(settings, files, writer.SHARD_BYTES, code_version()), digest_inputs)


def _digest_files(sources: Sequence[Source]) -> str:
    """Returns a digest of every file's size and time, and of the content of configs and tokenizers."""
    return digest([(storage.stamps(source.weights_folder), hash_files(model_files(source))) for source in sources])
