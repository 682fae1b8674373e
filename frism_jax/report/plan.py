"""What `frism plan` found, in a few lines."""

from collections.abc import Mapping
from typing import Any

from conversion.disk_space import format_bytes

_LENGTHS = {
    "data": "the longest example in the data",
    "max_length": "the recipe's max_length",
    "assumed": "assumed; pass --data or set max_length",
}


def plan_summary(result: Mapping[str, Any]) -> list[str]:
    memory, peak = result["hbm_bytes_per_device"], result["peak_bytes_per_device"]
    mesh = ", ".join(f"{axis} {size}" for axis, size in result["mesh"].items())
    is_merge, hours = "decomposition" in result["stages"], result["training_hours"]
    rank = f", rank {result['rank'] or 'full'}" * is_merge
    lines = [
        f"{'Fits' if result['fits'] else 'Does not fit'} {result['topology']}: at most {format_bytes(peak)} of a "
        f"device's {format_bytes(memory)} ({peak / memory:.0%}). {_source(result)}",
        f"Mesh: {mesh}. {result['compute_dtype']}, {result['attention']} attention{rank}.",
        f"Batch: {result['batch_size']} rows of {result['length']:,} tokens ({_LENGTHS[result['length_from']]}).",
        "",
        f"{'Stage':<14}{'Frozen':>10}{'Temporary':>11}{'Peak':>10}",
    ]
    for name, row in result["stages"].items():
        frozen, temporary, own = (format_bytes(row[f"{part}_bytes"]) for part in ("frozen", "temporary", "peak"))
        notes = "  too much" * (not row["fits"]) + "  (estimate)" * (not row["compiled"])
        lines.append(f"{name:<14}{frozen:>10}{temporary:>11}{own:>10}{notes}")
    lines += [
        "",
        f"Frozen arrays take {result['frozen_bytes_per_parameter']:.1f} bytes a parameter."
        + f" Generation's KV cache takes {format_bytes(result['kv_cache_bytes_per_device'])} a device." * is_merge,
        f"A step is {result['flops_per_step'] / 1e12:,.4g} TFLOP.",
    ]
    if hours is not None:
        lines[-1] += f" At an assumed {result['assumed_utilisation']:.0%} of the peak rate, training takes {hours:.2g}"
        lines[-1] += " hours; the other stages come on top." if is_merge else " hours."
    if collectives := result["collectives_per_step"]:
        kinds = (f"{own['count']:,} {kind} ({format_bytes(own['bytes'])})" for kind, own in collectives.items())
        lines.append(f"Collectives a step, with a device's results: {', '.join(kinds)}.")
    smallest = result["smallest_fitting"]
    lines.append(f"By estimate, the smallest that fits is {smallest}." if smallest else "No size of this chip fits.")
    if not result["fits"]:
        rank = result["rank_that_fits"]
        advice = f"By estimate, it fits here with --set rank={rank}." if rank else "No rank fits here with this batch."
        lines += [advice] * is_merge
        lines.append(
            "A higher accumulate, or a lower max_length, shrinks what training needs beside the frozen arrays."
        )
    return lines


def _source(result: Mapping[str, Any]) -> str:
    if result["compiled"]:
        return "Compiled with the TPU compiler."
    is_missing = result["topology"].startswith("v") and not result["could_compile"]
    return "This is an estimate." + " Install the tpu extra to compile instead." * is_missing
