"""The table of each experiment, with MM4's score(4) and paired tests against iGVLM."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from benchmarks.tables import print_table
from frism_jax import stats

QUESTIONS_PER_SCENE = 4
Outcomes = Bool[np.ndarray, "seeds scenes questions"]
"""Which questions a model answered rightly, for each training seed."""

_COLUMNS = ("Model", "Right, %", "score(4)", "Largest p, accuracy", "Largest p, score(4)")


def print_results(outcomes: Mapping[str, Outcomes], reference: str) -> None:
    """Prints each seed's accuracy and count of wholly right scenes, and the largest p-values against `reference`.

    Each seed is tested against the same seed of the reference. The questions about one scene count as one cluster.
    """
    rows = []
    for name, right in outcomes.items():
        accuracies = ", ".join(f"{100 * of_seed.mean():.1f}" for of_seed in right)
        counts = ", ".join(str(of_seed.all(axis=1).sum()) for of_seed in right)
        p_values = np.max([_p_values(*pair) for pair in zip(outcomes[reference], right, strict=True)], axis=0)
        rows.append([name, accuracies, counts, *("" if name == reference else f"{p:.1g}" for p in p_values)])
    print_table(_COLUMNS, rows)


def _p_values(first: Bool[np.ndarray, "scenes questions"], second: Bool[np.ndarray, "scenes questions"]) -> list[float]:
    scenes = np.arange(first.size) // QUESTIONS_PER_SCENE
    accuracy = stats.difference(first.ravel(), second.ravel(), scenes.tolist())
    whole_scenes = stats.mcnemar_test([bool(scene.all()) for scene in first], [bool(scene.all()) for scene in second])
    return [accuracy.p_value, whole_scenes.p_value]
