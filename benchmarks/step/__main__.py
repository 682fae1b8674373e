"""Times one FRISM step on a model of Qwen2.5-3B's shape with random weights, beside PyTorch. It needs no network.

Both sides get the same weights, basis, tokens and cached teacher states, and each runs in a separate process. On a GPU
both use fused attention, and recompute each block in the backward pass.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

import typer

from benchmarks.step.workload import SHAPES, Step, Workload
from benchmarks.tables import print_header, print_row
from frism_jax.cli.running import running

_OURS = "frism-jax"
_THEIRS = "PyTorch"
_WARM_UP_STEPS = 2


def _time_steps(step: Step, count: int) -> dict[str, Any]:
    """Returns the median `seconds` of `count` steps after the warm-up, and the `losses` of all steps."""
    losses = []
    seconds = []
    for _ in range(_WARM_UP_STEPS + count):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds[_WARM_UP_STEPS:]), "losses": losses}


def _run_side(side: str, workload: Workload, steps: int) -> dict[str, Any]:
    """Times one side in this process, which imports only that side's framework."""
    with running(None):
        if side == _OURS:
            from benchmarks.step import jax_side

            step, step_facts = jax_side.make_step(workload)
            return step_facts | _time_steps(step, steps)

        from benchmarks.step import torch_side

        return _time_steps(torch_side.make_step(workload), steps)


def _both_see_a_gpu() -> bool:
    """Asks a child process, so that this one holds none of the GPU's memory."""
    check = "import jax, torch; assert jax.default_backend() == 'gpu' and torch.cuda.is_available()"
    return subprocess.run([sys.executable, "-c", check], capture_output=True, check=False).returncode == 0


def _print_comparison(results: Mapping[str, Mapping[str, Any]], rows: int, length: int) -> None:
    """Prints the table, from what `_run_side` returned for each side."""
    ours = results[_OURS]
    print(f"{ours['device']}, {rows} rows of {length} tokens. Utilisation counts our step's FLOPs for both sides.")
    print_header(["Side", "Seconds a step", "Tokens a second", "Utilisation", "First loss", "Last loss"])
    for side, result in results.items():
        seconds = result["seconds"]
        losses = result["losses"]
        tokens_per_second = rows * length / seconds
        utilisation = f"{ours['flops'] / seconds / ours['peak']:.0%}" if ours["peak"] else ""
        speed = [f"{seconds:.3g}", f"{tokens_per_second:,.0f}", utilisation]
        print_row([side, *speed, f"{losses[0]:.4f}", f"{losses[-1]:.4f}"])
    print(f"Ours is {results[_THEIRS]['seconds'] / ours['seconds']:.2f} times as fast.")


def main(
    shape: str = "3b",
    rows: int = 4,
    length: int = 1024,
    steps: int = 10,
    cpu: bool = False,
    bfloat16: bool = False,
    side: str = "",
) -> None:
    """Prints the step time of both sides. SHAPE is 3b, 135m or tiny.

    A GPU computes in bfloat16. A CPU computes in float32 or, with --bfloat16, in bfloat16 for PyTorch and in mixed
    precision for us. SIDE, which is frism-jax or PyTorch, runs that side alone and prints JSON.

    To check the script itself, pass --cpu --shape tiny --length 128.
    """
    if side:
        if side not in (_OURS, _THEIRS):
            raise typer.BadParameter(f"--side must be {_OURS} or {_THEIRS}.")
        on_gpu = not cpu
        workload = Workload(SHAPES[shape], rows, length, on_gpu, bfloat16=bfloat16 or on_gpu)
        print(json.dumps(_run_side(side, workload, steps)))
        return
    if not cpu and not _both_see_a_gpu():
        print("Skipped: JAX and torch do not both see a GPU.")
        return
    command = [sys.executable, "-m", "benchmarks.step", *sys.argv[1:], "--side"]
    results = {name: json.loads(subprocess.check_output([*command, name])) for name in (_OURS, _THEIRS)}
    _print_comparison(results, rows, length)


if __name__ == "__main__":
    typer.run(main)
