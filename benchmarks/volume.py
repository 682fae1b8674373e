"""Measures how time and memory grow with ten times the usual data. The model is tiny, so the data's costs dominate."""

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

from benchmarks.processes import Cost, measure_merge, measure_writing, set_flags
from benchmarks.tables import print_table

_TINY_MODELS = Path(__file__).parent.parent / "tests/stored/format-1.zip"
_BATCH_SIZE = 50
_IMAGE_SHAPE = (158, 158, 3)
"""As an uncompressed PNG, such an image has 75 kB, which is 100 kB in base64."""


def _random_pngs(count: int) -> Iterator[bytes]:
    """Yields `count` different images of noise."""
    for seed in range(count):
        pixels = np.random.default_rng(seed).integers(0, 256, _IMAGE_SHAPE, np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG", compress_level=0)
        yield buffer.getvalue()


def _measure_calibration(work: Path, count: int) -> Cost:
    """Returns the cost of a FRISM merge that trains for one epoch on `count` examples."""
    data = work / "data.jsonl"
    with data.open("w") as file:
        for index, png in enumerate(_random_pngs(count)):
            (work / f"{index}.png").write_bytes(png)
            print(json.dumps({"image": f"{index}.png", "question": f"What is {index}?"}), file=file)
    flags = set_flags(
        vlm=work / "vlm",
        donor=work / "donor",
        base=work / "base",
        data=data,
        split_images=False,
        examples=count,
        steps=count // _BATCH_SIZE,
        batch_size=_BATCH_SIZE,
        max_new_tokens=4,
        describe=0,
        scale=1,
        force=True,  # The weights are random, and only the cost counts.
    )
    return measure_merge(*flags, out=work / "out")


def _measure_evaluation(work: Path, count: int) -> Cost:
    """Returns the cost of `frism eval` on a table of `count` rows in VLMEvalKit's format."""
    data = work / "data.tsv"
    with data.open("w") as file:
        print("index\timage\tquestion\tA\tB\tanswer", file=file)
        for index, png in enumerate(_random_pngs(count)):
            print(index, base64.b64encode(png).decode(), f"Is it {index}?", "Yes", "No", "A", sep="\t", file=file)
    out = work / "out"
    flags = ["--data", data, "--max-new-tokens=4", "--set=split_images=false", "--out", out]
    return measure_writing([sys.executable, "-m", "frism_jax", "eval", work / "vlm", *flags], out)


def main(work: Path, usual: int = 1000) -> None:
    """Runs a merge and an evaluation on USUAL examples, and on ten times as many.

    WORK must not exist. It grows to 1 GB, and is removed afterwards.
    """
    rows = []
    for name, measure in {"calibration": _measure_calibration, "table": _measure_evaluation}.items():
        work.mkdir(parents=True)
        shutil.unpack_archive(_TINY_MODELS, work)
        small = measure(work, usual)
        large = measure(work, 10 * usual)
        shutil.rmtree(work)
        cells = [
            name,
            f"{small.seconds:.0f}, {large.seconds:.0f}",
            f"{large.seconds / small.seconds:.2f}",
            f"{small.gigabytes:.2f}, {large.gigabytes:.2f}",
            f"{large.gigabytes / small.gigabytes:.2f}",
        ]
        rows.append(cells)
    print_table(["Job", "Seconds", "Ratio", "Peak memory, GB", "Ratio"], rows)


if __name__ == "__main__":
    typer.run(main)
