"""Aggregates scored replies into accuracies with confidence intervals. The functions are pure.

In circular evaluation a question is asked once for each rotation of its options. The rotations share a `Question.unit`,
and count as one question with the lowest of their scores. Questions that share an image are not independent, so they
form one cluster in every interval and test.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from frism_jax import stats
from frism_jax.data.answers import YES_OR_NO
from frism_jax.data.question import Question
from frism_jax.evaluate.splits import image_groups

_NO_CATEGORY = "(none)"


class Prediction(NamedTuple):
    """A model's reply to one question, with its score."""

    question: Question
    reply: str
    token_ids: list[int] | None
    """None for a saved reply that came without them."""
    stopped: bool
    """Whether the reply ended with a stop token, and not at the token limit."""
    answer: str | None
    """What was read from the reply, or None if it gave no answer."""
    score: float
    opening: str = ""
    """The thinking tag, if the prompt opened it for the model. The reply is read as following it."""


def worst_rotations(predictions: Sequence[Prediction]) -> dict[str, Prediction]:
    """Returns, for each question's `unit`, the first of its rotations that has the lowest score."""
    worst: dict[str, Prediction] = {}
    for prediction in predictions:
        unit = prediction.question.unit
        if unit not in worst or prediction.score < worst[unit].score:
            worst[unit] = prediction
    return worst


def cluster_indices(predictions: Sequence[Prediction]) -> dict[str, int]:
    """Returns, for each question's `unit`, the index of its cluster."""
    clusters = image_groups([prediction.question for prediction in predictions])
    return {question.unit: index for index, cluster in enumerate(clusters) for question in cluster}


def _question_scores(predictions: Sequence[Prediction]) -> list[float]:
    return [prediction.score for prediction in worst_rotations(predictions).values()]


def _question_clusters(predictions: Sequence[Prediction]) -> list[int]:
    """Returns the index of each question's cluster, in the order of `_question_scores`."""
    cluster_of_unit = cluster_indices(predictions)
    return [cluster_of_unit[unit] for unit in worst_rotations(predictions)]


def accuracy(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Returns the number of questions `n`, their mean score `accuracy`, and its 95% interval `low` to `high`."""
    scores = _question_scores(predictions)
    estimate = stats.score(scores, _question_clusters(predictions))
    return {"n": len(scores), "accuracy": estimate.value, "low": estimate.low, "high": estimate.high}


def summary(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Returns the `accuracy`, counts and lengths of the replies and, if all are yes or no, precision and recall."""
    lengths = [len(prediction.token_ids) for prediction in predictions if prediction.token_ids is not None]
    result = accuracy(predictions) | {
        "replies": len(predictions),
        "unanswered": sum(prediction.answer is None for prediction in predictions),
        "truncated": sum(not prediction.stopped for prediction in predictions),
        "mean_tokens": float(np.mean(lengths)) if lengths else None,
        "median_tokens": float(np.median(lengths)) if lengths else None,
    }
    if all(prediction.question.kind == "yes_no" for prediction in predictions):
        result |= _yes_or_no_metrics(predictions)
    return result


def _yes_or_no_metrics(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Returns POPE's metrics with their intervals. Yes is the positive class, and an undefined metric is None."""
    predicted_yes = np.array([prediction.answer == "yes" for prediction in predictions], bool)
    references = [YES_OR_NO[prediction.question.answers[0].lower()] for prediction in predictions]
    actually_yes = np.array([reference == "yes" for reference in references], bool)
    clusters = [prediction.question.example.group for prediction in predictions]

    def proportion(event: Bool[np.ndarray, " replies"], among: Bool[np.ndarray, " replies"]) -> dict[str, Any] | None:
        indices = np.flatnonzero(among)
        if len(indices) == 0:
            return None
        estimate = stats.score(event[indices].astype(float), [clusters[index] for index in indices])
        return dataclasses.asdict(estimate)

    # F1 is no proportion, but the Jaccard index J is. F1 = 2J / (1 + J) rises with J, so J's interval carries over.
    jaccard = proportion(predicted_yes & actually_yes, among=predicted_yes | actually_yes)
    f1 = None if jaccard is None else {key: 2 * value / (1 + value) for key, value in jaccard.items()}
    return {
        "precision": proportion(actually_yes, among=predicted_yes),
        "recall": proportion(predicted_yes, among=actually_yes),
        "f1": f1,
        "yes_share": proportion(predicted_yes, among=np.ones_like(predicted_yes)),
    }


def accuracy_by_category(predictions: Sequence[Prediction]) -> dict[str, dict[str, Any]]:
    """Returns the `accuracy` of each category, in alphabetical order, or nothing if no question has a category."""
    if not any(prediction.question.category for prediction in predictions):
        return {}
    categories: dict[str, list[Prediction]] = {}
    for prediction in predictions:
        categories.setdefault(prediction.question.category or _NO_CATEGORY, []).append(prediction)
    return {name: accuracy(categories[name]) for name in sorted(categories)}


def difference(first: Sequence[Prediction], second: Sequence[Prediction]) -> dict[str, Any]:
    """Returns the first model's accuracy minus the second's, with a paired test, as a dictionary of `stats.Difference`.

    Both models must have answered the same questions in the same order.
    """
    paired = stats.difference(_question_scores(first), _question_scores(second), _question_clusters(first))
    return dataclasses.asdict(paired)


def won_and_lost(
    first: Sequence[Prediction], second: Sequence[Prediction]
) -> dict[str, list[tuple[Prediction, Prediction]]]:
    """Returns the questions that the first model "won" and "lost" against the second, as pairs of their replies.

    A pair holds both replies to the rotation that decided the question, which is the losing model's worst.
    """
    pairs_by_unit: dict[str, list[tuple[Prediction, Prediction]]] = {}
    for pair in zip(first, second, strict=True):
        pairs_by_unit.setdefault(pair[0].question.unit, []).append(pair)

    won = []
    lost = []
    for pairs in pairs_by_unit.values():
        worst_for_first = min(pairs, key=lambda pair: pair[0].score)
        worst_for_second = min(pairs, key=lambda pair: pair[1].score)
        first_score = worst_for_first[0].score
        second_score = worst_for_second[1].score
        if first_score > second_score:
            won.append(worst_for_second)
        elif first_score < second_score:
            lost.append(worst_for_first)
    return {"won": won, "lost": lost}
