"""Refuses work that the free disk or memory cannot hold. Callers pass the least that they will need."""

import os
import shutil
import tempfile
from pathlib import Path

from conversion import storage
from conversion.errors import InputError

_SKIP = "FRISM_SKIP_ROOM_CHECKS"
_CGROUPS = Path("/sys/fs/cgroup")


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def require_free(needed: float, free: float | None, what: str, where: str, fix: str) -> None:
    """`free` is None where it is not known."""
    if free is not None and needed > free and not os.environ.get(_SKIP):
        raise InputError(
            f"{what} needs at least {format_bytes(needed)} {where}, and {format_bytes(free)} is free. {fix} "
            f"If that figure is wrong, set {_SKIP}=1."
        )


def check_disk(folder: Path, needed: float, what: str, fix: str, staged: float = 0) -> None:
    """A bucket has room for anything, but `staged` bytes at a time pass through the temporary folder."""
    if storage.is_remote(folder):
        folder, needed, fix = Path(tempfile.gettempdir()), min(needed, staged), "Make room there, or set TMPDIR."
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    require_free(
        needed, usage.free if usage.total else None, what, f"on the disk of {folder}", fix
    )  # Some mounts say 0.


def free_memory() -> int:
    """What this process could still take, with swap, and within its container's limit."""
    import psutil

    limits = [_CGROUPS / "memory.max", _CGROUPS / "memory/memory.limit_in_bytes"]
    texts = [path.read_text().strip() for path in limits if os.access(path, os.R_OK)]
    own = psutil.Process().memory_info()
    held = own.rss - getattr(own, "shared", 0)
    left = [max(0, int(text) - held) for text in texts if text.isdecimal()]
    return min([psutil.virtual_memory().available, *left]) + psutil.swap_memory().free


def check_memory(needed: float, what: str, fix: str) -> None:
    require_free(needed, free_memory(), what, "of memory", fix)
