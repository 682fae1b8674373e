"""The rules by which the skill pipeline chooses tasks and answers. No model is run."""

import random

import pytest

from frism_jax.data.problems.problem import Problem, Task
from frism_jax.evaluate.answers.markup import split_thinking
from frism_jax.evaluate.answers.scoring import score_reply
from frism_jax.evaluate.metrics import Prediction
from frism_jax.jobs.merge.settings import resolve_recipe
from frism_jax.methods.skill.answers import collect_answers, reply_text
from frism_jax.methods.skill.findings import Finding, choose, divide_among_tasks, shortlist
from frism_jax.methods.skill.material import held_out_problems
from frism_jax.methods.skill.options import SkillOptions
from frism_jax.methods.skill.probe import probe
from frism_jax.methods.skill.selection import should_replace
from frism_jax.methods.skill.solver import majority_answer
from frism_jax.recipes import make_recipe


def task(kind, level=1, answer=str):
    def problems(split, count):
        return [Problem(f"{kind} {level} {split} {i}", f"{kind} {level} {i}", answer(i)) for i in range(count)]

    return Task(kind, level, problems)


def prediction(problem, reply, stopped=True):
    question = problem.as_question(problem.as_text())
    return Prediction(question, reply, [0] * len(reply.split()), stopped, *score_reply(question, reply, stopped))


class ScriptedSolver:
    """Replies with `script(problem, in_image, attempt)`, and notes what it was asked."""

    def __init__(self, script):
        self.script = script
        self.asked = []

    def solve(self, problems, activity, show=Problem.as_text, attempt=0):
        self.asked += problems
        return [prediction(problem, self.script(problem, show != Problem.as_text, attempt)) for problem in problems]


class ScriptedTeachers:
    def __init__(self, vlm, donor, *bases):
        self.vlm, self.donors, self.bases = vlm, [donor], [bases]

    def with_answers(self, problems):
        return list(problems)


def knows(as_text, in_images=()):
    def script(problem, in_image, attempt):
        return problem.answer if problem.text.startswith(tuple(in_images if in_image else as_text)) else "999"

    return ScriptedSolver(script)


def test_the_probe_tells_the_donors_skill_from_the_vlms_gap_and_the_bases_skill():
    tasks = [task(kind, level) for kind in ("new", "old", "gap", "seen", "hard") for level in (1, 2, 3)]
    vlm = knows(["gap 1", "seen"], in_images=["seen"])
    donor = knows(["new 1", "new 2", "old 1", "gap 1"])
    findings = probe(tasks, ScriptedTeachers(vlm, donor, knows(["old"])), SkillOptions())
    chosen = choose(findings, 4)
    assert {finding.task.name: finding.teacher for finding in chosen} == {
        "new, level 2": "donor",
        "old": "base",
        "gap": "vlm",
    }
    assert chosen[0].teacher == "donor"
    assert not any(problem.text.startswith(("hard 2", "gap 3")) for problem in donor.asked)
    assert all(" train " in problem.key for problem in vlm.asked + donor.asked)


def test_a_base_that_knows_the_skill_in_one_template_and_runs_on_takes_the_credit():
    class RunsOn(ScriptedSolver):
        def solve(self, problems, *_):
            return [
                prediction(problem, f"The answer is {problem.answer}. Next:", stopped=False) for problem in problems
            ]

    teachers = ScriptedTeachers(knows([]), knows(["new"]), knows([]), RunsOn(None))
    assert [finding.teacher for finding in probe([task("new")], teachers, SkillOptions())] == ["base"]


def test_a_small_lead_over_the_base_is_probed_again():
    base = ScriptedSolver(lambda problem, *_: problem.answer if int(problem.answer) % 4 else "999")
    tasks = [task("new"), task("other")]
    finding, _ = probe(tasks, ScriptedTeachers(knows([]), knows(["new"]), base), SkillOptions(max_tasks=1))
    assert (finding.teacher, len(finding.problems)) == ("donor", 64)


def test_a_constant_reply_is_no_skill():
    lopsided = task("lopsided", answer=lambda index: "7" if index % 4 else str(index))
    always_seven = ScriptedSolver(lambda *_: "7")
    (finding,) = probe([lopsided], ScriptedTeachers(knows([]), always_seven, knows([])), SkillOptions())
    assert sum(finding.donor_text) == 0.75 * len(finding.problems)
    assert finding.teacher is None


@pytest.mark.parametrize("accuracy", [0.3, 0.6, 0.9])
def test_a_donor_that_equals_its_base_is_rarely_taken_for_skilled(accuracy):
    rng = random.Random(0)
    sums = task("sums")

    def results():
        return [rng.random() < accuracy for _ in range(16)]

    findings = [Finding(sums, sums.problems("train", 16), [False] * 16, results(), 0, results()) for _ in range(300)]
    assert sum(finding.teacher == "donor" for finding in findings) <= 0.025 * len(findings)


@pytest.mark.parametrize(
    ("corrected", "is_kept"), [("1100", False), ("1110", True), ("0011", False), ("1011", False), ("1111", True)]
)
def test_a_correction_may_not_trade_the_donors_skill_for_other_tasks(corrected, is_kept):
    donors_tasks = [True, True, False, False]
    assert should_replace([digit == "1" for digit in corrected], donors_tasks, donors_tasks) is is_kept


@pytest.mark.parametrize(
    ("total", "teachers", "expected"),
    [
        (224, ["donor", "vlm", "base", "vlm"], [128, 32, 32, 32]),
        (60, ["vlm", "vlm", "vlm"], [20, 20, 20]),
        (400, ["donor"], [400]),
        (4, ["donor", "donor", "vlm"], [1, 1, 1]),
    ],
)
def test_a_donors_task_gets_the_larger_share_and_no_task_gets_nothing(total, teachers, expected):
    assert divide_among_tasks(total, teachers) == expected


def test_the_shortlist_has_one_level_of_a_kind():
    findings = [Finding(task("sums", level), (), [True] * 4) for level in (1, 2)]
    assert [finding.task.level for finding in shortlist(findings, 8)] == [2]


@pytest.mark.parametrize(("keys", "keeps_longest"), [({}, False), ({"length_filter": 0}, True)])
def test_right_answers_are_collected_and_by_default_not_the_longest(keys, keeps_longest):
    def script(problem, in_image, attempt):
        index = int(problem.answer)
        padding = "so " * (50 if index == 1 else 3 - attempt)
        return f"{padding}the answer is {999 if index == 2 else index}"

    problems = task("sums").problems("train", 6)
    options = make_recipe(SkillOptions, {"samples": 2, **keys})
    (answers,) = collect_answers(ScriptedSolver(script), [problems], options)
    expected = [f"so so the answer is {index}" for index in (0, 3, 4, 5)]
    if keeps_longest:
        expected.insert(1, "so " * 50 + "the answer is 1")
    assert [answer.solution for answer in answers] == expected


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (["It is 0.5", "1/2", "The answer is 0.50", "3", "4"], {"0.5", "0.50", "1/2"}),
        (["1", "1", "1", "2", "2", "2"], {None}),
        (["1", "1", "2", "3", "4"], {None}),
        (["I do not know."] * 5, {None}),
    ],
)
def test_the_agreed_answer_needs_a_clear_majority(replies, expected):
    problem = Problem("key", "What is it?", "A")
    assert majority_answer([prediction(problem, reply) for reply in replies], min_votes=3) in expected


@pytest.mark.parametrize("reply", ["<think>\nSix sevens.\n</think>\n\nIt is 42.", "Six sevens.</think>It is 42."])
def test_thinking_is_learned_without_the_donors_tags(reply):
    assert reply_text(*split_thinking(reply), opens_thinking=False) == "Six sevens.\n\nIt is 42."
    assert reply_text(*split_thinking(reply), opens_thinking=True) == "Six sevens.\n</think>\n\nIt is 42."


@pytest.mark.parametrize(
    ("keys", "hooks", "objective"),
    [
        ({}, [], "skill"),
        ({"scale": 0.5}, [], "skill"),
        ({"alpha": 0}, [], "paper"),
        ({"donor_prompts": "prompts.jsonl"}, [], "paper"),
        ({}, ["loss"], "paper"),
        ({"objective": "paper"}, [], "paper"),
    ],
)
def test_the_keys_of_the_published_objective_choose_it(keys, hooks, objective):
    recipe = resolve_recipe(None, {"vlm": "v", "donor": "d", "base": "b"} | keys, hooks)
    assert recipe.merge_method.objective == objective
    assert recipe.merge_method.steps == {"skill": 72, "paper": 60}[objective]


def test_known_answers_are_found_among_many_problems_without_one():
    problems = [Problem(str(index), f"{index}?", None if index % 50 else "1") for index in range(1000)]
    sparse = Task("sparse", 1, lambda split, count: problems[:count])
    found, has_labels = held_out_problems(sparse, "test", 16, teachers=None)
    assert has_labels
    assert found == problems[:800:50]
