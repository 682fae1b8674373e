"""Times the merges without training beside mergekit, and beside the disk."""

import functools
import shutil
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import typer

from benchmarks import synthetic
from benchmarks.checkpoints import model_folders, write_checkpoints, write_once, write_recipe
from benchmarks.processes import Cost, measure_merge, measure_reading_and_writing, measure_writing
from benchmarks.tables import print_header, print_row

_SIZE = "360M"
_METHODS = "task_arithmetic,dare_ties,ties,della"
_DEPTHS = (1, 10)
"""At 7B width ten layers make two shards, so the merge also pays for being able to resume."""
_SECONDS_PER_FIGURE = 25
"""A measurement is not repeated once its runs have taken this long. Long runs vary the least."""


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(
        seconds=statistics.median(cost.seconds for cost in costs),
        gigabytes=statistics.median(cost.gigabytes for cost in costs),
    )


def _in_turns(measures: Sequence[Callable[[], Cost]], repeats: int) -> list[list[Cost]]:
    """Returns each measurement's costs. They take turns, so that a change in the machine's load affects them alike."""
    all_costs: list[list[Cost]] = [[] for _ in measures]
    for _ in range(repeats):
        for measure, costs in zip(measures, all_costs, strict=True):
            if sum(cost.seconds for cost in costs) < _SECONDS_PER_FIGURE:
                costs.append(measure())
    return all_costs


def _describe(costs: Sequence[Cost]) -> str:
    """Returns the median time with its range, and the median of the peak memory."""
    median = _median(costs)
    seconds = [cost.seconds for cost in costs]
    spread = f"{min(seconds):.1f} to {max(seconds):.1f}" if len(costs) > 1 else "one run"
    return f"{median.seconds:.1f} s ({spread}), {median.gigabytes:.2f} GB"


def _beside_mergekit(mergekit_yaml: Path, work: Path, methods: Sequence[str], repeats: int) -> None:
    write_once(work / _SIZE, lambda: write_checkpoints(_SIZE, work))
    folders = model_folders(_SIZE, work)
    out = work / "out"
    for path in (work / _SIZE).glob("*/*.safetensors"):  # Both tools find their inputs in the page cache.
        path.read_bytes()
    print_header(["Method", "mergekit", "frism-jax", "Speed", "Share of its memory"])
    for method in methods:
        recipe = write_recipe(method, folders)
        run_theirs = functools.partial(measure_writing, [mergekit_yaml, recipe, out], out)
        run_ours = functools.partial(measure_merge, recipe, out=out)
        their_costs, our_costs = _in_turns([run_theirs, run_ours], repeats)
        speed = _median(their_costs).seconds / _median(our_costs).seconds
        memory_share = _median(our_costs).gigabytes / _median(their_costs).gigabytes
        print_row([f"`{method}`", _describe(their_costs), _describe(our_costs), f"{speed:.1f}x", f"{memory_share:.1%}"])


def _beside_the_disk(models: Path, out: Path, repeats: int) -> list[str]:
    """Returns the cells of task arithmetic beside reading and writing alone. Both start with an empty page cache."""

    def read_and_write() -> Cost:
        synthetic.evict_from_page_cache(models)
        return measure_reading_and_writing([models / "base", models / "donor"], models / "vlm", out)

    def merge() -> Cost:
        synthetic.evict_from_page_cache(models)
        return measure_merge(*synthetic.merge_flags(models, "task_arithmetic"), out=out)

    disk_costs, our_costs = _in_turns([read_and_write, merge], repeats)
    ratio = _median(our_costs).seconds / _median(disk_costs).seconds
    return [_describe(disk_costs), _describe(our_costs), f"{ratio:.2f}"]


def main(
    mergekit_yaml: Path,
    work: Path,
    repeats: int = 3,
    tables: str = "mergekit,disk",
    methods: str = _METHODS,
) -> None:
    """Prints the time and the peak memory of whole processes, each with an empty compilation cache.

    MERGEKIT_YAML is the path of mergekit's command, which is installed in a separate environment. WORK needs 32 GB,
    or 4 GB for the table `mergekit` alone. The inputs stay there for the next run. METHODS are those to compare with
    mergekit.
    """
    out = work / "out"
    if "mergekit" in tables.split(","):
        _beside_mergekit(mergekit_yaml, work, methods.split(","), repeats)
        print()
    if "disk" in tables.split(","):
        print_header(["Layers, at 7B width", "Reading and writing", "`task_arithmetic`", "Ratio"])
        for depth in _DEPTHS:
            models = synthetic.models_under(work, synthetic.QWEN_7B, depth)
            print_row([str(depth), *_beside_the_disk(models, out, repeats)])
    shutil.rmtree(out, ignore_errors=True)


if __name__ == "__main__":
    typer.run(main)
