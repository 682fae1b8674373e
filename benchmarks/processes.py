"""Times whole processes."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# A child's peak memory starts at its parent's, so the command is started from a small process.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.run(sys.argv[2:]).returncode
open(sys.argv[1], "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(code)
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    """Peak resident memory."""


def timed(command: Sequence[object], compiled: str | None = None) -> tuple[Cost, str]:
    """What a command costs and prints, with empty caches and no earlier writes pending. Linux only.

    `compiled` is a compilation cache to use all the same.
    """
    os.sync()
    with tempfile.TemporaryDirectory() as scratch:
        peak, environment = Path(scratch, "peak"), os.environ | {"FRISM_CACHE": scratch, "JAX_PLATFORMS": "cpu"}
        environment["JAX_COMPILATION_CACHE_DIR"] = compiled or str(Path(scratch, "compiled"))
        launch = [sys.executable, "-S", "-c", _LAUNCHER, str(peak), *map(str, command)]
        began = time.perf_counter()
        done = subprocess.run(launch, env=environment, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
        return Cost(seconds, int(peak.read_text()) * 1024 / 1e9), done.stdout


def measure(command: Sequence[object], out: Path) -> Cost:
    """Of a command that writes `out`."""
    shutil.rmtree(out, ignore_errors=True)
    return timed(command)[0]


def frism(*arguments: object, out: Path) -> Cost:
    return measure([sys.executable, "-m", "frism_jax", "merge", *arguments, "--out", out], out)


def copy(source: Path, out: Path) -> Cost:
    """A plain copy that, as our output does, reaches the disk."""
    return measure(["sh", "-c", 'cp -rL --reflink=never "$0" "$1" && sync "$1"/*', source, out], out)
