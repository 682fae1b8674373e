"""Statistics, scorers and the free-running check."""

import dataclasses

import numpy as np
import pytest
import scipy.stats

from frism_jax import stats
from frism_jax.evaluate.free_running import GenerationStats, generation_stats, regressions
from frism_jax.jobs.demo import _compare
from frism_jax.jobs.demo.scorers import number_is_right, word_is_right
from frism_jax.jobs.demo.scoring import Scores


def test_without_clusters_a_ratio_has_the_t_interval():
    values = np.random.default_rng(0).uniform(1, 2, 15)
    expected = (values.mean(), *scipy.stats.ttest_1samp(values, 0).confidence_interval())
    assert dataclasses.astuple(stats.ratio(values, np.ones(15), range(15))) == pytest.approx(expected)
    assert stats.ratio([1, 2], [1, 1], "aa") == stats.Estimate(1.5, None, None)


def test_the_clustered_interval_covers_at_its_rate():
    rng, covered = np.random.default_rng(0), 0
    groups = np.repeat(range(40), 3)
    for _ in range(600):
        counts = rng.integers(1, 30, 120)
        estimate = stats.ratio(counts * rng.uniform(0, 2, 40)[groups], counts, groups)
        covered += estimate.low <= 1 <= estimate.high
    assert 0.92 < covered / 600 < 0.98


def test_proportions():
    assert stats.proportion([False] * 100, range(100)).high == pytest.approx(1.96**2 / (100 + 1.96**2), rel=1e-3)
    right = [True] * 50 + [False] * 50
    assert stats.proportion(right, np.repeat(range(10), 10)).low < stats.proportion(right, range(100)).low - 0.1


def test_the_paired_test():
    first, second = [True] * 5 + [False, True, False], [False] * 5 + [True, True, False]
    assert stats.mcnemar_test(first, second) == stats.PairedTest(5, 1, pytest.approx(2 * 7 / 64))
    assert stats.mcnemar_test(first, first).p_value == 1


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (" 64.", True),
        ("85 - 21 = 64", True),
        ("The answer is 64. 12 + 1 = 13", True),
        ("The answer is 13. 64", False),
        ("64 + 1 = 65", False),
        ("-64", False),
        ("1.64", False),
        ("64.5", False),
        ("", False),
    ],
)
def test_numbers(reply, right):
    assert number_is_right(reply, "64") == right


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("The circle is Red.", "red", True),
        ("Blue, or red.", "red", False),
        ("There are three circles.", "3", True),
        ("Triangles.", "triangle", True),
        ("Nothing.", "no", False),
    ],
)
def test_words(reply, answer, right):
    assert word_is_right(reply, answer) == right


def test_a_model_that_loops_is_caught():
    sound, looping = [[1, 2, 3, 4, 5, 0]] * 2, [[1, 2] * 4, [7, 0]]
    assert generation_stats(looping, {0}) == GenerationStats(
        stop_rate=0.5, repetition=pytest.approx(0.3), mean_length=5
    )
    assert len(regressions(sound, looping, {0}, range(2))) == 2
    assert not regressions(looping, sound, {0}, range(2))


def _demo_row(right, perception, kl):
    accuracy = {"image_arithmetic": right / 100, "perception": perception}
    estimates = {name: stats.Estimate(value, None, None) for name, value in accuracy.items()}
    return Scores({}, {"image_arithmetic": [n < right for n in range(100)]}, estimates, stats.Estimate(kl, None, None))


def test_the_demo_compares_with_the_least_drifting_scale_that_is_not_worse():
    scores = {
        "The VLM": _demo_row(2, 0.9, 0),
        "weak": _demo_row(10, 0.9, 0.05),
        "close": _demo_row(37, 0.8, 0.2),
        "strong": _demo_row(50, 0.6, 0.5),
        "FRISM as published": _demo_row(20, 0.7, 0.1),
        "FRISM with the donor objective": _demo_row(40, 0.88, 0.02),
    }
    assert _compare(scores) == {
        "best": "FRISM with the donor objective",
        "against_vlm": {"won": 38, "lost": 0, "p_value": pytest.approx(2**-37)},
        "perception_change": pytest.approx(-0.02),
        "rival": "close",
        "rival_matches": True,
        "kl_ratio": pytest.approx(0.1),
    }
    del scores["close"], scores["strong"]
    assert (_compare(scores)["rival"], _compare(scores)["rival_matches"]) == ("weak", False)
