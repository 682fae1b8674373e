"""Runs each job as a whole process: in PyTorch, then ours with an empty compilation cache, then with a warm one."""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import typer

from benchmarks.processes import Cost, timed
from benchmarks.pytorch import shared
from benchmarks.study.items import easy_vqa_rows, write_rows
from frism_jax.data.scenes import calibration_scenes
from frism_jax.recipes import read_recipe

_MODELS = read_recipe("smolvlm-256m")
_PEERS, _OURS = "benchmarks.pytorch.peers", "benchmarks.pytorch.ours"
Found = dict[str, Any]


class Job(NamedTuple):
    theirs: Sequence[object]
    ours: Sequence[object]
    remark: Callable[[Found, Found], str] = lambda theirs, ours: ""
    """From what each side printed."""


def _calibration(work: Path, count: int) -> str:
    """One example an image: a scene's two short questions and its long one take turns."""
    rows, scenes = [], calibration_scenes(3 * count, seed=0)
    for example in (scenes[3 * index + index % 3] for index in range(count)):
        example.images[0].open().save(path := work / f"{example.group}.png")
        rows.append({"image": str(path), "question": example.question})
    return write_rows(work / "calibration.jsonl", rows)


def _settings(**keys: object) -> list[str]:
    return ["--json", *(f"--set={name}={value}" for name, value in keys.items())]


def _alone(theirs: Found, ours: Found) -> str:
    ratio = theirs["seconds"] / ours["seconds"]
    return f"The work alone: {theirs['seconds']:.3g} s and {ours['seconds']:.3g} s, {ratio:.2f}x."


def _with_rate(theirs: Found, ours: Found) -> str:
    share = ours["flops"] / ours["seconds"] / ours["peak"]
    losses = f"First losses: {theirs['losses'][0]:.4g} and {ours['losses'][0]:.4g}."
    return f"{_alone(theirs, ours)} {share:.0%} of {ours['peak'] / 1e9:.0f} GFLOPS. {losses}"


def _same_replies(theirs: Found, ours: Found) -> str:
    lines = Path(ours["out"], "predictions.jsonl").read_text().splitlines()
    same = sum(json.loads(line)["token_ids"] == own for line, own in zip(lines, theirs["replies"], strict=True))
    return f"{same} of {len(lines)} replies are the same."


def _run(command: Sequence[object], out: Path, compiled: str) -> tuple[Cost, Found]:
    shutil.rmtree(out, ignore_errors=True)
    cost, printed = timed([sys.executable, "-m", *command], compiled)
    return cost, json.loads(printed)


def main(
    work: Path,
    jobs: str = "frism,step,decompose,eval,decode1,decode16",
    bfloat16: bool = False,
    vlm: str = _MODELS["vlm"],
    donor: str = _MODELS["donor"],
    base: str = _MODELS["base"],
    examples: int = 16,
    steps: int = 12,
    questions: int = 200,
    width: int = 3584,
    shape: str = "135m",
) -> None:
    """With --bfloat16, PyTorch runs in that dtype and ours is mixed: the fastest where a CPU has the instructions."""
    (work := work.resolve()).mkdir(parents=True, exist_ok=True)
    (their_dtype, dtype), out = ("bfloat16", "mixed") if bfloat16 else ("float32", "float32"), work / "out"
    scenes, asked = _calibration(work, examples), write_rows(work / "easy-vqa.jsonl", easy_vqa_rows("test", questions))
    common = {"split_images": "false", "compute_dtype": dtype}
    merge = {"vlm": vlm, "donor": donor, "base": base, "data": scenes, "steps": steps, "batch_size": 4, "describe": 0}
    merge |= {"learning_rate": shared.RATE, "alpha": shared.ALPHA, "max_new_tokens": shared.ANSWER_TOKENS}
    merge |= {"scale": 1, "force": True}  # FRISM as the peer runs it. So few steps need not give a good model.
    answer = _settings(data=asked, hide_choices="true", max_new_tokens=shared.REPLY_TOKENS, **common)
    step = ["benchmarks.step", "--cpu", f"--shape={shape}", "--length=160", "--steps=5"]
    step += [*["--bfloat16"] * bfloat16, "--side"]
    known = {
        "frism": Job(
            [_PEERS, "frism", vlm, donor, base, scenes, out, steps, merge["batch_size"], their_dtype],
            ["frism_jax", "merge", "--out", out, *_settings(held_out=0.05, **merge, **common)],
            lambda theirs, ours: f"Energy let in: {theirs['energy']:.2f} and {ours['energy']:.2f}.",
        ),
        "step": Job([*step, "PyTorch"], [*step, "frism-jax"], _with_rate),
        "decompose": Job(
            [_PEERS, "decompose", width],
            [_OURS, "decompose", width],
            lambda theirs, ours: f"{_alone(theirs, ours)} Σs differs by {ours['check'] / theirs['check'] - 1:.0e}.",
        ),
        "eval": Job(
            [_PEERS, "answer", vlm, asked, their_dtype],
            ["frism_jax", "eval", vlm, "--out", out, *answer],
            _same_replies,
        ),
    }
    for rows in (1, 16):
        known[f"decode{rows}"] = Job(
            [_PEERS, "decode", vlm, rows, their_dtype], [_OURS, "decode", vlm, rows, dtype], _alone
        )

    print("| Job | PyTorch | Ours, cold | Ours, warm | Speed, cold and warm | |\n" + "|---" * 6 + "|")
    for name in jobs.split(","):
        job = known[name]
        with tempfile.TemporaryDirectory() as compiled:
            costs, found = zip(*(_run(own, out, compiled) for own in (job.theirs, job.ours, job.ours)), strict=True)
        cells = [f"{cost.seconds:.0f} s, {cost.gigabytes:.1f} GB" for cost in costs]
        cells.append(", ".join(f"{costs[0].seconds / own.seconds:.2f}x" for own in costs[1:]))
        print(f"| {name} | {' | '.join(cells)} | {job.remark(found[0], found[-1])} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
