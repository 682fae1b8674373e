"""Scores merges on the demo's questions, and prints them as the rows of a table."""

from collections.abc import Collection, Sequence

from benchmarks.published.merges import Merge
from benchmarks.published.study import Study
from benchmarks.tables import print_header, print_row
from frism_jax import progress
from frism_jax.data.problems.problem import Split
from frism_jax.evaluate import metrics
from frism_jax.evaluate.metrics import Prediction

MEASURES = ("problems", "perception", "drift")
_COLUMNS = ("Model", "Scale", "Validation KL", "Energy, %", "Problems right, %", "Perception, %", "KL on other images")


def most_accurate(study: Study, candidates: Sequence[Merge]) -> Merge:
    """Returns the merge that solves the most validation problems, or the first of several that tie."""

    def accuracy(merge: Merge) -> float:
        predictions = study.scorer.ask(study.problems("validation"), merge.name, merge.model)
        value = metrics.accuracy(predictions)["accuracy"]
        message = "%s, scale %.3g: KL %.3f, and %.0f%% of the validation problems."
        progress.log.info(message, merge.name, merge.scale, merge.figures.kl, 100 * value)
        return value

    return max(candidates, key=accuracy) if len(candidates) > 1 else candidates[0]


class Table:
    """Prints a row for each merge as it is scored. The first row is the VLM, for which `None` stands."""

    def __init__(self, study: Study, split: Split, measures: Collection[str]) -> None:
        self._study = study
        self._split = split
        self._measures = measures
        print_header(_COLUMNS)
        print_row(["The VLM", "", "", "", *(self._cell(None, measure) for measure in MEASURES)])

    def add(self, merge: Merge, measures: Collection[str] = MEASURES) -> None:
        """Prints a row, with those of the table's measures that are also in `measures`."""
        scale, kl, energy = merge.figures
        cells = [self._cell(merge, measure) if measure in measures else "" for measure in MEASURES]
        print_row([merge.name, f"{scale:.3g}", f"{kl:.3g}", f"{100 * energy:.3g}", *cells])

    def compare(self, measure: str, first: Merge, second: Merge | None) -> None:
        """Prints the first merge's lead in accuracy, with a paired test."""
        if measure not in self._measures:
            return
        lead = metrics.difference(self._ask(first, measure), self._ask(second, measure))
        points = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * lead[key] for key in ("value", "low", "high")))
        second_name = second.name if second else "the VLM"
        print(f"{first.name}, less {second_name}, on {measure}: {points}, p = {lead['p_value']:.2g}")

    def _ask(self, merge: Merge | None, measure: str) -> list[Prediction]:
        study = self._study
        questions = study.problems(self._split) if measure == "problems" else study.perception(self._split)
        return study.scorer.ask(questions, merge.name, merge.model) if merge else study.scorer.ask(questions, "The VLM")

    def _cell(self, merge: Merge | None, measure: str) -> str:
        if measure not in self._measures:
            return ""
        if measure != "drift":
            summary = metrics.summary(self._ask(merge, measure))
            percent = "{:.1f} ({:.1f} to {:.1f})".format(*(100 * summary[key] for key in ("accuracy", "low", "high")))
            return f"{percent}, {summary['truncated']} cut"
        if merge is None or self._split != "test":  # The drift is measured on the test split's images.
            return ""
        return f"{self._study.scorer.kl(merge.name, merge.model).value:.3f}"
