"""What teacher-forced KL cannot see: a model that loops or never stops."""

import dataclasses
import statistics
from collections.abc import Collection, Sequence

_NGRAM = 4
_TOLERANCE = 0.15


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


def regressions(before: Behaviour, after: Behaviour) -> list[str]:
    """A sentence for each rate that got worse by more than 15 points."""
    found = []
    if after.stop_rate < before.stop_rate - _TOLERANCE:
        found.append(
            f"The merged model ends {after.stop_rate:.0%} of its answers in time; the VLM {before.stop_rate:.0%}."
        )
    if after.repetition > before.repetition + _TOLERANCE:
        found.append(
            f"The merged model repeats {after.repetition:.0%} of its phrases; the VLM {before.repetition:.0%}."
        )
    return found
