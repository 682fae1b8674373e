"""What teacher-forced KL cannot see: a model that loops or never stops."""

import dataclasses
import statistics
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from frism_jax import stats

_NGRAM = 4
_TOLERANCE = 0.15
_SIGNIFICANCE = 0.05


@dataclasses.dataclass(frozen=True)
class Behaviour:
    stop_rate: float
    """The share of answers that ended within the token limit."""
    repetition: float
    """The mean share of an answer's 4-grams that repeat an earlier one."""
    mean_length: float


def behaviour(answers: Sequence[Sequence[int]], stop_tokens: Collection[int]) -> Behaviour:
    return Behaviour(
        statistics.fmean(answer[-1] in stop_tokens for answer in answers),
        statistics.fmean(_repetition(answer) for answer in answers),
        statistics.fmean(len(answer) for answer in answers),
    )


def _repetition(answer: Sequence[int]) -> float:
    grams = [tuple(answer[start : start + _NGRAM]) for start in range(len(answer) - _NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


class Regression(NamedTuple):
    sentence: str
    is_significant: bool
    """Whether a one-sided paired test, clustered by image, rules out chance."""


def regressions(
    before: Sequence[Sequence[int]],
    after: Sequence[Sequence[int]],
    stop_tokens: Collection[int],
    groups: Sequence[Hashable],
) -> list[Regression]:
    """Compares two models' answers to the same prompts. Returns each rate that got worse by more than 15 points."""

    def is_significant(higher: Sequence[float], lower: Sequence[float]) -> bool:
        return stats.difference(higher, lower, groups).p_value / 2 < _SIGNIFICANCE

    vlm, merged = behaviour(before, stop_tokens), behaviour(after, stop_tokens)
    found = []
    if merged.stop_rate < vlm.stop_rate - _TOLERANCE:
        ended_before, ended_after = ([answer[-1] in stop_tokens for answer in side] for side in (before, after))
        sentence = (
            f"The merged model ends {merged.stop_rate:.0%} of its answers in time; the VLM {vlm.stop_rate:.0%}. "
            "Lower scale or kl_budget or, for a model that is meant to think at length, raise max_new_tokens."
        )
        found.append(Regression(sentence, is_significant(ended_before, ended_after)))
    if merged.repetition > vlm.repetition + _TOLERANCE:
        repeated_before, repeated_after = ([_repetition(answer) for answer in side] for side in (before, after))
        sentence = (
            f"The merged model repeats {merged.repetition:.0%} of its phrases; the VLM {vlm.repetition:.0%}. "
            "Lower scale or kl_budget."
        )
        found.append(Regression(sentence, is_significant(repeated_after, repeated_before)))
    return found
