"""The verdict leads the terminal's output, the report and the card, and the model's folder names no user's task."""

import io
import json
import types

import numpy as np
import pytest
import yaml
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from PIL import Image
from rich.cells import cell_len

from conversion.output import Output
from conversion.source import Source
from frism_jax.jobs.merge.records import NO_EARLIER_MERGES, summary_sentences, write_records
from frism_jax.jobs.merge.sources import MergeSources
from frism_jax.methods.base import MergeMethod
from frism_jax.recipes import ImageOptions
from frism_jax.report import plots
from frism_jax.report.merge import merge_page, merge_summary
from frism_jax.report.plots import rasterize
from frism_jax.report.verdict import verdict_lines, verdict_markdown, verdict_section
from tests.helpers.verdicts import verdict_of

MARKUP = "<b>x</b> | `y` [red]$\\frac$ :smile:\n\x1b[2J"
TASKS = {"XYZZY sums": ("donor", 10, 50, 20), "XYZZY tables": ("vlm", 30, 50, 50)}


def probe_row(task, teacher):
    scores = {"donor_text": {"right": 7, "of": 8}, "base_text": None, "vlm_text": {"right": 1, "of": 8}}
    row = {"task": task, "problems": 8, "guessing": 0.125, **scores, "vlm_image": None}
    return row | {"teacher": teacher, "answers_kept": 64 if teacher else None}


def result_of(tasks=TASKS, gates=True, **changes):
    validation = [{"candidate": "vlm", "right": 3, "of": 40}, {"candidate": "correction", "right": 21, "of": 40}]
    return {
        "verdict": verdict_of(tasks),
        "method": "frism",
        "scale": 0.6,
        "tensors": 14,
        "energy": 0.25,
        "left_out": {"tensors": ["model.norm.weight"], "not_compared": [], "energy": 0.01},
        "held_out_kl": {"value": 0.02, "low": 0.01, "high": 0.03},
        "other_source_kl": {"value": 0.04, "low": 0.03, "high": 0.05},
        "examples": {"test": 12, "validation": 8},
        "kl_budget": 0.05,
        "whole_delta_fits": True,
        "parts": {"gates": gates, "correction": True, "validation": validation},
        "probe": [probe_row("XYZZY unused", None), *(probe_row(name, task[0]) for name, task in tasks.items())],
    } | changes


def cells(table):
    return [[cell.get_text() for cell in row.find_all(["th", "td"])] for row in table.find_all("tr")]


def test_the_verdict_leads_the_terminals_output():
    result = result_of()
    lines = summary_sentences(result)
    assert lines[0].startswith("The new model is better: accuracy on 200 held-out problems in images went from 20.0%")
    assert lines[1] == "The donor accounts for about 50% of the gain."
    assert " ".join(lines[4].split()) == "XYZZY sums donor 100 10 (6 to 17) 50 (40 to 60) +40 (+29 to +49) higher 20"
    assert lines[3].index("Change") == lines[4].index("+40") == lines[5].index("+20") == lines[6].index("+30")
    text = "\n".join(lines)
    assert "from 5.0 (4.9 to 5.1) to 20.0 (19.9 to 20.1) tokens. The token limit cut 0 of 200 before, and 3" in text
    assert "calibration never uses, the KL is 0.04 (0.03 to 0.05)" in text
    del result["verdict"]
    assert summary_sentences(result)[0].startswith("Method frism at scale 0.6 merged 14 tensors")


@pytest.mark.parametrize(
    ("tasks", "said", "not_said"),
    [
        ({"a": ("vlm", 10, 50), "b": ("base", 10, 9)}, ["comes from the VLM's", "gets no credit"], "its base"),
        ({"a": ("vlm", 10, 10), "b": ("base", 10, 50)}, ["no lead over its base", "gets no credit"], "VLM's answers"),
        ({"a": ("none", 10, 50)}, ["published objective", "no credit"], "accounts for"),
        ({"a": ("donor", 10, 50, 47)}, ["by +3.0 points", "does not lead both", "no credit"], "accounts for"),
        ({"a": ("donor", 10, 30, 10), "b": ("vlm", 10, 10, 50)}, ["as well, with 30.0%", "no credit"], "accounts for"),
        ({"a": ("vlm", 10, 12)}, ["No gain is shown", "(p = 0.5)", "no credit"], "comes from"),
        ({"a": ("vlm", 10, 90), "b": ("vlm", 50, 30)}, ["worse than the VLM in accuracy on 1 of the 2"], "gain"),
    ],
)
def test_the_sentences_say_where_a_gain_came_from(tasks, said, not_said):
    text = "\n".join(verdict_lines(verdict_of(tasks)))
    assert [phrase for phrase in said if phrase not in text] == []
    assert not_said not in text


def test_a_gain_through_the_delta_is_not_denied_to_the_donor():
    text = "\n".join(verdict_lines(verdict_of({"a": ("vlm", 10, 50)}, has_delta=True)))
    assert "its part was not measured" in text
    assert "accounts for none" not in text


@pytest.mark.parametrize("task", [("donor", 10, 50, 20), ("vlm", 10, 50), ("base", 10, 11), ("vlm", 50, 10)])
def test_without_labels_only_agreement_is_claimed(task):
    text = verdict_markdown(verdict_of({"a": task}, has_labels=False)).lower()
    assert "agreement on 100 held-out problems" in text
    assert [phrase for phrase in ("accuracy", "better", "the gain") if phrase in text] == []


@pytest.mark.parametrize(
    ("perception", "ending"),
    [
        ((60, 58), "a change of -2.0 points (-5.8 to +1.9)."),
        ((60, 56), "more than 2 points. It is not significant, but it may be as large as 8.6 points."),
        ((60, 50), "That loss is significant."),
        (None, "Perception was not measured."),
    ],
)
def test_a_loss_of_perception_is_said_plainly(perception, ending):
    (line,) = [line for line in verdict_lines(verdict_of(TASKS, perception)) if line.startswith("Perception")]
    assert line.endswith(ending)


def test_the_terminals_table_fits_110_columns_and_keeps_all_of_a_name():
    names = ["分数" * 30, MARKUP]
    lines = verdict_lines(verdict_of({names[0]: ("donor", 100, 0, 0), names[1]: ("vlm", 0, 100, 0)}))
    table = lines[lines.index("") + 1 : lines.index("", 3)]
    assert max(map(cell_len, table)) <= 110
    text = "\n".join(table)
    assert text.count("分") == 30
    assert [part for part in ("[red]", ":smile:", r"\x1b[2J", "-100 (-100 to -94)") if part not in text] == []


def test_a_tasks_name_stays_text_in_the_report_and_the_card():
    result = result_of({MARKUP: ("donor", 10, 50, 20)})
    page = BeautifulSoup(merge_page({}, result, [], [], {}), "html.parser")
    assert page.p.get_text().startswith("The new model is better")
    assert [heading.get_text() for heading in page("h2")][:3] == ["Verdict", "What was done", "What there was to gain"]
    verdict_table, probe_table = page("table")[:2]
    assert cells(verdict_table)[1][0].startswith("<b>x</b> | `y`")
    assert cells(probe_table)[0] == ["Task", "Guessing", "Donor, text", "VLM, text", "Teacher", "Answers kept"]
    assert cells(probe_table)[2][1:] == ["12%", "7 of 8", "1 of 8", "donor", "64"]

    card = BeautifulSoup(MarkdownIt().enable("table").render(verdict_markdown(result["verdict"])), "html.parser")
    assert cells(card.table)[1][1:] == cells(verdict_table)[1][1:]
    assert page.b is None
    assert card.b is None


@pytest.mark.filterwarnings("error")
def test_the_plot_draws_any_name(monkeypatch):
    monkeypatch.setattr(plots, "rasterize", rasterize)
    verdict = verdict_of({r"$\frac$": ("vlm", 0, 100), "分数": ("vlm", 5, 9), "long " * 80: ("vlm", 5, 9)})
    pixels = np.asarray(Image.open(io.BytesIO(verdict_section(verdict).blocks[2].png)).convert("RGB"))
    assert np.ptp(pixels, axis=-1).max() > 50  # Axes and text are grey.


def test_a_merge_without_gates_says_nothing_of_the_delta():
    with_gates = " ".join(merge_summary(result_of()))
    assert all(phrase in with_gates for phrase in ("delta's energy", "Left out", "whole delta fits"))
    for changes in ({}, {"energy": None, "left_out": {}, "whole_delta_fits": False}):
        text = " ".join(merge_summary(result_of(gates=False, **changes)))
        assert [phrase for phrase in ("delta", "Left out", "fitted") if phrase in text] == []
        assert "(on validation: the VLM 3 of 40, the correction 21 of 40)" in text


def write(tmp_path, method, **keys):
    """Writes the records of a merge whose models are empty folders, and returns its output."""
    sources = {}
    for role in ("vlm", "donor"):
        (tmp_path / role).mkdir()
        sources[role] = Source(f"org/{role}", tmp_path / role, revision="0" * 40)
    keys = {"method": method, "scale": 0.6, "vlm": "org/vlm", "donor": ("org/donor",), "base": ("org/vlm",)} | keys
    recipe = types.SimpleNamespace(
        as_dict=lambda: keys,
        ignores=lambda key: False,
        needs=types.SimpleNamespace(deltas=method != "distill"),
        custom_functions=(),
        adapter_rank=None,
        method=method,
        merge_method=MergeMethod,
    )
    inputs = types.SimpleNamespace(
        pinned_recipe=recipe,
        sources=MergeSources(sources["vlm"], [(sources["donor"], sources["vlm"])], None),
        fingerprints=lambda: {"vlm": "0"},
        alignment=types.SimpleNamespace(slots=[], vlm=types.SimpleNamespace(checkpoint=None)),
    )
    fitted = types.SimpleNamespace(history=(), plot_sections=list)
    output = Output(tmp_path / "out")
    with output.writing() as folder:
        (folder / "config.json").write_text("{}")
        result = result_of(method=method, gates=method != "distill")
        write_records(output, inputs, fitted, None, result, [], ImageOptions(), output.work, NO_EARLIER_MERGES)
    return output


def test_only_the_private_folder_names_the_users_tasks(tmp_path):
    output = write(tmp_path, "frism", problems="org/problems")
    assert [path for path in output.path.rglob("*") if path.is_file() and b"XYZZY" in path.read_bytes()] == []
    public = json.loads((output.path / "frism/record.json").read_text())["result"]
    assert [row["task"] for row in public["verdict"]["tasks"]] == ["task 1", "task 2"]
    assert [row["task"] for row in public["probe"]] == ["task 3", "task 1", "task 2"]
    assert "| `task 2` | VLM |" in (output.path / "README.md").read_text()

    private = json.loads((output.private / "frism/record.json").read_text())
    assert private["result"] == result_of()
    assert "XYZZY unused" in (output.private / "report.html").read_text()


def test_the_card_of_a_distillation_names_built_in_tasks_and_no_base(tmp_path):
    _, front_matter, card = (write(tmp_path, "distill").path / "README.md").read_text().split("---\n", 2)
    metadata = yaml.safe_load(front_matter)
    assert (metadata["base_model"], metadata["base_model_relation"]) == (["org/vlm"], "finetune")
    assert card.startswith("The new model is better")
    assert all(
        phrase in card for phrase in ("`XYZZY sums`", "fine-tuned by distillation", "none of the donor's weights")
    )
    assert "| base |" not in card
    assert "merge" not in card
