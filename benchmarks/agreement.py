"""Compares our outputs with mergekit's, entry by entry, on real checkpoints."""

import collections
import filecmp
import math
from pathlib import Path

import numpy as np
import typer

from benchmarks.checkpoints import DENSITY, GAMMA, prepare, write_recipe
from benchmarks.processes import frism, measure
from conversion.reader import Checkpoint
from conversion.source import locate

EXACT = "linear,task_arithmetic,slerp,model_stock,ties,breadcrumbs,breadcrumbs_ties"
RANDOM = "dare_linear,dare_ties,della,della_linear"


def _steps(values: np.ndarray) -> np.ndarray:
    """Each bfloat16 value's place on the number line."""
    bits = values.view(np.uint16).astype(np.int32)
    return np.where(bits & 0x8000, -(bits & 0x7FFF), bits)


def _tied(method: str, delta: np.ndarray) -> np.ndarray:
    """The entries whose magnitude lies on both sides of a cut."""
    sizes = np.abs(delta)
    order, kept = np.sort(sizes, axis=None)[::-1], math.floor(DENSITY * delta.size)
    cuts = [kept] if method == "ties" else [dropped := math.floor(GAMMA * delta.size), dropped + kept]
    return np.isin(sizes, [order[cut] for cut in cuts if cut and order[cut] == order[cut - 1]])


def _exact(method: str, inputs: list[Checkpoint], ours: Checkpoint, theirs: Checkpoint) -> str:
    counts: collections.Counter[str] = collections.Counter()
    worst = 0.0
    for name in ours.specs:
        (base, *donors), a, b = (m.read(name).astype(np.float32) for m in inputs), ours.read(name), theirs.read(name)
        apart, tied = np.abs(_steps(a) - _steps(b)), np.zeros(base.shape, bool)
        if "ties" in method or "breadcrumbs" in method:
            tied = np.logical_or(*(_tied(method, donor - base) for donor in donors))
        far = (apart > 1) & ~tied
        counts.update(all=a.size, tied=tied.sum(), same=np.sum((apart == 0) & ~tied), far=far.sum())
        size = np.max(np.abs([base[far], *(donor[far] for donor in donors)]), axis=0)
        worst = max(worst, np.max(np.abs(a[far].astype(np.float32) - b[far].astype(np.float32)) / size, initial=0))
    share = counts["same"] / (counts["all"] - counts["tied"])
    return f"{counts['tied'] / counts['all']:.2%} | {share:.3%} | {counts['far']:,} | {worst:.0e}"


def _statistics(inputs: list[Checkpoint], merged: Checkpoint) -> list[float]:
    """Shares of entries that moved where the first donor's delta is small and large; the update's norms; a cosine."""
    sums = np.zeros(8)
    for name in inputs[0].specs:
        base, donor, new = (model.read(name).astype(np.float32) for model in (*inputs[:2], merged))
        delta, update = donor - base, new - base
        large, moved = np.abs(delta) > np.median(np.abs(delta), axis=-1, keepdims=True), update != 0
        parts = moved & ~large, ~large, moved & large, large, np.abs(update), update**2, delta**2, update * delta
        sums += [part.sum(dtype=np.float64) for part in parts]
    return [sums[0] / sums[1], sums[2] / sums[3], sums[4], sums[5] ** 0.5, sums[7] / (sums[5] * sums[6]) ** 0.5]


def main(mergekit_yaml: Path, work: Path, size: str = "135M", methods: str = f"{EXACT},{RANDOM}") -> None:
    """MERGEKIT_YAML is mergekit's command, in its own environment."""
    folders = prepare(size, work)
    inputs, outs = [Checkpoint(locate(folder)) for folder in folders], [work / "ours", work / "theirs", work / "again"]
    print("Deterministic: tied at a cut | identical, of the rest | over one step apart | their worst, over the inputs")
    print("Random, ours / theirs: moved, small deltas | moved, large deltas | L1 | L2 | cosine | repeats")
    for method in methods.split(","):
        recipe = write_recipe(method, folders)
        frism(recipe, out=outs[0])
        measure([mergekit_yaml, recipe, outs[1]], outs[1])
        ours, theirs = (Checkpoint(locate(out)) for out in outs[:2])
        if method in EXACT.split(","):
            print(f"| `{method}` | {_exact(method, inputs, ours, theirs)} |", flush=True)
            continue
        frism(recipe, out=outs[2])
        repeats = filecmp.cmp(outs[0] / "model.safetensors", outs[2] / "model.safetensors", shallow=False)
        pairs = zip(_statistics(inputs, ours), _statistics(inputs, theirs), strict=True)
        print(f"| `{method}` | {' | '.join(f'{a:.4g} / {b:.4g}' for a, b in pairs)} | {repeats} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
