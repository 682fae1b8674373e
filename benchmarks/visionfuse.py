"""VisionFuse of two members that we make from SmolVLM, beside each member and the paper's controls. It resumes.

One member sees the whole scene at a low resolution, and the other its magnified centre, where a small word stands.
"""

import json
import random
from pathlib import Path
from typing import Any

import typer
from PIL import ImageDraw

import frism_jax
from benchmarks.smolvlm import at_lower_resolution, print_table, trained
from conversion import storage
from conversion.files import read_json, write_json
from frism_jax import stats
from frism_jax.cli.running import running
from frism_jax.data import scenes
from frism_jax.data.quadrants import quadrant_rows
from frism_jax.models.features import cropped
from frism_jax.report.evaluation import points
from frism_jax.report.page import with_interval

CENTRE = (0.4375, 0.4375, 0.5625, 0.5625)
SCENES = {"train": 100, "validation": 30, "test": 100}
SCALES, BUDGETS = (0.1, 0.3, 0.5, 0.7, 0.9, 1.0), (24, 16)
TRAINING = {"method": "finetune", "llm_tuning": "lora", "steps": 60, "batch_size": 4, "learning_rate": 5e-4}
CONTROLS: dict[str, dict[str, Any]] = {
    "duplicate tokens": {"tokens": "duplicate"},
    "added tokens": {"tokens": "add"},
    "no merge": {"merge_llm": False},
    "one encoder": {"tokens": "first"},
}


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


def main(work: Path, side: int = 256) -> None:
    """λ and then the token budget are chosen on validation. The controls take that λ."""
    common: dict[str, Any] = {"cache_dir": work / "cache", "split_images": False}
    with running(str(work / "cache")):
        base, folder = at_lower_resolution(side, work), work / "scenes"
        asked = {split: write_scenes(folder, split) for split in SCENES}
        data = {split: _saved(folder / f"{split}.json", own["whole"] + own["centre"]) for split, own in asked.items()}
        lessons = asked["train"]
        lessons["centre"] = [row | {"image": row["image"].replace(".", "-centre.")} for row in lessons["centre"]]
        members = [
            trained(
                None,
                work / view,
                vlm=base,
                data=_saved(folder / f"{view}.json", rows),
                cache_tower=True,
                **TRAINING,
                **common,
            )
            for view, rows in lessons.items()
        ]
        fusing: dict[str, Any] = {"member": members, "base": base, "crops": [None, CENTRE], "check": "off"}

        def scored(split: str, **keys: Any) -> list[dict[str, Any]]:
            """Only the predictions are kept: each model takes half a gigabyte."""
            path = work / f"{split} {' '.join(f'{key}={keys[key]}' for key in keys if key != 'member')}.json"
            if not path.exists():
                model = frism_jax.fuse(out=work / "fused", overwrite=True, **fusing | keys, **common)["out"]
                frism_jax.eval(model, data=data[split], max_new_tokens=6, out=work / "scored", overwrite=True, **common)
                lines = (work / "scored/predictions.jsonl").read_text().splitlines()
                write_json(path, {"predictions": [*map(json.loads, lines)]})
                storage.remove(work / "fused")
            return list(read_json(path)["predictions"])

        def accuracy(**keys: Any) -> float:
            return sum(scores := [own["score"] for own in scored("validation", **keys)]) / len(scores)

        curve = {scale: accuracy(scale=scale) for scale in SCALES}
        scale = max(curve, key=curve.__getitem__)
        budgets = [{"max_tokens": count, "drop": drop} for count in BUDGETS for drop in ("redundant", "random")]
        tried = [({}, curve[scale]), *((own, accuracy(scale=scale, **own)) for own in budgets)]
        budget = max(reversed(tried), key=lambda pair: pair[1])[0]  # A tie goes to the fewer tokens.
        found = {
            view: scored("test", member=[member], crops=[crop], merge_llm=False)
            for view, member, crop in zip(lessons, members, (None, CENTRE), strict=True)
        }
        found["fusion"] = scored("test", scale=scale, **budget)
        found |= {
            name: scored("test", **own | {"scale": scale} if "tokens" in own else own) for name, own in CONTROLS.items()
        }
        check = frism_jax.fuse(
            out=work / "fused", overwrite=True, scale=scale, **fusing | budget | {"check": "all"}, **common
        )
    print_table(["λ", *map(str, curve)], [["Validation, %", *(f"{100 * own:.1f}" for own in curve.values())]])
    print(
        f"\nBudgets at λ = {scale}: {tried}. Chosen: {budget}.\nFamily check: {check['from_base']}, {check['pairs']}\n"
    )
    rows = [_row(name, own, found["fusion"]) for name, own in found.items()]
    print_table(["Model", "Shapes, %", "Print, %", "Pooled, %", "Fusion less this, points"], rows)


def _row(name: str, own: list[dict[str, Any]], fused: list[dict[str, Any]]) -> list[str]:
    (theirs, ours), half = ([row["score"] for row in side] for side in (own, fused)), len(own) // 2
    groups = [place % half // 2 for place in range(len(own))]  # A scene's questions are not independent.
    parts = (f"{100 * sum(part) / half:.1f}" for part in (theirs[:half], theirs[half:]))
    change = "" if own is fused else points(vars(stats.difference(ours, theirs, groups)))
    return [name, *parts, with_interval(vars(stats.score(theirs, groups)), ".1f", 100), change]


if __name__ == "__main__":
    typer.run(main)
