"""Checks a merged model's generated answers for what a teacher-forced KL cannot show: loops, and never stopping."""

import dataclasses
import statistics
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from frism_jax import stats

TokenIds = Sequence[int]

_NGRAM_LENGTH = 4
_TOLERANCE = 0.15
"""A rate may get worse by this much before it counts as a regression."""
_SIGNIFICANCE_LEVEL = 0.05


@dataclasses.dataclass(frozen=True)
class GenerationStats:
    """Statistics of the answers that a model generated."""

    stop_rate: float
    """The fraction of the answers that ended within the token limit."""
    repetition: float
    """The mean fraction of an answer's 4-grams that repeat an earlier one."""
    mean_length: float
    """The mean number of tokens per answer."""


class Regression(NamedTuple):
    """One way in which the merged model generates worse than the VLM."""

    message: str
    """What got worse and what to do about it, for the user."""
    is_significant: bool
    """Whether a one-sided paired test, clustered by image, rules out chance."""


def generation_stats(answers: Sequence[TokenIds], stop_tokens: Collection[int]) -> GenerationStats:
    """Returns the statistics of generated answers. An answer that ended includes its stop token."""
    return GenerationStats(
        stop_rate=statistics.fmean(_stopped(answers, stop_tokens)),
        repetition=statistics.fmean(_repetition(answer) for answer in answers),
        mean_length=statistics.fmean(len(answer) for answer in answers),
    )


def regressions(
    vlm_answers: Sequence[TokenIds],
    merged_answers: Sequence[TokenIds],
    stop_tokens: Collection[int],
    clusters: Sequence[Hashable],
) -> list[Regression]:
    """Compares two models' answers to the same prompts, and returns each rate that got worse by over 15 points.

    `clusters` has a label for each prompt. Prompts that share an image share a label, as they are not independent.
    """

    def is_significantly_higher(first: Sequence[float], second: Sequence[float]) -> bool:
        # The caller has checked the direction, so half of the two-sided p-value is the one-sided one.
        return stats.difference(first, second, clusters).p_value / 2 < _SIGNIFICANCE_LEVEL

    vlm = generation_stats(vlm_answers, stop_tokens)
    merged = generation_stats(merged_answers, stop_tokens)
    results = []
    if merged.stop_rate < vlm.stop_rate - _TOLERANCE:
        message = (
            f"The merged model ends {merged.stop_rate:.0%} of its answers in time; the VLM {vlm.stop_rate:.0%}. "
            "Lower scale or kl_budget or, for a model that is meant to think at length, raise max_new_tokens."
        )
        vlm_stopped = _stopped(vlm_answers, stop_tokens)
        merged_stopped = _stopped(merged_answers, stop_tokens)
        results.append(Regression(message, is_significantly_higher(vlm_stopped, merged_stopped)))
    if merged.repetition > vlm.repetition + _TOLERANCE:
        message = (
            f"The merged model repeats {merged.repetition:.0%} of its phrases; the VLM {vlm.repetition:.0%}. "
            "Lower scale or kl_budget."
        )
        vlm_repetitions = [_repetition(answer) for answer in vlm_answers]
        merged_repetitions = [_repetition(answer) for answer in merged_answers]
        results.append(Regression(message, is_significantly_higher(merged_repetitions, vlm_repetitions)))
    return results


def _stopped(answers: Sequence[TokenIds], stop_tokens: Collection[int]) -> list[bool]:
    return [answer[-1] in stop_tokens for answer in answers]


def _repetition(answer: TokenIds) -> float:
    """Returns the fraction of the answer's n-grams that repeat an earlier one."""
    ngrams = [tuple(answer[start : start + _NGRAM_LENGTH]) for start in range(len(answer) - _NGRAM_LENGTH + 1)]
    if not ngrams:
        return 0.0
    return 1 - len(set(ngrams)) / len(ngrams)
