"""What every command does around its job: set the process up, and turn errors into exit codes."""

import contextlib
import ctypes
import errno
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.cli.display import Terminal


@contextlib.contextmanager
def running(cache_dir: Path | None) -> Iterator[None]:
    """Exit 2 is bad input, 1 a failure of the machine and 130 an interruption. stdout is kept for the result."""
    from frism_jax.cache import Cache

    terminal = Terminal()
    progress.log.addHandler(terminal)
    progress.log.setLevel(logging.INFO)
    progress.log.propagate = False  # Orbax gives the root logger a handler, which would print each line again.
    try:
        _set_defaults(Cache(cache_dir).root, terminal.console.is_terminal)
        _reuse_freed_memory()
        with progress.shown_on(terminal), contextlib.redirect_stdout(sys.stderr):
            yield
    except InputError as error:
        terminal.console.print(f"Error: {error}", style="red")
        raise typer.Exit(2) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise
        terminal.console.print(f"Error: {error}. Put that right and run the same command again.", style="red")
        raise typer.Exit(1) from error
    except KeyboardInterrupt as error:
        terminal.console.print("Interrupted. Run the same command again to go on.")
        raise typer.Exit(130) from error
    finally:
        progress.log.removeHandler(terminal)
        progress.log.propagate = True


def _reuse_freed_memory() -> None:
    """glibc hands blocks of a few megabytes back to the kernel, which then faults in each page of the next one."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 128 << 20)


def _set_defaults(cache: Path, is_terminal: bool) -> None:
    """The libraries read these when they are imported. The user's own settings win."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
