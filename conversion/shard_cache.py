"""Finished shards, kept with the run state so that an interrupted merge need not make them again."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from conversion import hosts, storage

PREFIX = "shards-"
SHARD_BYTES = 5 * 10**9


@dataclasses.dataclass(frozen=True)
class ShardCache:
    """`key` must change with any setting that could change a shard."""

    work: Path
    key: str
    digest_inputs: Callable[[Sequence[str]], str]
    """From the names of a shard's tensors to a digest of the values that they are made from."""

    @property
    def folder(self) -> Path:
        return self.work / f"{PREFIX}{self.key}"

    def prepare(self) -> None:
        """Removes what other runs have left."""

        def tidy() -> None:
            for other in list(self.work.glob(f"{PREFIX}*")):
                if other.name != self.folder.name:
                    storage.remove(other)
            self.folder.mkdir(parents=True, exist_ok=True)

        hosts.from_leader(tidy)

    def notes(self, shard: str, inputs: str) -> dict[str, Any] | None:
        """What was noted of the shard when it was finished, or None if it is not, or it or its inputs have changed."""
        try:
            stamp, made_from, notes = json.loads(self._receipt(shard).read_bytes())
            return notes if (stamp, made_from) == (storage.stamp(self.folder / shard), inputs) else None
        except (FileNotFoundError, ValueError):
            return None

    def begin(self, shard: str) -> Path:
        storage.remove(self._receipt(shard))
        storage.remove(self.folder / shard)  # An output may be linked to it.
        return self.folder / shard

    def finish(self, shard: str, inputs: str, notes: dict[str, Any]) -> None:
        self._receipt(shard).write_bytes(json.dumps([storage.stamp(self.folder / shard), inputs, notes]).encode())

    def _receipt(self, shard: str) -> Path:
        return self.folder / f"{shard}.json"
