"""From marked replies to scores with intervals. Pure."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from frism_jax import stats
from frism_jax.data.answers import YES_OR_NO
from frism_jax.data.questions import Question
from frism_jax.evaluate.splits import image_groups


class Prediction(NamedTuple):
    question: Question
    reply: str
    token_ids: list[int] | None
    """None for a saved reply that came without them."""
    stopped: bool
    answer: str | None
    score: float
    opening: str = ""
    """The thinking tag, if the prompt opened it for the model. The reply is read as following it."""


def by_unit(predictions: Sequence[Prediction]) -> dict[str, Prediction]:
    """For each question, the worst of its rotations."""
    worst: dict[str, Prediction] = {}
    for prediction in predictions:
        if (unit := prediction.question.unit) not in worst or prediction.score < worst[unit].score:
            worst[unit] = prediction
    return worst


def clusters_of(predictions: Sequence[Prediction]) -> dict[str, int]:
    groups = image_groups([prediction.question for prediction in predictions])
    return {question.unit: number for number, group in enumerate(groups) for question in group}


def _scores(predictions: Sequence[Prediction]) -> tuple[list[float], list[int]]:
    """Each question's score, and the number of its cluster."""
    cluster, units = clusters_of(predictions), by_unit(predictions)
    return [prediction.score for prediction in units.values()], [cluster[unit] for unit in units]


def accuracy(predictions: Sequence[Prediction]) -> dict[str, Any]:
    values, clusters = _scores(predictions)
    estimate = stats.score(values, clusters)
    return {"n": len(values), "accuracy": estimate.value, "low": estimate.low, "high": estimate.high}


def summary(predictions: Sequence[Prediction]) -> dict[str, Any]:
    lengths = [len(prediction.token_ids) for prediction in predictions if prediction.token_ids is not None]
    found = accuracy(predictions) | {
        "replies": len(predictions),
        "unanswered": sum(prediction.answer is None for prediction in predictions),
        "truncated": sum(not prediction.stopped for prediction in predictions),
        "mean_tokens": float(np.mean(lengths)) if lengths else None,
        "median_tokens": float(np.median(lengths)) if lengths else None,
    }
    return found | (_detection(predictions) if all(p.question.kind == "yes_no" for p in predictions) else {})


def _detection(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """POPE's figures, with yes as the positive class. F1 is 2J / (1 + J) of the Jaccard index, a proportion."""
    said = np.array([p.answer == "yes" for p in predictions], float)
    true = np.array([YES_OR_NO[p.question.answers[0].lower()] == "yes" for p in predictions], float)
    groups = [prediction.question.example.group for prediction in predictions]

    def share(values: np.ndarray, among: np.ndarray) -> dict[str, Any] | None:
        kept = np.flatnonzero(among)
        return dataclasses.asdict(stats.score(values[kept], [groups[n] for n in kept])) if len(kept) else None

    overlap = share(said * true, said + true)
    f1 = overlap and {key: 2 * value / (1 + value) for key, value in overlap.items()}
    return {"precision": share(true, said), "recall": share(said, true), "f1": f1, "yes_share": share(said, said >= 0)}


def by_category(predictions: Sequence[Prediction]) -> dict[str, dict[str, Any]]:
    parts: dict[str, list[Prediction]] = {}
    if any(prediction.question.category for prediction in predictions):
        for prediction in predictions:
            parts.setdefault(prediction.question.category or "(none)", []).append(prediction)
    return {name: accuracy(parts[name]) for name in sorted(parts)}


def difference(first: Sequence[Prediction], second: Sequence[Prediction]) -> dict[str, Any]:
    """Of two models on the same questions, in the same order."""
    (ours, clusters), (theirs, _) = _scores(first), _scores(second)
    return dataclasses.asdict(stats.difference(ours, theirs, clusters))


def changed(
    first: Sequence[Prediction], second: Sequence[Prediction]
) -> dict[str, list[tuple[Prediction, Prediction]]]:
    """The questions that the first model won and lost, each with both replies to the rotation that decided it."""
    pairs = {id(ours): (ours, theirs) for ours, theirs in zip(first, second, strict=True)}
    pairs |= {id(theirs): (ours, theirs) for ours, theirs in zip(first, second, strict=True)}
    worst = list(zip(by_unit(first).values(), by_unit(second).values(), strict=True))
    return {
        "won": [pairs[id(theirs)] for ours, theirs in worst if ours.score > theirs.score],
        "lost": [pairs[id(ours)] for ours, theirs in worst if ours.score < theirs.score],
    }
