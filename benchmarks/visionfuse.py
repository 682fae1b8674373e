"""VisionFuse of two members that we make from SmolVLM, beside each member and the paper's controls. It resumes.

One member sees the whole scene at a low resolution, and the other its magnified centre, where a small word stands.
"""

import json
import random
import statistics
from pathlib import Path
from typing import Any

import typer
from PIL import ImageDraw

import frism_jax
from benchmarks.smolvlm import at_lower_resolution, print_table, trained
from conversion.files import read_json, write_json
from frism_jax import stats
from frism_jax.cache import digest
from frism_jax.cli.running import running
from frism_jax.data import scenes
from frism_jax.data.quadrants import quadrant_rows
from frism_jax.inference.image_features import cropped
from frism_jax.methods.visionfuse.report import fusion_summary
from frism_jax.report.evaluation import points
from frism_jax.report.page import with_interval

CENTRE = (0.4375, 0.4375, 0.5625, 0.5625)
VIEWS = {"whole": None, "centre": CENTRE}
SCENES = {"train": 80, "validation": 25, "test": 60}
SCALES, BUDGETS = (0.1, 0.3, 0.5, 0.7, 0.9, 1.0), (24, 16)
TRAINING: dict[str, Any] = {"method": "finetune", "llm_tuning": "lora", "steps": 60, "batch_size": 4}
TRAINING |= {"learning_rate": 5e-4, "cache_tower": True, "out_dtype": "float32"}


def write_scenes(folder: Path, split: str) -> dict[str, list[dict[str, str]]]:
    """Two questions on a scene's large shapes and two on its small print, by what they ask about."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = quadrant_rows(f"quadrants:{split}:{SCENES[split]}")
    asked: dict[str, list[dict[str, str]]] = {"whole": [], "centre": []}
    for number in range(SCENES[split]):
        rng, own, name = (
            random.Random(f"print/{split}/{number}"),
            rows[4 * number : 4 * number + 2],
            f"{split}-{number}",
        )
        image, word, digits = (
            own[0][1]["image"].open().resize((1024, 1024)),
            rng.choice(scenes.WORDS),
            rng.randint(10, 99),
        )
        for text, y in ((word.upper(), 498), (str(digits), 526)):
            scenes.write(ImageDraw.Draw(image), text, (512 + rng.randint(-9, 9), y), 16)
        image.save(folder / f"{name}.png")
        cropped(image, CENTRE).save(folder / f"{name}-centre.png")
        questions = {
            "whole": [(row["question"], row["answer"]) for _, row in own],
            "centre": [("What word is written in the image?", word), ("What number is shown?", str(digits))],
        }
        for view, pairs in questions.items():
            asked[view] += [{"image": f"{name}.png", "question": q, "answer": a, "category": view} for q, a in pairs]
    return asked


def _saved(path: Path, rows: list[dict[str, str]]) -> str:
    path.write_text(json.dumps(rows))
    return str(path)


class Experiment:
    def __init__(self, work: Path, side: int) -> None:
        self._work, self._common = work, dict[str, Any](cache_dir=work / "cache", split_images=False)
        base, folder = at_lower_resolution(side, work), work / "scenes"
        asked = {split: write_scenes(folder, split) for split in SCENES}
        self._data = {
            name: _saved(folder / f"{name}.json", own["whole"] + own["centre"]) for name, own in asked.items()
        }
        lessons = asked["train"]
        lessons["centre"] = [row | {"image": row["image"].replace(".", "-centre.")} for row in lessons["centre"]]
        files = {view: _saved(folder / f"{view}.json", rows) for view, rows in lessons.items()}
        self.members = [trained(None, work / v, vlm=base, data=files[v], **TRAINING, **self._common) for v in VIEWS]
        self._keys: dict[str, Any] = {"member": self.members, "base": base, "crops": [*VIEWS.values()], "check": "off"}

    def fuse(self, **keys: Any) -> dict[str, Any]:
        """Each setting of the sweep is written and scored, good or bad."""
        return frism_jax.fuse(out=self._work / "fused", overwrite=True, force=True, **self._keys | self._common | keys)

    def scores(self, split: str, **keys: Any) -> list[float]:
        """Only the scores are kept: each model takes a gigabyte."""
        path, out = self._work / f"{split}-{digest(self._keys | keys, SCENES)}.json", self._work / "scored"
        if not path.exists():
            asked: dict[str, Any] = {"data": self._data[split], "max_new_tokens": 6} | self._common
            frism_jax.eval(self.fuse(**keys)["out"], out=out, overwrite=True, **asked)
            lines = (out / "predictions.jsonl").read_text().splitlines()
            write_json(path, {"keys": keys, "scores": [json.loads(line)["score"] for line in lines]})
        return list(read_json(path)["scores"])

    def validated(self, **keys: Any) -> float:
        return 100 * statistics.mean(self.scores("validation", **keys))


def main(work: Path, side: int = 256) -> None:
    """λ and then the budget are chosen on validation. A tie goes to the λ nearer 0.5, and to the fewer tokens."""
    with running(str(work / "cache")):
        run = Experiment(work, side)
        curve = {scale: run.validated(scale=scale) for scale in (0, *SCALES)}
        merge = {"scale": max(SCALES, key=lambda scale: (curve[scale], -abs(scale - 0.5)))}
        budgets: list[dict[str, Any]] = [
            {},
            *({"max_tokens": count, "drop": drop} for count in BUDGETS for drop in ("random", "redundant")),
        ]
        tried = [(own, run.validated(**merge, **own)) for own in budgets]
        budget = max(reversed(tried), key=lambda pair: pair[1])[0]
        arms: dict[str, dict[str, Any]] = {
            view: {"member": [member], "crops": [crop], "merge_llm": False}
            for (view, crop), member in zip(VIEWS.items(), run.members, strict=True)
        }
        arms |= {"fusion": merge | budget, "no merge": {"merge_llm": False} | budget}
        arms |= {f"tokens: {own}": merge | budget | {"tokens": own} for own in ("duplicate", "add", "first")}
        found = {name: run.scores("test", **keys) for name, keys in arms.items()}
        check = run.fuse(**merge, check="all")
    print_table(["λ", *map(str, curve)], [["Validation, %", *(f"{own:.1f}" for own in curve.values())]])
    print(f"\nBudgets: {tried}\nChosen: {merge | budget}", *fusion_summary(check), "", sep="\n")
    rows = [_row(name, own, found["fusion"]) for name, own in found.items()]
    print_table(["Model", "Shapes, %", "Print, %", "Pooled, %", "Fusion less this, points"], rows)


def _row(name: str, own: list[float], fused: list[float]) -> list[str]:
    half = len(own) // 2
    groups = [place % half // 2 for place in range(len(own))]  # A scene's questions are not independent.
    parts = (f"{100 * statistics.mean(part):.1f}" for part in (own[:half], own[half:]))
    change = "" if own is fused else points(vars(stats.difference(fused, own, groups)))
    return [name, *parts, with_interval(vars(stats.score(own, groups)), ".1f", 100), change]


if __name__ == "__main__":
    typer.run(main)
