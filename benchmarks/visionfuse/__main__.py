"""Fuses two fine-tunes of SmolVLM, and scores the fusion beside each member and the paper's controls.

One member sees the whole scene at a low resolution, and the other sees its magnified centre, which has small print.
"""

import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

import frism_jax
from benchmarks.smolvlm import smolvlm_at_resolution, train_once
from benchmarks.tables import print_table
from benchmarks.visionfuse.data import CROPS, QUESTIONS_PER_VIEW, SCENE_COUNTS, write_data
from conversion.files import read_json, write_json
from frism_jax import stats
from frism_jax.cache import digest
from frism_jax.cli.running import running
from frism_jax.methods.visionfuse.report import fusion_summary
from frism_jax.report.evaluation import format_difference
from frism_jax.report.page import format_estimate

Keys = dict[str, Any]
"""Recipe keys with their values."""

_SCALES = (0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
"""The candidates for the paper's λ."""
_TOKEN_BUDGETS: tuple[Keys, ...] = (
    {},
    {"max_tokens": 24, "drop": "random"},
    {"max_tokens": 24, "drop": "redundant"},
    {"max_tokens": 16, "drop": "random"},
    {"max_tokens": 16, "drop": "redundant"},
)
"""The candidates for limiting the image tokens, from the most tokens to the fewest."""
_TRAINING: Keys = {
    "method": "finetune",
    "llm_tuning": "lora",
    "steps": 60,
    "batch_size": 4,
    "learning_rate": 5e-4,
    "cache_tower": True,
    "out_dtype": "float32",
}


class Experiment:
    """Writes the data and trains the two members, and then fuses and scores them with any keys.

    Attributes:
        members: The folder of the member that was trained on each view.
    """

    def __init__(self, work: Path, side: int) -> None:
        self._work = work
        self._common_keys: Keys = {"cache_dir": work / "cache", "split_images": False}
        base = smolvlm_at_resolution(side, work)
        self._data = write_data(work / "scenes")
        self.members = {}
        for view, data in self._data.training_by_view.items():
            self.members[view] = train_once(None, work / view, vlm=base, data=data, **_TRAINING, **self._common_keys)
        self._fusion_keys: Keys = {
            "member": list(self.members.values()),
            "base": base,
            "crops": [CROPS[view] for view in self.members],
            "check": "off",
        }

    def fuse(self, **keys: Any) -> dict[str, Any]:
        """Writes a fusion over the previous one, and returns its result. A bad setting is written like any other."""
        all_keys = self._fusion_keys | self._common_keys | keys
        return frism_jax.fuse(out=self._work / "fused", overwrite=True, force=True, **all_keys)

    def scores(self, split: str, **keys: Any) -> list[float]:
        """Returns a fusion's score on each question. The scores are cached, and not the model, which has a gigabyte."""
        path = self._work / f"{split}-{digest(self._fusion_keys | keys, SCENE_COUNTS)}.json"
        if not path.exists():
            model = self.fuse(**keys)["out"]
            out = self._work / "scored"
            data = self._data.by_split[split]
            frism_jax.eval(model, out=out, overwrite=True, data=data, max_new_tokens=6, **self._common_keys)
            lines = (out / "predictions.jsonl").read_text().splitlines()
            write_json(path, {"keys": keys, "scores": [json.loads(line)["score"] for line in lines]})
        return list(read_json(path)["scores"])

    def validation_accuracy(self, **keys: Any) -> float:
        """Returns a fusion's accuracy on the validation split, in percent."""
        return 100 * statistics.mean(self.scores("validation", **keys))


def _test_arms(members: Mapping[str, str], scale: float, budget: Keys) -> dict[str, Keys]:
    """Returns the keys of each model that is tested: each member alone, the chosen fusion, and its controls."""
    arms: dict[str, Keys] = {}
    for view, member in members.items():
        arms[view] = {"member": [member], "crops": [CROPS[view]], "merge_llm": False}
    arms["fusion"] = {"scale": scale, **budget}
    arms["no merge"] = {"merge_llm": False, **budget}
    for combination in ("duplicate", "add", "first"):
        arms[f"tokens: {combination}"] = arms["fusion"] | {"tokens": combination}
    return arms


def _cells(name: str, scores: Sequence[float], fusion_scores: Sequence[float]) -> list[str]:
    """Returns a model's row of the test table. The first half of the scores is on shapes, and the second on print."""
    half = len(scores) // 2
    shape_accuracy = statistics.mean(scores[:half])
    print_accuracy = statistics.mean(scores[half:])
    # The questions on one scene are not independent, so the intervals are clustered by scene.
    scene_indices = [(index % half) // QUESTIONS_PER_VIEW for index in range(len(scores))]
    pooled = stats.score(scores, scene_indices)
    difference = stats.difference(fusion_scores, scores, scene_indices)
    return [
        name,
        f"{100 * shape_accuracy:.1f}",
        f"{100 * print_accuracy:.1f}",
        format_estimate(dataclasses.asdict(pooled), ".1f", 100),
        "" if name == "fusion" else format_difference(dataclasses.asdict(difference)),
    ]


def main(work: Path, side: int = 256) -> None:
    """Chooses λ and then the token budget on the validation split, and prints the test scores. A rerun resumes.

    A tie goes to the λ that is nearer to 0.5, and to the budget with fewer tokens.
    """
    with running(str(work / "cache")):
        experiment = Experiment(work, side)

        accuracy_by_scale = {scale: experiment.validation_accuracy(scale=scale) for scale in (0, *_SCALES)}
        best_scale = max(_SCALES, key=lambda scale: (accuracy_by_scale[scale], -abs(scale - 0.5)))

        budget_trials = [
            (budget, experiment.validation_accuracy(scale=best_scale, **budget)) for budget in _TOKEN_BUDGETS
        ]
        best_budget, _ = max(reversed(budget_trials), key=lambda trial: trial[1])

        arms = _test_arms(experiment.members, best_scale, best_budget)
        test_scores = {name: experiment.scores("test", **keys) for name, keys in arms.items()}
        checked_fusion = experiment.fuse(scale=best_scale, check="all")

    accuracies = [f"{accuracy:.1f}" for accuracy in accuracy_by_scale.values()]
    print_table(["λ", *map(str, accuracy_by_scale)], [["Validation, %", *accuracies]])
    print(f"\nBudgets: {budget_trials}")
    print(f"Chosen: {arms['fusion']}")
    print("\n".join(fusion_summary(checked_fusion)), end="\n\n")
    rows = [_cells(name, scores, test_scores["fusion"]) for name, scores in test_scores.items()]
    print_table(["Model", "Shapes, %", "Print, %", "Pooled, %", "Fusion less this, points"], rows)


if __name__ == "__main__":
    typer.run(main)
