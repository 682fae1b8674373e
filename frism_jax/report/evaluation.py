"""What `frism eval` found, as sentences and as a page."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conversion.errors import InputError
from frism_jax.data.choices import LETTERS
from frism_jax.data.images import Picture
from frism_jax.evaluate.metrics import Prediction, changed
from frism_jax.report.page import Figure, Section, Table, encodable, render, with_interval

_SAMPLES = 20


def percent(score: Mapping[str, Any]) -> str:
    return with_interval({**score, "value": score["accuracy"]}, ".1f", 100)


def points(difference: Mapping[str, Any]) -> str:
    return f"{with_interval(difference, '+.1f', 100)} points, p = {difference['p_value']:.2g}"


def _lines(scores: Mapping[str, Any]) -> list[str]:
    length = "" if scores["mean_tokens"] is None else f"; the mean reply has {scores['mean_tokens']:.0f} tokens"
    lines = [
        f"{scores['model']}: {percent(scores)}% of {scores['n']}. {scores['unanswered']} replies gave no answer and "
        f"{scores['truncated']} were cut short{length}."
    ]
    for name, part in scores["benchmarks"].items():
        f1 = f", F1 {with_interval(part['f1'], '.1f', 100)}" if part.get("f1") else ""
        lines += [f"  {name}: {percent(part)}% of {part['n']}{f1}"] * (len(scores["benchmarks"]) > 1 or bool(f1))
        lines += [f"    {kind}: {percent(inner)}% of {inner['n']}" for kind, inner in part["categories"].items()]
        lines += [f"    score({row[0]}): {row[1]} groups, {row[2]}%" for row in map(_group_row, part["group_scores"])]
    return lines


def _group_row(score: Mapping[str, Any]) -> list[str]:
    return [str(score["n"]), f"{score['count']} of {score['groups']}", with_interval(score["share"], ".1f", 100)]


def _by_group(name: str, models: Sequence[Mapping[str, Any]]) -> Section:
    from frism_jax.report import plots

    sides = [model["benchmarks"][name]["group_scores"] for model in models]
    rows = [
        [
            *_group_row(own),
            *(cell for other in others for cell in (_group_row(other)[2], points(own["difference"]))),
            "" if own["chance"] is None else f"{100 * own['chance']:.1f}",
        ]
        for own, *others in zip(*sides, strict=True)
    ]
    header = ["At least n right", "Groups", *(f"{m['model']}, %" for m in models), *["Difference"] * (len(models) - 1)]
    fractions = np.array([[[row["share"][key] for key in ("value", "low", "high")] for row in side] for side in sides])
    chances = [row["chance"] for row in sides[0]]
    names = [encodable(model["model"]) for model in models]
    figure = plots.group_scores(names, fractions, None if None in chances else np.array(chances))
    return Section(f"{name}, by group", [figure, Table([*header, "Guessing, %"], rows)])


def evaluation_summary(result: Mapping[str, Any]) -> list[str]:
    """Returns the lines that the command prints: how the first rows were read, and then the scores."""
    lines = []
    for name, part in result["benchmarks"].items():
        lines.append(f"The first rows of {name} were read as:")
        lines += [
            f"  {_shortened(row['question'])} -> {_shortened(' | '.join(row['right']))}" for row in part["first_rows"]
        ]
    return [*lines, *_score_lines(result)]


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 70 else f"{line[:43]} ... {line[-22:]}"


def _first_rows(result: Mapping[str, Any]) -> Section:
    rows = [
        [
            name,
            row["id"],
            str(row["images"]),
            row["question"],
            " | ".join(row["right"]),
            row["kind"],
            row["category"] or "",
        ]
        for name, part in result["benchmarks"].items()
        for row in part["first_rows"]
    ]
    header = ["Benchmark", "Id", "Images", "Question", "Right", "Kind", "Category"]
    advice = "Check them against your file. In a CSV file, a comma outside quotes moves text into the next column."
    return Section("The first rows, as they were read", [advice, Table(header, rows)])


def _score_lines(result: Mapping[str, Any]) -> list[str]:
    lines = _lines(result)
    if change := result.get("difference"):
        verdict = "significant" if change["p_value"] < 0.05 else "not significant"
        lines += _lines(result["against"])
        lines.append(f"Difference: {points(change)}, which is {verdict}. {change['won']} won, {change['lost']} lost.")
        scores = (score for part in result["benchmarks"].values() for score in part["group_scores"])
        lines += [f"    score({score['n']}): {points(score['difference'])}" for score in scores]
    return [*lines, "Intervals are at 95%, clustered by image."]


def _scores(result: Mapping[str, Any]) -> Table:
    models = [result, *([result["against"]] if "against" in result else [])]
    rows: list[list[str]] = []
    for name, part in result["benchmarks"].items():
        sides = [model["benchmarks"][name] for model in models]
        change = [points(part["difference"])] if "difference" in part else []
        rows.append([name, str(part["n"]), *map(percent, sides), *change])
        for kind, inner in part["categories"].items():
            cells = [percent(side["categories"][kind]) for side in sides]
            rows.append([f"    {kind}", str(inner["n"]), *cells, *[""] * len(change)])
    return Table(
        ["Benchmark", "Questions", *(f"{m['model']}, %" for m in models), *["Difference"] * (len(models) - 1)], rows
    )


def _spelled(asked: Prediction, answer: str) -> str:
    """A letter means nothing beside a question that hides its choices."""
    hidden = () if asked.question.lettered else asked.question.choices
    return dict(zip(LETTERS, hidden, strict=False)).get(answer, answer)


def _thumbnails(pictures: Sequence[Picture]) -> list[Figure]:
    figures = []
    for picture in pictures:
        with contextlib.suppress(InputError):  # Saved replies can be scored without their images.
            figures.append(Figure.thumbnail(picture.open()))
    return figures


def _examples(rows: Sequence[Sequence[Prediction]], models: Sequence[str]) -> list[Any]:
    cells: list[list[Any]] = [
        [
            _thumbnails(row[0].question.example.images[:2]),
            row[0].question.example.question,
            " | ".join(_spelled(row[0], answer) for answer in dict.fromkeys(row[0].question.answers)),
            *(f"{own.reply.strip()}\n→ {_spelled(own, own.answer) if own.answer else 'no answer'}" for own in row),
        ]
        for row in rows[:_SAMPLES]
    ]
    return (
        [f"{len(cells)} of {len(rows)}.", Table(["Image", "Question", "Right", *models], cells)] if rows else ["None."]
    )


def evaluation_page(result: Mapping[str, Any], ours: Sequence[Prediction], theirs: Sequence[Prediction] = ()) -> str:
    sections = [Section("Scores", [_scores(result)]), _first_rows(result)]
    both = [result, *([result["against"]] if theirs else [])]
    sections += [_by_group(name, both) for name, part in result["benchmarks"].items() if part["group_scores"]]
    if theirs:
        models = result["model"], result["against"]["model"]
        sections += [Section(side.title(), _examples(pairs, models)) for side, pairs in changed(ours, theirs).items()]
    parts = {"No answer": [[p] for p in ours if p.answer is None]}
    parts["Wrong"] = [[p] for p in ours if p.answer is not None and not p.score]
    sections += [Section(title, _examples(rows, [result["model"]])) for title, rows in parts.items()]
    lead = [line for line in _score_lines(result) if not line.startswith(" ")]
    return render("Evaluation", lead, result["warnings"], sections)
