"""The table of docs/scaling.md: `frism plan` for the shipped Qwen2.5-VL recipes on TPU slices and GPUs."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import typer

TPUS = {
    "3b": ("v5e:2x2", "v5p:2x2x1", "v6e:2x2"),
    "7b": ("v5e:2x2", "v5p:2x2x1", "v6e:2x2"),
    "32b": ("v5e:4x8", "v5p:2x2x2", "v6e:4x4"),
}
GPUS = tuple(f"{size}gb:{count}" for count in (1, 8) for size in (40, 48, 80))


def _plan(work: Path, size: str, topology: str, *flags: str) -> dict[str, Any]:
    kept = work / f"{size}-{topology}{''.join(flags)}.json"
    if not kept.exists():
        command = [sys.executable, "-m", "frism_jax", "plan", f"qwen2.5-vl-{size}", "--topology", topology, "--json"]
        kept.write_bytes(subprocess.check_output([*command, *flags]))
    return json.loads(kept.read_text())


def _cells(size: str, plan: dict[str, Any]) -> list[str]:
    step, peak = plan["stages"]["training"], plan["peak_bytes_per_device"]
    rank = f"at rank {plan['rank_that_fits']}" if plan["rank_that_fits"] else "no"
    return [
        *(size.upper(), f"`{plan['topology']}`", "x".join(map(str, plan["mesh"].values()))),
        f"{step['frozen_bytes'] / 1e9:.1f} + {step['temporary_bytes'] / 1e9:.1f}",
        f"{peak / 1e9:.1f} ({peak / plan['hbm_bytes_per_device']:.0%})",
        "yes" if plan["fits"] else rank,
        f"`{plan['smallest_fitting']}`",
        f"{plan['training_hours']:.2g}",
    ]


def main(work: Path) -> None:
    """WORK keeps each plan, so that the command can be stopped and run again. The TPU rows need the tpu extra."""
    work.mkdir(parents=True, exist_ok=True)
    header = ["Model", "Topology", "Mesh", "Step: frozen + temporary, GB", "Peak of all stages, GB", "Fits"]
    header += ["Smallest that fits", "Hours of training"]
    print(" | ".join(["", *header, "Estimated temporary, GB", ""]).strip(), "|---" * 9 + "|", sep="\n")
    for size, topologies in TPUS.items():
        for topology in topologies:
            compiled, estimated = _plan(work, size, topology), _plan(work, size, topology, "--estimate")
            guess = f"{estimated['stages']['training']['temporary_bytes'] / 1e9:.1f}"
            note = guess if compiled["compiled"] else "(not all compiled)"
            print(" | ".join(["", *_cells(size, compiled), note, ""]).strip(), flush=True)
    print("", " | ".join(["", *header, ""]).strip(), "|---" * 8 + "|", sep="\n")
    for size in TPUS:
        for topology in GPUS:
            print(" | ".join(["", *_cells(size, _plan(work, size, topology)), ""]).strip(), flush=True)


if __name__ == "__main__":
    typer.run(main)
