"""From episodes' outcomes to accuracies, tests and a verdict."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import chi2_contingency

from frism_jax import stats
from frism_jax.methods.lsc.probing import Outcome

MEASURES = ("ceiling", "final", "generative")
FEWEST, FEWEST_GROUPS = 50, 25
"""With fewer episodes the paper's rule can miss a difference of 20 points."""
_CONSTANT = 0.95
"""An answer that takes this share of the replies with an answer is called constant."""


def margin_of_error(accuracy: float, count: int) -> float:
    return 1.96 * math.sqrt(accuracy * (1 - accuracy) / count)


def compared(first: Sequence[bool], second: Sequence[bool], groups: Sequence[str]) -> dict[str, Any]:
    """The paired difference, which is McNemar's test for independent episodes, and the paper's two tests."""
    change = stats.difference(first, second, groups)
    threshold = math.hypot(*(margin_of_error(float(np.mean(own)), len(own)) for own in (first, second)))
    table = np.bincount(2 * np.array(first, int) + np.array(second, int), minlength=4).reshape(2, 2)
    is_defined = table.sum(axis=0).all() and table.sum(axis=1).all()
    statistic, p_value = map(float, chi2_contingency(table, correction=True)[:2]) if is_defined else (None, None)
    return dataclasses.asdict(change) | {
        "threshold": threshold,
        "significant": abs(change.value) > threshold,
        "mcnemar_p_value": stats.paired(first, second).p_value,
        "chi_squared": statistic,
        "chi_squared_p_value": p_value,
    }


def are_too_few(groups: Sequence[str]) -> bool:
    return len(groups) < FEWEST or len(set(groups)) < FEWEST_GROUPS


def verdict(right: Mapping[str, Sequence[bool]], groups: Sequence[str], commonest: float = 0.5) -> str:
    """By the paper's rule. `fails_to_see` and `too_few` are ours. `commonest` is the share of the commoner label."""
    if are_too_few(groups):
        return "too_few"
    generative, final = (compared(right[name], right["ceiling"], groups) for name in ("generative", "final"))
    if generative["significant"] and generative["value"] > 0 and _beats(commonest, right["generative"], groups):
        return "better_separability" if final["significant"] and final["value"] > 0 else "non_linear"
    if not _beats(0.5, right["ceiling"], groups):
        return "fails_to_see"
    return "alignment_gap" if generative["significant"] and generative["value"] < 0 else "at_ceiling"


def _beats(chance: float, right: Sequence[bool], groups: Sequence[str]) -> bool:
    return (stats.score(right, groups).low or 0) > chance


def _columns(outcomes: Sequence[Outcome]) -> tuple[dict[str, list[bool]], list[str]]:
    right = {name: [own.right[name] for own in outcomes] for name in MEASURES}
    return right, [own.episode.group for own in outcomes]


def _scores(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    right, groups = _columns(outcomes)
    intervals = {name: dataclasses.asdict(stats.score(own, groups)) for name, own in right.items()}
    return {"n": len(outcomes), **{name: own["value"] for name, own in intervals.items()}, "intervals": intervals}


def summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    right, groups = _columns(outcomes)
    answers = [own.answer for own in outcomes if own.answer is not None]
    is_constant = len(answers) > 1 and max(sum(answers), answers.count(False)) >= _CONSTANT * len(answers)
    categories = sorted({own.episode.category for own in outcomes} - {""})
    by_layer = (np.array([own.margins for own in outcomes]) > 0).T
    positive = float(np.mean([own.episode.is_positive for own in outcomes]))
    paired = [own for own in outcomes if own.episode.captions]
    found = _scores(outcomes) | {
        "verdict": "captions" if paired else verdict(right, groups, max(positive, 1 - positive)),
        "positive_share": positive,
        "against_ceiling": {name: compared(right[name], right["ceiling"], groups) for name in MEASURES[1:]},
        "answers": {"positive": sum(answers), "negative": answers.count(False), "none": len(outcomes) - len(answers)},
        "truncated": sum(own.answer is None and not own.stopped for own in outcomes),
        "constant_answer": is_constant,
        "by_layer": [dataclasses.asdict(stats.score(own, groups)) for own in by_layer],
        "categories": {name: _scores([own for own in outcomes if own.episode.category == name]) for name in categories},
    }
    return found | ({"winoground": {name: _winoground(paired, name) for name in MEASURES}} if paired else {})


def _winoground(outcomes: Sequence[Outcome], measure: str) -> dict[str, Any]:
    """An item scores if both its text choices are right; both its image choices; or, as a group, all four."""
    scores: dict[str, dict[str, bool]] = {"text": {}, "image": {}, "group": {}}
    for own in outcomes:
        for items in (scores[own.episode.category], scores["group"]):
            items[own.episode.group] = items.get(own.episode.group, True) and own.right[measure]
    return {kind: dataclasses.asdict(stats.score([*items.values()], [*items])) for kind, items in scores.items()}


def differences(first: Sequence[Outcome], second: Sequence[Outcome]) -> dict[str, Any]:
    (ours, groups), (theirs, _) = _columns(first), _columns(second)
    return {name: compared(ours[name], theirs[name], groups) for name in MEASURES}
