"""Runs a `frism` command in a forked process that is killed at a chosen moment, or whose files cannot grow."""

import functools
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from typing import NamedTuple

_LIBRARIES = [
    "frism_jax.cli.main",
    "frism_jax.jobs.train",
    "frism_jax.jobs.convert",
    "frism_jax.methods.frism.training",
]
_LIBRARIES += [
    "transformers.models.idefics3.processing_idefics3",
    "matplotlib.figure",
    "tensorboardX",
    "tests.helpers.no_torch",
]
_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate")


class Ran(NamedTuple):
    code: int
    stderr: str
    seconds: float
    changes: int
    """How often Python opened a file for writing, or made, renamed or removed one."""


@functools.cache
def _forker():
    """Its server has imported the libraries, and has not started JAX."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES[::-1])
    return context


def run(command, root, *, after_seconds=None, at_change=None, largest_file=None):
    """Changes are counted under `root`."""
    changes = _forker().Value("i", 0, lock=False)
    fault = after_seconds, at_change, largest_file
    reader, writer = _forker().Pipe(duplex=False)
    arguments = [*map(str, command)], str(root), writer, changes, dict(os.environ), *fault
    (process := _forker().Process(target=_child, args=arguments)).start()
    writer.close()
    began, said = time.monotonic(), []
    with open(reader.fileno(), errors="replace", closefd=False) as stream:
        (listener := threading.Thread(target=lambda: said.extend(stream))).start()
        process.join(300)
        process.kill()
        listener.join()
    return Ran(process.exitcode, "".join(said), time.monotonic() - began, changes.value)


def _child(command, root, pipe, changes, environment, after_seconds, at_change, largest_file):
    from conversion import writer
    from frism_jax.cli.main import app
    from frism_jax.training import loop

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def count(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_own = str(arguments[0] if arguments else "").startswith(root) or event in ("os.remove", "os.rmdir")
        if (is_write or event in _CHANGES) and is_own:
            changes.value += 1
            if changes.value == at_change:
                die()

    os.environ.update(environment)
    os.dup2(pipe.fileno(), 1), os.dup2(pipe.fileno(), 2)
    writer.SHARD_BYTES, loop.SAVE_SECONDS, loop._WORK_PER_SAVE = 40_000, 0, 0
    sys.addaudithook(count)
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    if after_seconds:
        (timer := threading.Timer(after_seconds, die)).daemon = True
        timer.start()
    sys.exit(app(command, standalone_mode=False) or 0)
