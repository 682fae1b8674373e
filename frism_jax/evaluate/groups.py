"""The score of the MM4 protocol, for any groups of questions: how many groups have at least n correct answers."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from frism_jax import stats
from frism_jax.data.question import Question
from frism_jax.evaluate.metrics import Prediction, cluster_indices, worst_rotations

Group = Sequence[Prediction]
"""One prediction for each question of a group."""


def group_scores(predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    """Returns a score for each `n` from 1 to the groups' size, or an empty list if the questions form no groups.

    `count` of the `groups` have at least `n` correct answers. `share` is that fraction with its interval, and `chance`
    is the fraction that random guessing gives, or None if some question has no options.
    """
    groups = _equal_groups(predictions)
    if not groups:
        return []
    correct_counts = _correct_counts(groups)
    clusters = _group_clusters(groups, predictions)
    by_guessing = _guessing_distribution(groups, predictions)
    return [
        {
            "n": n,
            "count": int((correct_counts >= n).sum()),
            "groups": len(groups),
            "share": dataclasses.asdict(stats.score(correct_counts >= n, clusters)),
            "chance": None if by_guessing is None else float(by_guessing[n:].sum()),
        }
        for n in range(1, len(groups[0]) + 1)
    ]


def group_differences(first: Sequence[Prediction], second: Sequence[Prediction]) -> list[dict[str, Any]]:
    """Returns, for each `n` of `group_scores`, the first model's fraction minus the second's, with a paired test."""
    groups = _equal_groups(first)
    if not groups:
        return []
    first_counts = _correct_counts(groups)
    second_counts = _correct_counts(_equal_groups(second))
    clusters = _group_clusters(groups, first)
    return [
        dataclasses.asdict(stats.difference(first_counts >= n, second_counts >= n, clusters))
        for n in range(1, len(groups[0]) + 1)
    ]


def _equal_groups(predictions: Sequence[Prediction]) -> list[Group]:
    """Returns the groups if every question is in one, and all have the same size of two or more. Otherwise none."""
    groups: dict[str | None, list[Prediction]] = {}
    for prediction in worst_rotations(predictions).values():
        groups.setdefault(prediction.question.group, []).append(prediction)
    sizes = {len(group) for group in groups.values()}
    if None in groups or len(sizes) != 1 or sizes == {1}:
        return []
    return list(groups.values())


def _correct_counts(groups: Sequence[Group]) -> Int[np.ndarray, " groups"]:
    return np.array([sum(prediction.score == 1 for prediction in group) for group in groups])


def _group_clusters(groups: Sequence[Group], predictions: Sequence[Prediction]) -> list[int]:
    """Returns the index of each group's cluster. All questions of a group are in the same cluster."""
    cluster_of_unit = cluster_indices(predictions)
    return [cluster_of_unit[group[0].question.unit] for group in groups]


def _guessing_distribution(
    groups: Sequence[Group], predictions: Sequence[Prediction]
) -> Float[np.ndarray, " group_size+1"] | None:
    """Returns the probability of each number of correct answers in a group, if every reply is an independent guess.

    A question with k options that is asked in r rotations is correct with probability k^-r. If some question has no
    options, the result is None.
    """
    rotation_counts = collections.Counter(prediction.question.unit for prediction in predictions)
    distributions = []
    for group in groups:
        option_counts = np.array([_option_count(prediction.question) for prediction in group], float)
        if not option_counts.all():
            return None
        rotations = np.array([rotation_counts[prediction.question.unit] for prediction in group])
        distribution = np.ones(1)
        for probability in option_counts**-rotations:
            distribution = np.convolve(distribution, [1 - probability, probability])
        distributions.append(distribution)
    return np.mean(distributions, axis=0)


def _option_count(question: Question) -> int:
    """Returns the number of answers to guess among. An empty choice is only a gap in the lettering."""
    if question.kind == "yes_no":
        return 2
    return sum(choice != "" for choice in question.choices)
