"""Refuses work that the host's free memory cannot hold."""

import os
from pathlib import Path

from conversion.capacity import require_free

_CGROUPS = Path("/sys/fs/cgroup")
_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")
"""Where versions 2 and 1 of Linux's control groups give a container's limit."""


def check_memory(needed: float, what: str, fix: str) -> None:
    """Refuses the work `what` if fewer than `needed` bytes of memory are free."""
    require_free(needed, free_memory(), what, "of memory", fix)


def free_memory() -> int:
    """Returns the bytes that this process could still allocate within its container's limit, with free swap added."""
    import psutil

    usage = psutil.Process().memory_info()
    private_bytes = usage.rss - getattr(usage, "shared", 0)
    available = psutil.virtual_memory().available
    for limit in _container_limits():
        available = min(available, max(0, limit - private_bytes))
    return available + psutil.swap_memory().free


def _container_limits() -> list[int]:
    """Returns the limits that are set, in bytes. Where there is none, the file is missing or says "max"."""
    paths = [_CGROUPS / name for name in _LIMIT_FILES]
    texts = [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
    return [int(text) for text in texts if text.isdecimal()]
