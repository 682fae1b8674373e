"""What every command does around its job: set the process up, and turn errors into exit codes."""

import contextlib
import errno
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn, TextIO

import typer

from conversion import hosts, storage
from conversion.errors import InputError, Terminated, first_line
from frism_jax import progress
from frism_jax.cli.display import Terminal
from frism_jax.cli.process import return_freed_memory, reuse_freed_memory, set_defaults

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO)


@contextlib.contextmanager
def running(cache_dir: str | None, distributed: bool = False) -> Iterator[TextIO]:
    """Exit 2 is bad input, 1 a failure of the machine, 130 and 143 interruptions. Yields stdout, which is for results.

    Of several processes only the first shows progress and goes on to print. Errors are shown where they occur.
    """
    from frism_jax.cache import Cache

    terminal = Terminal(before_task=return_freed_memory)
    progress.log.addHandler(terminal)
    progress.log.setLevel(logging.INFO)
    progress.log.propagate = False  # Orbax gives the root logger a handler, which would print each line again.
    try:
        root = Cache(cache_dir).root
        set_defaults(storage.user_cache() if storage.is_remote(root) else root, terminal.console.is_terminal)
        if distributed and storage.is_remote(root):
            # Only the first host would keep compiled programs, and GPU hosts must all compile, or none.
            os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
        reuse_freed_memory()
        if distributed:
            from frism_jax.parallel.launch import initialize_distributed

            _shield_stdout()
            initialize_distributed()
        if not hosts.is_leader():
            terminal.setLevel(logging.ERROR)
        stdout = sys.stdout
        with progress.shown_on(terminal if hosts.is_leader() else None), contextlib.redirect_stdout(sys.stderr):
            yield stdout
    except InputError as error:
        terminal.say(f"Error: {error}", style="red")
        _exit(2)
    except Terminated as error:
        if hosts.is_leader():
            terminal.say(f"{error} Run the same command again to go on.")
        raise typer.Exit(143) from error  # All hosts are here, so they can part in good order.
    except KeyboardInterrupt:
        terminal.say("Interrupted. Run the same command again to go on.")
        _exit(130)
    except Exception as error:
        if not (fault := _machine_fault(error)):
            _crash(error)
        terminal.say(f"Error: {fault}. Put that right and run the same command again.", style="red")
        _exit(1)
    finally:
        progress.log.removeHandler(terminal)
        progress.log.propagate = True
    if not hosts.is_leader():
        raise typer.Exit(0)


def _machine_fault(error: Exception) -> str | None:
    """Orbax and XLA pass a full disk or memory on in errors of their own."""
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return str(error)
    if told := next((text for code in _DISK_ERRORS[:3] if (text := os.strerror(code)) in str(error)), None):
        return told
    if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
        return f"Out of memory ({first_line(error)})"
    return None


def _shield_stdout() -> None:
    """Gloo and NCCL print from C. Their descriptor is pointed at stderr, and Python's stdout gets another."""
    if (own := sys.__stdout__) and sys.stdout is own:
        own.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=own.encoding, errors="backslashreplace")
        os.dup2(2, 1)


def _exit(code: int) -> NoReturn:
    """One of several processes leaves at once. JAX would wait at exit for the others, which are waiting for it."""
    if hosts.count() == 1:
        raise typer.Exit(code)
    sys.stderr.flush()
    os._exit(code)


def _crash(error: Exception) -> NoReturn:
    if hosts.count() == 1:
        raise error
    traceback.print_exception(error)
    _exit(1)
