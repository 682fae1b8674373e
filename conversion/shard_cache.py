"""Keeps finished shards with the run state, so that an interrupted merge need not compute them again."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from conversion import hosts, storage

FOLDER_PREFIX = "shards-"
SHARD_BYTES = 5 * 10**9
"""The most bytes of tensors in one shard, unless a single tensor is larger."""


@dataclasses.dataclass(frozen=True)
class ShardCache:
    """A folder of shards. Beside each finished one is a receipt, which says from which inputs it was computed.

    Attributes:
        work: The output's folder of run state.
        key: A digest that changes with any setting that could change a shard.
        digest_inputs: Takes the names of a shard's tensors, and returns a digest of the values that they are
            computed from.
    """

    work: Path
    key: str
    digest_inputs: Callable[[Sequence[str]], str]

    @property
    def folder(self) -> Path:
        """The folder that holds the shards."""
        return self.work / f"{FOLDER_PREFIX}{self.key}"

    def prepare(self) -> None:
        """Creates the folder, and removes the shards that runs with other keys have left. Every host must call it."""

        def replace_stale_folders() -> None:
            for other in list(self.work.glob(f"{FOLDER_PREFIX}*")):
                if other.name != self.folder.name:
                    storage.remove(other)
            self.folder.mkdir(parents=True, exist_ok=True)

        hosts.from_leader(replace_stale_folders)

    def lookup(self, shard: str, inputs_digest: str) -> dict[str, Any] | None:
        """Returns the notes of a finished shard, or None if it is not finished, or it or its inputs have changed."""
        try:
            stored_stamp, stored_digest, notes = json.loads(self._receipt(shard).read_bytes())
            is_valid = stored_stamp == storage.stamp(self.folder / shard) and stored_digest == inputs_digest
        except (FileNotFoundError, ValueError):
            return None
        return notes if is_valid else None

    def begin(self, shard: str) -> Path:
        """Removes any earlier copy of the shard, and returns the path to write it to."""
        storage.remove(self._receipt(shard))
        storage.remove(self.folder / shard)  # An output may be a hard link to it, so it must not be written over.
        return self.folder / shard

    def finish(self, shard: str, inputs_digest: str, notes: dict[str, Any]) -> None:
        """Marks the shard as finished. `notes` is the JSON value that `lookup` will return."""
        receipt = [storage.stamp(self.folder / shard), inputs_digest, notes]
        self._receipt(shard).write_bytes(json.dumps(receipt).encode())

    def _receipt(self, shard: str) -> Path:
        return self.folder / f"{shard}.json"
