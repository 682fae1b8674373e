"""The processes of a run on `jax.distributed`. One process is the same code with nobody to wait for.

Every process must make the same calls to the functions that wait, in the same order, from one thread.
"""

import contextlib
import importlib.metadata
import json
import os
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from conversion.errors import InputError

T = TypeVar("T")
_LEAST_BYTES = 1 << 12
_SAME = "Give every host the same command, files and release."


def _joined() -> Any:
    """JAX, if this process is one of several. A job that needs no JAX does not import it."""
    jax = sys.modules.get("jax")
    return jax if hasattr(jax, "distributed") and jax and jax.distributed.is_initialized() else None


def count() -> int:
    return jax.process_count() if (jax := _joined()) else 1


def index() -> int:
    return jax.process_index() if (jax := _joined()) else 0


def is_leader() -> bool:
    return index() == 0


def local_share(items: Sequence[T]) -> Sequence[T]:
    """This process's part of `items`."""
    return items[index() :: count()]


def gather(value: Any) -> list[Any]:
    """Each process's JSON value, in their order."""
    if count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(value).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    padded = text.ljust(max(_LEAST_BYTES, 1 << longest.bit_length()))  # Each length is compiled for.
    return [json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(padded, np.uint8))]


def run_on_all(work: Callable[[], T]) -> T:
    """Runs this process's `work` and waits for the others'. Bad input that one finds is raised in all."""
    try:
        result = work()
    except InputError as error:
        gather(str(error))
        raise
    if faults := [fault for fault in gather(None) if fault is not None]:
        raise InputError(faults[0])
    return result


def from_leader(work: Callable[[], T]) -> T:
    """Runs `work` in the first process alone, and gives all its result, a JSON value."""
    return gather(run_on_all(work if is_leader() else lambda: None))[0]


def map_over_hosts(work: Callable[[Sequence[T]], list[Any]], items: Sequence[T]) -> list[Any]:
    """A JSON value for each item. `work` makes those of this process's share."""
    counts, parts = zip(*gather([len(items), run_on_all(lambda: work(local_share(items)))]), strict=True)
    if len(set(counts)) > 1:
        raise InputError(f"The hosts have unlike inputs: {min(counts)} and {max(counts)} items. {_SAME}")
    return [parts[place % len(parts)][place // len(parts)] for place in range(len(items))]


def check_same(**facts: Any) -> None:
    """Refuses hosts that would each do a share of another job."""
    if count() == 1:
        return
    own = {name: json.dumps(value, default=str) for name, value in facts.items()}
    first, *others = gather(own | {"release": version("frism-jax")})
    for number, other in enumerate(others, 1):
        if name := next((name for name in first | other if first.get(name) != other.get(name)), None):
            values = " and ".join(str(side.get(name))[:200] for side in (first, other))
            raise InputError(f"Processes 0 and {number} differ in {name}: {values}. {_SAME}")


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def require_one(job: str) -> None:
    if count() > 1:
        raise InputError(f"{job} runs in one process, and this is one of {count()}. Start it on one host.")


def check_shared(folder: Path, fault: str) -> None:
    """Refuses a folder in which some process does not see what the first one writes."""
    if count() == 1:
        return

    def leave_mark() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (mark := folder / f".{uuid.uuid4().hex}").write_bytes(b"")
        return mark.name

    mark = folder / from_leader(leave_mark)
    for parent in reversed(mark.parents) if isinstance(mark, Path) else ():
        with contextlib.suppress(OSError):  # NFS remembers that a name was absent, until its folder is opened.
            os.scandir(parent).close()
    seen = gather(mark.exists())
    from_leader(mark.unlink)
    if not all(seen):
        raise InputError(f"Process {seen.index(False)} does not see the first one's files in {folder}. {fault}")
