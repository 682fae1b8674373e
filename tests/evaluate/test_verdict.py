"""The verdict's figures agree with statsmodels and SciPy, and its rules hold."""

import dataclasses
import json

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from frism_jax.data.problems.problem import MIN_TEST_CLUSTERS
from frism_jax.evaluate.verdict import Comparison, ScoredReplies, holm_p_values, make_verdict, verdict_faults
from tests.helpers.verdicts import comparison, first_right, replies, verdict_of

NO_QUESTIONS = comparison([], [])


def mcnemar_p_value(first, second):
    return mcnemar(stats.contingency.crosstab(first, second).count, exact=True).pvalue


def test_the_figures_are_those_of_statsmodels_and_scipy():
    random = np.random.default_rng(0)
    vlm, merged, control = random.random((3, 150)) < [[0.3], [0.6], [0.4]]
    lengths = random.integers(1, 90, 150)
    names = random.choice(["a", "b", "c"], 150)
    skill = dataclasses.replace(comparison(vlm, merged, control), merged=ScoredReplies(merged, lengths, lengths < 80))
    teachers = {"a": "donor", "b": "vlm", "c": "donor"}
    verdict = make_verdict(skill, names.tolist(), teachers, comparison(control, vlm), has_labels=True)
    assert json.loads(json.dumps(verdict, allow_nan=False)) == verdict

    checked = [(verdict["skill"], vlm, merged), (verdict["perception"], control, vlm)]
    checked += [(task, vlm[names == task["task"]], merged[names == task["task"]]) for task in verdict["tasks"]]
    for scores, before, after in checked:
        for when, right in (("before", before), ("after", after)):
            interval = proportion_confint(right.sum(), len(right), method="wilson")
            assert list(scores[when].values()) == pytest.approx([right.mean(), *interval])
        assert scores["difference"]["value"] == pytest.approx(after.mean() - before.mean())
        assert scores["difference"]["p_value"] == pytest.approx(mcnemar_p_value(before, after))
    corrected = multipletests([task["difference"]["p_value"] for task in verdict["tasks"]], method="holm")[1]
    assert [task["holm_p_value"] for task in verdict["tasks"]] == pytest.approx(corrected)

    interval = stats.ttest_1samp(lengths, 0).confidence_interval()
    assert list(verdict["skill"]["reply_tokens"]["after"].values()) == pytest.approx([lengths.mean(), *interval])
    assert verdict["skill"]["replies_cut"] == {"before": 0, "after": (lengths >= 80).sum()}

    taught = names != "b"
    donor = verdict["donor"]
    assert donor["over_control"]["p_value"] == pytest.approx(mcnemar_p_value(control[taught], merged[taught]))
    donor_wins = merged[taught].sum() - control[taught].sum()
    assert donor["fraction_of_gain"] == pytest.approx(donor_wins / (merged.sum() - vlm.sum()))


def test_holms_correction_is_that_of_statsmodels():
    random = np.random.default_rng(1)
    for count in (1, 4, 9):
        p_values = np.round(random.random(count) ** 2, 1)  # Rounding makes ties.
        assert holm_p_values(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize(
    ("tasks", "outcome", "credited", "fraction"),
    [
        ({"a": ("donor", 10, 50, 20)}, "gain", True, 0.75),
        ({"a": ("donor", 10, 50, 0)}, "gain", True, 1),
        ({"a": ("donor", 33, 33, 0), "b": ("vlm", 0, 42, 42)}, "gain", False, 0),  # The control was only damaged.
        ({"a": ("donor", 10, 50, 46)}, "gain", False, 0.1),
        ({"a": ("donor", 10, 50, 70)}, "gain", False, 0),
        ({"a": ("donor", 10, 30, 10), "b": ("vlm", 10, 70, 10)}, "gain", True, 0.25),
        ({"a": ("donor", 10, 30, 10), "b": ("vlm", 10, 30, 40)}, "gain", True, 0.25),  # It lost 10 to the control.
        ({"a": ("donor", 10, 30, 10), "b": ("vlm", 10, 10, 50)}, "gain", False, 0),  # The control gains more.
        ({"a": ("donor", 10, 10, 10), "b": ("base", 10, 70, 10)}, "gain", False, 0),
        ({"a": ("donor", 10, 50)}, "gain", False, 0),
        ({"a": ("vlm", 10, 50)}, "gain", False, 0),
        ({"a": ("none", 10, 50, 10)}, "gain", False, 0),
        ({"a": ("vlm", 10, 16)}, "gain", False, 0),  # Six wins and no loss give p = 0.031.
        ({"a": ("donor", 10, 15, 0)}, "no_gain_shown", False, None),  # Five give p = 0.063.
        ({"a": ("donor", 10, 90, 10), "b": ("vlm", 50, 40, 50)}, "worse", False, None),
    ],
)
def test_the_outcome_and_the_donors_credit(tasks, outcome, credited, fraction):
    verdict = verdict_of(tasks)
    assert verdict["outcome"] == outcome
    assert verdict["donor"]["credited"] is credited
    assert verdict["donor"]["fraction_of_gain"] == fraction
    assert bool(verdict_faults(verdict)) == (outcome == "worse")


def test_agreeing_with_the_donors_votes_earns_it_no_credit():
    verdict = verdict_of({"a": ("donor", 10, 90, 10)}, has_labels=False)
    assert verdict["outcome"] == "gain"
    assert (verdict["donor"]["credited"], verdict["donor"]["fraction_of_gain"]) == (False, None)


def test_the_fewest_clusters_are_those_on_which_a_ruined_model_is_worse():
    def outcome(count):
        ruined = comparison([True] * count, [False] * count)
        return make_verdict(ruined, ["a"] * count, {"a": "vlm"}, NO_QUESTIONS, has_labels=True)["outcome"]

    assert (outcome(MIN_TEST_CLUSTERS - 1), outcome(MIN_TEST_CLUSTERS)) == ("no_gain_shown", "worse")


def test_a_task_is_worse_only_after_the_correction_for_all_tasks():
    tasks = {"a": ("vlm", 50, 44), "b": ("vlm", 10, 13), "c": ("vlm", 10, 13)}
    assert verdict_of(tasks)["outcome"] == "no_gain_shown"
    (fault,) = verdict_faults(verdict_of(tasks | {"a": ("vlm", 50, 43)}))
    assert '"a" it fell from 50.0% to 43.0% (100 questions, p = 0.047)' in fault
    assert "kinds" in fault


def test_small_losses_on_all_tasks_add_up_and_perception_is_a_fault_of_its_own():
    verdict = verdict_of({"a": ("vlm", 50, 46), "b": ("vlm", 50, 46)}, perception=(60, 50), has_labels=False)
    skill_fault, perception_fault = verdict_faults(verdict)
    assert skill_fault.startswith("Agreement")
    assert "from 50.0% to 46.0%" in skill_fault
    assert "perception fell from 60.0% to 50.0%" in perception_fault
    assert verdict_of({"a": ("vlm", 10, 90)}, perception=(60, 50))["outcome"] == "worse"


def test_wins_on_few_images_show_no_gain():
    skill = comparison(first_right(0), first_right(30))
    clustered = dataclasses.replace(skill, groups=[str(index // 10) for index in range(100)])
    verdict = make_verdict(clustered, ["a"] * 100, {"a": "vlm"}, NO_QUESTIONS, has_labels=True)
    assert verdict["outcome"] == "no_gain_shown"
    assert verdict["skill"]["difference"]["p_value"] == 0.25


def test_a_useless_donor_is_credited_at_no_more_than_the_nominal_rate():
    """The merged model and the control are equally good. Each answers all three questions on an image alike."""
    random = np.random.default_rng(2)
    groups = [str(index // 3) for index in range(90)]
    verdicts = []
    for _ in range(200):
        vlm, merged, control = np.repeat(random.random((3, 30)) < [[0.02], [0.6], [0.6]], 3, axis=1).tolist()
        skill = dataclasses.replace(comparison(vlm, merged, control), groups=groups)
        verdicts.append(make_verdict(skill, ["a"] * 90, {"a": "donor"}, NO_QUESTIONS, has_labels=True))
    assert np.mean([verdict["outcome"] == "gain" for verdict in verdicts]) > 0.95
    assert np.mean([verdict["donor"]["credited"] for verdict in verdicts]) <= 0.025  # One side of a test at 5%.


def test_replies_that_do_not_match_the_questions_are_refused():
    with pytest.raises(ValueError, match="one reply to each of the 2 questions"):
        Comparison(groups=["a", "b"], vlm=replies([True, True]), merged=replies([True]))
    with pytest.raises(ValueError, match="one task name for each problem"):
        make_verdict(comparison([True], [True]), ["a", "a"], {"a": "vlm"}, NO_QUESTIONS, has_labels=True)
