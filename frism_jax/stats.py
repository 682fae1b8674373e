"""Intervals and tests. All intervals are two-sided, at 95%."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value and its interval. The bounds are None where the data cannot give one."""

    value: float
    low: float | None
    high: float | None


def ratio(totals: ArrayLike, counts: ArrayLike, groups: Sequence[Hashable]) -> Estimate:
    """`sum(totals) / sum(counts)` of non-negative terms, with a t interval clustered by `groups`."""
    index = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    members = [index[group] for group in groups]
    total, count = (np.bincount(members, np.asarray(x, np.float64)) for x in (totals, counts))
    value, n = float(total.sum() / count.sum()), len(index)
    if n < 2:
        return Estimate(value, None, None)
    error = np.sqrt(n / (n - 1) * np.square(total - value * count).sum()) / count.sum()
    margin = float(stats.t.ppf(0.975, n - 1) * error)
    return Estimate(value, max(value - margin, 0.0), value + margin)


def proportion(right: Sequence[bool], groups: Sequence[Hashable]) -> Estimate:
    """Wilson's interval, widened to the clustered one where items of a group go together."""
    wilson = stats.binomtest(sum(right), len(right)).proportion_ci(method="wilson")
    clustered = ratio(right, np.ones(len(right)), groups)
    low, high = float(wilson.low), float(wilson.high)
    if len(set(groups)) < len(groups) and clustered.low is not None and clustered.high is not None:
        low, high = min(low, clustered.low), min(max(high, clustered.high), 1.0)
    return Estimate(clustered.value, low, high)


@dataclasses.dataclass(frozen=True)
class Paired:
    won: int
    lost: int
    p_value: float


def paired(first: Sequence[bool], second: Sequence[bool]) -> Paired:
    """McNemar's exact test on independent items. `won` counts those that only `first` has right."""
    won = sum(a and not b for a, b in zip(first, second, strict=True))
    lost = sum(b and not a for a, b in zip(first, second, strict=True))
    return Paired(won, lost, float(stats.binomtest(won, won + lost).pvalue) if won + lost else 1.0)
