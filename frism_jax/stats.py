"""Intervals and tests. All intervals are two-sided, at 95%."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

_LATTICE = 30
"""Scores are whole, or VQA's tenths, or thirds."""
_MOST_WORK = 10**8


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value and its interval. The bounds are None where the data cannot give one."""

    value: float
    low: float | None
    high: float | None


def ratio(totals: ArrayLike, counts: ArrayLike, groups: Sequence[Hashable]) -> Estimate:
    """`sum(totals) / sum(counts)` of non-negative terms, with a t interval clustered by `groups`."""
    total, count = (_by_group(x, groups)[0] for x in (totals, counts))
    value, n = float(total.sum() / count.sum()), len(total)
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


def _by_group(values: ArrayLike, groups: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    """Each group's total and size."""
    index = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    members = [index[group] for group in groups]
    return np.bincount(members, np.asarray(values, np.float64)), np.bincount(members)


def _clustered_variance(totals: np.ndarray, sizes: np.ndarray) -> float:
    """Of the mean, without a correction for few groups."""
    return float(np.square(totals - totals.sum() / sizes.sum() * sizes).sum() / sizes.sum() ** 2)


def score(values: ArrayLike, groups: Sequence[Hashable]) -> Estimate:
    """The mean of scores from 0 to 1, with Wilson's interval for as many independent items as they are worth.

    For independent items that are right or wrong, this is Wilson's interval itself.
    """
    totals, sizes = _by_group(values, groups)
    value, count = min(1.0, float(totals.sum() / sizes.sum())), len(sizes)
    if count == 1 < sizes.sum():  # One group says nothing of how groups differ.
        return Estimate(value, 0.0, 1.0)
    variance, quantile = _clustered_variance(totals, sizes), stats.norm.ppf(0.975)
    variance = max(variance, float(np.var(np.asarray(values, np.float64))) / sizes.sum())  # Clusters never narrow it.
    worth = value * (1 - value) / variance if variance > 1e-18 else count
    if 1 < count < sizes.sum():  # The variance is itself estimated from few groups.
        worth, quantile = worth * (count - 1) / count, stats.t.ppf(0.975, count - 1)
    pull = quantile**2 / worth
    margin = np.sqrt(pull * value * (1 - value) + pull**2 / 4)
    low, high = ((value + pull / 2 + sign * margin) / (1 + pull) for sign in (-1, 1))
    return Estimate(value, float(np.clip(low, 0, value)), float(np.clip(high, value, 1)))


@dataclasses.dataclass(frozen=True)
class Difference(Estimate):
    won: int
    lost: int
    p_value: float


def difference(first: ArrayLike, second: ArrayLike, groups: Sequence[Hashable]) -> Difference:
    """The mean of `first - second`, for two models' scores on the same items.

    The test flips the sign of each group's total. For independent items that are right or wrong it is McNemar's exact
    test, and the interval, which adds one win and one loss, is Bonett and Price's.
    """
    changes = np.asarray(first, np.float64) - np.asarray(second, np.float64)
    totals, sizes = _by_group(changes, groups)
    value, padded = float(changes.mean()), (np.append(totals, [1, -1]), np.append(sizes, [1, 1]))
    quantile = stats.t.ppf(0.975, len(sizes) - 1) if 1 < len(sizes) < len(changes) else stats.norm.ppf(0.975)
    centre, margin = padded[0].sum() / padded[1].sum(), quantile * _clustered_variance(*padded) ** 0.5
    low, high = float(np.clip(centre - margin, -1, value)), float(np.clip(centre + margin, value, 1))
    low, high = (low, high) if len(sizes) > 1 else (-1.0, 1.0)
    return Difference(value, low, high, int((changes > 1e-9).sum()), int((changes < -1e-9).sum()), _sign_flips(totals))


def _sign_flips(totals: np.ndarray) -> float:
    """The chance of a sum this far from zero if each total's sign were a coin's: exact, or normal for very many."""
    steps = np.rint(totals * _LATTICE).astype(np.int64)
    steps = steps[steps != 0]
    if not len(steps):
        return 1.0
    steps //= np.gcd.reduce(steps)
    if np.abs(steps).sum() * len(steps) > _MOST_WORK:
        return float(2 * stats.norm.sf(abs(steps.sum()) / np.sqrt(np.square(steps, dtype=float).sum())))
    chances = np.ones(1)  # Of each sum of the sizes that come out positive.
    for size in np.abs(steps):
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(1.0, float(2 * chances[: min(steps[steps > 0].sum(), -steps[steps < 0].sum()) + 1].sum()))


def detectable(groups: int, disagreement: float) -> float:
    """The difference that a paired test finds four times in five, if two models disagree on that share of items."""
    return min(1.0, float((stats.norm.ppf(0.975) + stats.norm.ppf(0.8)) * np.sqrt(disagreement / groups)))
