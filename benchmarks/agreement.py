"""Compares our merges of real checkpoints with mergekit's.

Deterministic methods are compared entry by entry. Random methods draw other masks than mergekit does, so they are
compared by statistics of their updates.
"""

import collections
import filecmp
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import typer
from jaxtyping import Bool, Float, Int

from benchmarks.checkpoints import DENSITY, GAMMA, write_checkpoints, write_recipe
from benchmarks.processes import measure_merge, measure_writing
from benchmarks.tables import print_row
from conversion.checkpoint import Checkpoint
from conversion.source import locate

_DETERMINISTIC_METHODS = (
    "linear",
    "task_arithmetic",
    "slerp",
    "model_stock",
    "ties",
    "breadcrumbs",
    "breadcrumbs_ties",
)
_RANDOM_METHODS = ("dare_linear", "dare_ties", "della", "della_linear")
_ALL_METHODS = ",".join(_DETERMINISTIC_METHODS + _RANDOM_METHODS)
_SIGN_BIT = 0x8000
_MAGNITUDE_BITS = 0x7FFF


def _read_float32(checkpoint: Checkpoint, name: str) -> Float[np.ndarray, "*shape"]:
    return checkpoint.read(name).astype(np.float32)


def _bfloat16_ordinals(values: Float[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """Numbers bfloat16 values in their order, so that neighbouring values get consecutive integers."""
    bits = values.view(np.uint16).astype(np.int32)
    return np.where(bits & _SIGN_BIT, -(bits & _MAGNITUDE_BITS), bits)


def _tied_at_a_threshold(method: str, delta: Float[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """Marks the entries whose magnitude occurs on both sides of a threshold. Either choice among them is correct."""
    magnitudes = np.abs(delta)
    descending = np.sort(magnitudes, axis=None)[::-1]
    keep_count = math.floor(DENSITY * delta.size)
    if method == "ties":
        cuts = [keep_count]
    else:
        outlier_count = math.floor(GAMMA * delta.size)
        cuts = [outlier_count, outlier_count + keep_count]
    tied_magnitudes = [descending[cut] for cut in cuts if cut > 0 and descending[cut] == descending[cut - 1]]
    return np.isin(magnitudes, tied_magnitudes)


def _compare_entries(method: str, inputs: Sequence[Checkpoint], ours: Checkpoint, theirs: Checkpoint) -> list[str]:
    """Returns the table cells of a deterministic method. `inputs` are the base and then the donors.

    The cells are the fraction of entries that are tied at a threshold and, of the other entries: the fraction that are
    identical, the number that are over one bfloat16 step apart, and the largest error among those, relative to the
    entry's largest input.
    """
    counts: collections.Counter[str] = collections.Counter()
    worst_error = 0.0
    for name in ours.specs:
        base, *donors = (_read_float32(checkpoint, name) for checkpoint in inputs)
        our_tensor = ours.read(name)
        their_tensor = theirs.read(name)

        is_tied = np.zeros(base.shape, bool)
        if "ties" in method or "breadcrumbs" in method:
            for donor in donors:
                is_tied |= _tied_at_a_threshold(method, donor - base)
        steps_apart = np.abs(_bfloat16_ordinals(our_tensor) - _bfloat16_ordinals(their_tensor))
        is_identical = (steps_apart == 0) & ~is_tied
        is_far = (steps_apart > 1) & ~is_tied
        counts.update(all=base.size, tied=is_tied.sum(), identical=is_identical.sum(), far=is_far.sum())

        errors = np.abs(our_tensor[is_far].astype(np.float32) - their_tensor[is_far].astype(np.float32))
        largest_inputs = np.max(np.abs([tensor[is_far] for tensor in (base, *donors)]), axis=0)
        worst_error = max(worst_error, np.max(errors / largest_inputs, initial=0))

    tied_fraction = counts["tied"] / counts["all"]
    identical_fraction = counts["identical"] / (counts["all"] - counts["tied"])
    return [f"{tied_fraction:.2%}", f"{identical_fraction:.3%}", f"{counts['far']:,}", f"{worst_error:.0e}"]


def _update_statistics(base: Checkpoint, donor: Checkpoint, merged: Checkpoint) -> list[float]:
    """Returns five statistics of the update `merged - base`, over all tensors.

    The first two are the fractions of entries that changed where the donor's delta is small, and where it is large
    (above its row's median). The others are the update's L1 norm, its L2 norm, and its cosine with the delta.
    """
    sums: dict[str, float] = collections.defaultdict(float)
    for name in base.specs:
        base_tensor = _read_float32(base, name)
        delta = _read_float32(donor, name) - base_tensor
        update = _read_float32(merged, name) - base_tensor
        is_large = np.abs(delta) > np.median(np.abs(delta), axis=-1, keepdims=True)
        is_changed = update != 0
        terms = {
            "small": ~is_large,
            "large": is_large,
            "small_changed": is_changed & ~is_large,
            "large_changed": is_changed & is_large,
            "absolute_update": np.abs(update),
            "squared_update": update**2,
            "squared_delta": delta**2,
            "product": update * delta,
        }
        for key, term in terms.items():
            sums[key] += term.sum(dtype=np.float64)
    return [
        sums["small_changed"] / sums["small"],
        sums["large_changed"] / sums["large"],
        sums["absolute_update"],
        sums["squared_update"] ** 0.5,
        sums["product"] / (sums["squared_update"] * sums["squared_delta"]) ** 0.5,
    ]


def _compare_statistics(inputs: Sequence[Checkpoint], ours: Checkpoint, theirs: Checkpoint) -> list[str]:
    """Returns the table cells of a random method, each as "ours / theirs". The delta is the first donor's."""
    base, first_donor = inputs[:2]
    our_statistics = _update_statistics(base, first_donor, ours)
    their_statistics = _update_statistics(base, first_donor, theirs)
    return [f"{our:.4g} / {their:.4g}" for our, their in zip(our_statistics, their_statistics, strict=True)]


def main(mergekit_yaml: Path, work: Path, size: str = "135M", methods: str = _ALL_METHODS) -> None:
    """Merges SmolLM2 checkpoints with both tools, and prints a table row for each method.

    MERGEKIT_YAML is the path of mergekit's command, which is installed in a separate environment.
    """
    folders = write_checkpoints(size, work)
    inputs = [Checkpoint(locate(folder)) for folder in folders]
    our_out = work / "ours"
    their_out = work / "theirs"
    repeated_out = work / "again"

    print("Deterministic: tied at a cut | identical, of the rest | over one step apart | their worst, over the inputs")
    print("Random, ours / theirs: moved, small deltas | moved, large deltas | L1 | L2 | cosine | repeats")
    for method in methods.split(","):
        recipe = write_recipe(method, folders)
        measure_merge(recipe, out=our_out)
        measure_writing([mergekit_yaml, recipe, their_out], their_out)
        ours = Checkpoint(locate(our_out))
        theirs = Checkpoint(locate(their_out))
        if method in _DETERMINISTIC_METHODS:
            cells = _compare_entries(method, inputs, ours, theirs)
        else:
            measure_merge(recipe, out=repeated_out)
            is_repeatable = filecmp.cmp(
                our_out / "model.safetensors", repeated_out / "model.safetensors", shallow=False
            )
            cells = [*_compare_statistics(inputs, ours, theirs), str(is_repeatable)]
        print_row([f"`{method}`", *cells])


if __name__ == "__main__":
    typer.run(main)
