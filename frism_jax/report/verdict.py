"""Words a merge's verdict for the terminal, the report and the model card. `evaluate.verdict` computes it.

Task names may be a user's text. They stand only in tables and in the plot, never in a sentence.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from conversion.card import inline_code
from conversion.errors import printable
from frism_jax.report.page import Section, Table, format_estimate

Verdict = Mapping[str, Any]
"""What `evaluate.verdict.make_verdict` returns."""

TEACHER_NAMES = {"donor": "donor", "base": "base", "vlm": "VLM", "none": "none"}
TEACHER_LEGEND = (
    'The teacher is the model whose answers a task was trained on. "base" is the donor, where it showed no lead over '
    'its base. "none" was not trained on.'
)
_GAIN_SOURCES = {
    "vlm": "the VLM's answers to the problems as text, which training carried into images",
    "base": "the donor's answers on tasks where it showed no lead over its base",
}
_TERMINAL_WIDTH = 110
_NOTABLE_PERCEPTION_LOSS = 0.02
_POOLED_ROW = "All tasks"


def verdict_lines(verdict: Verdict) -> list[str]:
    """Returns the verdict for the terminal: the headline, a table by task, and the other findings."""
    table = _aligned(_task_table(verdict))
    return [*headline(verdict), "", *table, _table_caption(verdict), "", *_findings(verdict), ""]


def verdict_section(verdict: Verdict) -> Section:
    """Returns the report's section on the verdict, which follows its `headline`."""
    from frism_jax.report.verdict_plot import before_and_after

    rows = [(single_line(task["task"]), task) for task in verdict["tasks"]]
    if len(rows) > 1:
        rows.append((_POOLED_ROW, verdict["skill"]))
    if verdict["perception"]:
        rows.append(("Perception", verdict["perception"]))
    axis_label = "accuracy, %" if verdict["has_labels"] else "agreement (for perception, right answers), %"
    caption = f"{_table_caption(verdict)} {TEACHER_LEGEND}"
    return Section("Verdict", [_task_table(verdict), caption, before_and_after(rows, axis_label), *_findings(verdict)])


def verdict_markdown(verdict: Verdict) -> str:
    """Returns the verdict for the model card."""
    table = _task_table(verdict)
    rows = [(inline_code(str(name)), *cells) for name, *cells in table.rows]
    lines = [f"| {' | '.join(map(str, row))} |" for row in (table.header, ["---"] * len(table.header), *rows)]
    caption = f"{_table_caption(verdict)} {TEACHER_LEGEND}"
    return "\n\n".join([" ".join(headline(verdict)), "\n".join(lines), caption, *_findings(verdict)])


def headline(verdict: Verdict) -> list[str]:
    """Returns the outcome in a sentence or two."""
    skill = verdict["skill"]
    change = (
        f"on {skill['questions']} held-out problems in images went from {skill['before']['value']:.1%} to "
        f"{skill['after']['value']:.1%}, a change of {_points(skill['difference'])}"
    )
    measure = _measure(verdict)
    if verdict["outcome"] == "worse":
        sentences = [f"The new model is significantly worse than the VLM {_where_worse(verdict)}."]
        sentences.append(f"{measure.capitalize()} {change}.")
    elif verdict["outcome"] == "no_gain_shown":
        p_value = skill["difference"]["p_value"]
        sentences = [f"No gain is shown: {measure} {change}, which may be chance (p = {p_value:.2g})."]
    elif verdict["has_labels"]:
        sentences = [f"The new model is better: {measure} {change}.", _credit(verdict)]
    else:
        sentences = [f"The new model agrees more with the reference answers: {measure} {change}."]

    if not verdict["has_labels"]:
        sentences.append(
            "Some or all tasks have no labels, so their reference answers are the majority of the models' samples. "
            "Agreement with them does not prove that an answer is right."
        )
    return sentences


def single_line(name: str) -> str:
    """Returns a task's name on one line, with any control characters written out."""
    return " ".join(printable(name).split())


def _measure(verdict: Verdict) -> str:
    return "accuracy" if verdict["has_labels"] else "agreement"


def _gain(verdict: Verdict) -> str:
    return "gain" if verdict["has_labels"] else "rise in agreement"


def _points(difference: Mapping[str, Any]) -> str:
    """Formats a difference and its interval, as in "+5.0 points (-1.2 to +11.0)"."""
    value, low, high = (f"{100 * difference[key]:+z.1f}" for key in ("value", "low", "high"))
    return f"{value} points ({low} to {high})"


def _where_worse(verdict: Verdict) -> str:
    worse_tasks = sum(task["worse"] for task in verdict["tasks"])
    places = []
    if verdict["skill"]["worse"]:
        places.append(f"in {_measure(verdict)} on the problems")
    elif worse_tasks:
        places.append(f"in {_measure(verdict)} on {worse_tasks} of the {len(verdict['tasks'])} tasks")
    if verdict["perception"] and verdict["perception"]["worse"]:
        places.append("at perception")
    return " and ".join(places)


def _task_table(verdict: Verdict) -> Table:
    rows = [_table_row(single_line(task["task"]), TEACHER_NAMES[task["teacher"]], task) for task in verdict["tasks"]]
    if len(rows) > 1:
        rows.append(_table_row(_POOLED_ROW, "", verdict["skill"]))
    header = ("Task", "Teacher", "Problems", "Before", "After", "Change", "Significant")
    return Table((*header, "Control") if verdict["skill"]["control"] else header, rows)


def _table_row(name: str, teacher: str, scores: Mapping[str, Any]) -> tuple[str, ...]:
    finding = ""
    if scores["better"] or scores["worse"]:
        finding = "higher" if scores["better"] else "lower"
    cells = (
        name,
        teacher,
        str(scores["questions"]),
        format_estimate(scores["before"], ".0f", factor=100),
        format_estimate(scores["after"], ".0f", factor=100),
        format_estimate(scores["difference"], "+z.0f", factor=100),
        finding,
    )
    return (*cells, f"{100 * scores['control']['value']:.0f}") if scores["control"] else cells


def _table_caption(verdict: Verdict) -> str:
    correction = " (Holm's method)" if len(verdict["tasks"]) > 1 else ""
    measure = _measure(verdict).capitalize()
    return f"{measure} in images, in %, with 95% intervals. Significance is at 5%{correction}."


def _aligned(table: Table) -> list[str]:
    """Returns the lines of a table in plain text. Only the first column wraps, where the table would be too wide."""
    import rich.console
    import rich.table

    first_title, *other_titles = table.header
    other_columns = [rich.table.Column(title, no_wrap=True) for title in other_titles]
    grid = rich.table.Table(rich.table.Column(first_title, overflow="fold"), *other_columns, box=None, pad_edge=False)
    for row in table.rows:
        grid.add_row(*map(str, row))
    text = io.StringIO()
    console = rich.console.Console(
        file=text, width=_TERMINAL_WIDTH, color_system=None, force_jupyter=False, markup=False, emoji=False
    )
    console.print(grid)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def _findings(verdict: Verdict) -> list[str]:
    """Returns a paragraph each on perception, on the length of replies, and on the donor's part."""
    paragraphs = [_perception(verdict["perception"]), _lengths("problems", verdict["skill"])]
    if verdict["perception"]:
        paragraphs.append(_lengths("perception questions", verdict["perception"]))
    return [*paragraphs, _donor_part(verdict)]


def _perception(scores: Mapping[str, Any] | None) -> str:
    if scores is None:
        return "Perception was not measured."
    before, after = (format_estimate(scores[when], ".1%") for when in ("before", "after"))
    difference = scores["difference"]
    text = (
        f"Perception on {scores['questions']} questions went from {before} to {after}, "
        f"a change of {_points(difference)}."
    )
    if scores["worse"]:
        return f"{text} That loss is significant."
    if difference["value"] < -_NOTABLE_PERCEPTION_LOSS:
        return (
            f"{text} That is a loss of more than {100 * _NOTABLE_PERCEPTION_LOSS:g} points. It is not significant, "
            f"but it may be as large as {-100 * difference['low']:.1f} points."
        )
    return text


def _lengths(questions: str, scores: Mapping[str, Any]) -> str:
    before, after = (format_estimate(scores["reply_tokens"][when], ".1f") for when in ("before", "after"))
    cut = scores["replies_cut"]
    text = f"Replies to {questions} went from {before} to {after} tokens."
    if cut["before"] or cut["after"]:
        return f"{text} The token limit cut {cut['before']} of {scores['questions']} before, and {cut['after']} after."
    return f"{text} None was cut."


def _credit(verdict: Verdict) -> str:
    """Returns one sentence on how much of a gain that is shown the donor accounts for."""
    gain = _gain(verdict)
    if verdict["donor"]["credited"]:
        return f"The donor accounts for about {verdict['donor']['fraction_of_gain']:.0%} of the {gain}."
    teachers = {task["teacher"] for task in verdict["tasks"]} - {"none"}
    if teachers == {"vlm"} and not verdict["donor"]["has_delta"]:
        return f"The donor accounts for none of the {gain}."
    return f"The donor gets no credit for the {gain}."


def _donor_part(verdict: Verdict) -> str:
    """Returns where a gain came from, and what the donor's credit or the lack of it rests on."""
    donor = verdict["donor"]
    teachers = {task["teacher"] for task in verdict["tasks"]}
    taught_by = sorted(teachers - {"none"}, reverse=True)
    gain_shown = verdict["outcome"] == "gain"
    credit = _credit(verdict) if gain_shown else "The donor gets no credit."
    if donor["over_control"]:
        evidence = (
            f"On the {donor['questions']} problems of the tasks that the donor taught, the new model's "
            f"{_measure(verdict)} differs by {_points(donor['over_control'])} from that of a control. That is the "
            "VLM with no delta, taught these tasks by only those answers that it has right as text, if it has any."
        )
        if gain_shown and not donor["credited"]:
            evidence += f" {_why_not_credited(verdict)}"
    elif not taught_by:
        evidence = "The probe found nothing to learn, so FRISM's published objective was used, with no control."
    elif "donor" in teachers or donor["has_delta"]:
        evidence = "No control was trained without the donor, so its part was not measured."
    elif gain_shown:
        improved = [teacher for teacher in _GAIN_SOURCES if _net_wins(verdict["tasks"], teacher) > 0]
        evidence = f"The {_gain(verdict)} comes from {_sources(improved or taught_by)}."
    else:
        evidence = f"The model was trained on {_sources(taught_by)}."
    return f"{evidence} {credit}"


def _why_not_credited(verdict: Verdict) -> str:
    """Returns why a donor that taught some tasks gets no credit for a gain that is shown."""
    skill = verdict["skill"]
    if not verdict["has_labels"]:
        return "The donor voted on the reference answers, so a lead in agreement does not show that it was needed."
    if skill["control"]["value"] >= skill["after"]["value"]:
        control = format_estimate(skill["control"], ".1%")
        return f"On all tasks together the control does at least as well, with {control}. parts=control writes it."
    return "The new model does not lead both that control and the VLM significantly."


def _net_wins(tasks: Sequence[Mapping[str, Any]], teacher: str) -> int:
    """Returns how many more problems the new model has right than the VLM, on the tasks of one teacher."""
    return sum(task["difference"]["won"] - task["difference"]["lost"] for task in tasks if task["teacher"] == teacher)


def _sources(teachers: Sequence[str]) -> str:
    return ", and ".join(_GAIN_SOURCES[teacher] for teacher in teachers)
