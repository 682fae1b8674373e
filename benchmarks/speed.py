"""Times our merges of three 360M checkpoints beside mergekit's, and beside a plain copy of one checkpoint."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import typer

from benchmarks.checkpoints import write_checkpoints, write_recipe
from benchmarks.processes import Cost, measure_copy, measure_merge, measure_writing
from benchmarks.tables import print_header, print_row


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(
        seconds=statistics.median(cost.seconds for cost in costs),
        gigabytes=statistics.median(cost.gigabytes for cost in costs),
    )


def _cells(their_costs: Sequence[Cost], our_costs: Sequence[Cost], copy_costs: Sequence[Cost]) -> list[str]:
    """Returns one method's table cells, from the cost of each repeat. The speed-up has its range over the repeats."""
    theirs = _median(their_costs)
    ours = _median(our_costs)
    speedups = [their.seconds / our.seconds for their, our in zip(their_costs, our_costs, strict=True)]
    return [
        f"{theirs.seconds:.1f} s, {theirs.gigabytes:.2f} GB",
        f"{ours.seconds:.1f} s, {ours.gigabytes:.2f} GB",
        f"{theirs.seconds / ours.seconds:.1f}x ({min(speedups):.1f} to {max(speedups):.1f})",
        f"{ours.gigabytes / theirs.gigabytes:.0%}",
        f"{ours.seconds / _median(copy_costs).seconds:.1f}",
    ]


def main(mergekit_yaml: Path, work: Path, repeats: int = 3, methods: str = "task_arithmetic,ties,dare_ties") -> None:
    """Prints the median time and peak memory of both tools for each method. WORK needs 4 GB.

    MERGEKIT_YAML is the path of mergekit's command, which is installed in a separate environment.
    """
    folders = write_checkpoints("360M", work)
    out = work / "out"
    print_header(["Method", "mergekit", "frism-jax", "Speed", "Share of its memory", "Times a copy's time"])
    for method in methods.split(","):
        recipe = write_recipe(method, folders)
        their_costs = []
        our_costs = []
        copy_costs = []
        for _ in range(repeats):  # The three take turns, so that a change in the machine's load affects them alike.
            their_costs.append(measure_writing([mergekit_yaml, recipe, out], out))
            our_costs.append(measure_merge(recipe, out=out))
            copy_costs.append(measure_copy(folders.base, out))
        print_row([f"`{method}`", *_cells(their_costs, our_costs, copy_costs)])


if __name__ == "__main__":
    typer.run(main)
