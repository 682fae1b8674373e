"""Refuses work that the free disk space cannot hold."""

import shutil
import tempfile
from pathlib import Path

from conversion import storage
from conversion.capacity import require_free


def check_disk(folder: Path, needed: float, what: str, fix: str, staged: float = 0) -> None:
    """Refuses the work `what` if `needed` bytes cannot be written to `folder`, which need not exist yet.

    A bucket can hold anything, but up to `staged` bytes at a time pass through the local temporary folder.
    """
    if storage.is_remote(folder):
        folder = Path(tempfile.gettempdir())
        needed = min(needed, staged)
        fix = "Make room there, or set TMPDIR."
    existing_folder = next(path for path in (folder, *folder.parents) if path.exists())
    usage = shutil.disk_usage(existing_folder)
    free = usage.free if usage.total else None  # Some mounts report a size of 0.
    require_free(needed, free, what, f"on the disk of {folder}", fix)
