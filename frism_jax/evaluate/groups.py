"""MM4's score, for any groups of questions: how many groups have at least n right. Pure."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from frism_jax import stats
from frism_jax.evaluate.metrics import Prediction, by_unit, clusters_of


def _groups(predictions: Sequence[Prediction]) -> list[list[Prediction]]:
    """None, unless every question is in a group, and all groups have one size."""
    found: dict[str | None, list[Prediction]] = {}
    for prediction in by_unit(predictions).values():
        found.setdefault(prediction.question.group, []).append(prediction)
    sizes = {len(group) for group in found.values()}
    return list(found.values()) if None not in found and len(sizes) == 1 and sizes != {1} else []


def _right(groups: Sequence[Sequence[Prediction]]) -> np.ndarray:
    return np.array([sum(prediction.score == 1 for prediction in group) for group in groups])


def _clusters(groups: Sequence[Sequence[Prediction]], predictions: Sequence[Prediction]) -> list[int]:
    cluster = clusters_of(predictions)
    return [cluster[group[0].question.unit] for group in groups]


def group_scores(predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    """For each n: the `count` of groups, their `share` with its interval, and the share that guessing gives."""
    if not (groups := _groups(predictions)):
        return []
    right, clusters = _right(groups), _clusters(groups, predictions)
    chances = _chances(groups, collections.Counter(prediction.question.unit for prediction in predictions))
    return [
        {
            "n": n,
            "count": int((right >= n).sum()),
            "groups": len(groups),
            "share": dataclasses.asdict(stats.score(right >= n, clusters)),
            "chance": None if chances is None else float(chances[n:].sum()),
        }
        for n in range(1, len(groups[0]) + 1)
    ]


def _chances(groups: Sequence[Sequence[Prediction]], asked: Mapping[str, int]) -> np.ndarray | None:
    """Of each number right, for one who guesses every reply anew. None if some question has no options."""
    options = [[2 if p.question.kind == "yes_no" else sum(map(bool, p.question.choices)) for p in g] for g in groups]
    if not np.all(options):
        return None
    right = np.array(options, float) ** -np.array([[asked[p.question.unit] for p in group] for group in groups])
    return np.mean([functools.reduce(np.convolve, ([1 - p, p] for p in own), np.ones(1)) for own in right], axis=0)


def group_differences(first: Sequence[Prediction], second: Sequence[Prediction]) -> list[dict[str, Any]]:
    """For each n, the paired difference of two models' shares."""
    if not (groups := _groups(first)):
        return []
    ours, theirs, clusters = _right(groups), _right(_groups(second)), _clusters(groups, first)
    return [
        dataclasses.asdict(stats.difference(ours >= n, theirs >= n, clusters)) for n in range(1, len(groups[0]) + 1)
    ]
