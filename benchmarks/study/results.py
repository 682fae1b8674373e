"""The study's table, its paired comparisons and its plot, from the test split of the searches."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.smolvlm import print_table
from frism_jax import stats
from frism_jax.jobs.search import PREDICTIONS_FILE
from frism_jax.jobs.search.benchmarks import SUITES
from frism_jax.report.evaluation import percent, points
from frism_jax.report.page import with_interval
from frism_jax.report.search import trade_off

Rows = Mapping[str, Mapping[str, Any]]
"""By name, as under `test` in a search's result. A model that is no merge has only `scores`."""
_VARIED = ("scale", "ip_top", "ip_power", "frank_k", "alpha", "beta")


def print_rows(rows: Rows) -> None:
    def cells(name: str, own: Mapping[str, Any]) -> list[str]:
        keys, scores = own.get("keys", {}), own["scores"]
        changes = [points(own["against_vlm"][suite]) if keys else "" for suite in SUITES]
        return [
            name,
            ", ".join(f"{key} {keys[key]}" for key in _VARIED if key in keys),
            *(percent(scores[suite]) for suite in SUITES),
            *changes,
            f"{scores['perception']['mean_tokens']:.0f}",
            with_interval(own["kl"], ".3f") if keys else "",
        ]

    header = ["Model", "Settings", "Skill, %", "Perception, %", "Skill less the VLM's", "Perception less the VLM's"]
    print_table([*header, "Tokens a reply on perception", "KL on photographs"], map(cells, rows, rows.values()))


def print_comparisons(searches: Sequence[Path], ours: Sequence[str], rivals: Sequence[str]) -> None:
    """In skill, where each question has an image of its own."""
    marks: dict[str, dict[str, float]] = {}
    for search in searches:
        for line in map(json.loads, (search / PREDICTIONS_FILE).read_text().splitlines()):
            marks.setdefault(line["benchmark"], {})[line["origin"]] = line["score"]

    def less(name: str, rival: str) -> str:
        first, second = marks[f"{name}/reasoning"], marks[f"{rival}/reasoning"]
        return points(dataclasses.asdict(stats.difference([*first.values()], [second[n] for n in first], [*first])))

    print_table(["Skill, less that of", *rivals], ([name, *(less(name, rival) for rival in rivals)] for name in ours))


def draw(path: Path, rows: Rows, floor: float) -> None:
    """Seeds and further settings of a method share its marker."""
    named: dict[str, list[Any]] = {}
    for name, own in rows.items():
        named.setdefault(name.partition(";")[0], []).append(own["scores"])
    path.write_bytes(trade_off(named, floor).png)
