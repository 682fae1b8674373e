"""How the command line tunes its process. The Python functions leave all this alone."""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path


def compute_in_place() -> None:
    """A merge's threads wait for each small result at once, so handing the work to yet another thread only costs."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _glibc(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def reuse_freed_memory() -> None:
    """glibc hands blocks of a few megabytes back to the kernel, which then faults in each page of the next one."""
    if mallopt := _glibc("mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 128 << 20)


def return_freed_memory() -> None:
    """Between a job's stages: the next one has blocks of other sizes, and would not reuse what the last one freed."""
    if trim := _glibc("malloc_trim"):
        trim(0)


def set_defaults(cache: Path, is_terminal: bool) -> None:
    """The libraries read these when they are imported. The user's own settings win."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")
    # JAX would take three quarters of a GPU. It knows this setting under two names, and refuses both at once.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.92")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
