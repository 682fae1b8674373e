"""Ten times the usual data: how time and memory grow. The model is tiny, so that the data's costs are what shows."""

import base64
import io
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from benchmarks.processes import Cost, frism, measure
from benchmarks.smolvlm import print_table

_MODELS = Path(__file__).parent.parent / "tests/stored/format-1.zip"
_BATCH = 50


def _images(count: int) -> Iterator[bytes]:
    """Each is different, and has 75 kB: 100 kB in base64."""
    for seed in range(count):
        pixels = np.random.default_rng(seed).integers(0, 256, (158, 158, 3), np.uint8)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=0)
        yield buffer.getvalue()


def calibration(work: Path, count: int) -> Cost:
    """FRISM, for one pass over the examples."""
    with (data := work / "data.jsonl").open("w") as file:
        for number, image in enumerate(_images(count)):
            (work / f"{number}.png").write_bytes(image)
            print(json.dumps({"image": f"{number}.png", "question": f"What is {number}?"}), file=file)
    keys = {"examples": count, "steps": count // _BATCH, "batch_size": _BATCH, "max_new_tokens": 4, "describe": 0}
    keys |= {"scale": 1, "force": True}  # The weights are random, and only the cost counts.
    keys |= {name: work / name for name in ("vlm", "donor", "base")} | {"data": data, "split_images": False}  # type: ignore[arg-type]
    return frism(*(f"--set={key}={value}" for key, value in keys.items()), out=work / "out")


def table(work: Path, count: int) -> Cost:
    """`frism eval` on every row of a table in VLMEvalKit's format."""
    with (data := work / "data.tsv").open("w") as file:
        print("index\timage\tquestion\tA\tB\tanswer", file=file)
        for number, image in enumerate(_images(count)):
            print(number, base64.b64encode(image).decode(), f"Is it {number}?", "Yes", "No", "A", sep="\t", file=file)
    asked = ["--data", data, "--max-new-tokens=4", "--set=split_images=false", "--out", work / "out"]
    return measure([sys.executable, "-m", "frism_jax", "eval", work / "vlm", *asked], work / "out")


def main(work: Path, usual: int = 1000) -> None:
    """WORK must not exist. It takes 1 GB, and is removed."""
    rows = []
    for job in (calibration, table):
        work.mkdir(parents=True)
        shutil.unpack_archive(_MODELS, work)
        small, large = job(work, usual), job(work, 10 * usual)
        shutil.rmtree(work)
        seconds, memory = (f"{small.seconds:.0f}, {large.seconds:.0f}", f"{small.gigabytes:.2f}, {large.gigabytes:.2f}")
        ratios = [f"{more / less:.2f}" for less, more in zip(small, large, strict=True)]
        rows.append([job.__name__, seconds, ratios[0], memory, ratios[1]])
    print_table(["Job", "Seconds", "Ratio", "Peak memory, GB", "Ratio"], rows)


if __name__ == "__main__":
    typer.run(main)
