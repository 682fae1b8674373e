"""Our merges beside mergekit's and a plain copy, on three 360M checkpoints, taking turns in one run."""

import statistics
from pathlib import Path

import typer

from benchmarks.checkpoints import prepare, write_recipe
from benchmarks.processes import Cost, copy, frism, measure


def _median(costs: tuple[Cost, ...]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def main(mergekit_yaml: Path, work: Path, repeats: int = 3, methods: str = "task_arithmetic,ties,dare_ties") -> None:
    """MERGEKIT_YAML is mergekit's command, in its own environment. WORK needs 4 GB."""
    folders, out = prepare("360M", work), work / "out"
    print("| Method | mergekit | frism-jax | Speed | Share of its memory | Times a copy's time |\n" + "|---" * 6 + "|")
    for method in methods.split(","):
        recipe = write_recipe(method, folders)
        runs = [
            (measure([mergekit_yaml, recipe, out], out), frism(recipe, out=out), copy(folders[0], out))
            for _ in range(repeats)
        ]
        theirs, ours, copied = map(_median, zip(*runs, strict=True))
        ratios = [peer.seconds / own.seconds for peer, own, _ in runs]
        print(
            f"| `{method}` | {theirs.seconds:.1f} s, {theirs.gigabytes:.2f} GB | {ours.seconds:.1f} s, "
            f"{ours.gigabytes:.2f} GB | {theirs.seconds / ours.seconds:.1f}x ({min(ratios):.1f} to {max(ratios):.1f}) "
            f"| {ours.gigabytes / theirs.gigabytes:.0%} | {ours.seconds / copied.seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
