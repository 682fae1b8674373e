"""Scores a merge against the VLM without ever saving it: python examples/score_in_memory.py VLM DONOR BASE"""

import sys
from typing import Any

from PIL import Image

import frism_jax

RANK = 16
SCALE = 0.3
COLOURS = ("red", "green", "blue", "yellow")
SUMS = ((17, 25), (38, 46), (59, 13), (74, 19))


def questions() -> list[dict[str, Any]]:
    """Returns rows as a data file would hold them, but with the images as objects."""
    rows: list[dict[str, Any]] = []
    for colour in COLOURS:
        image = Image.new("RGB", (64, 64), colour)
        rows.append({"image": image, "question": "What colour is this?", "answer": colour, "category": "seeing"})
    for first, second in SUMS:
        rows.append({"question": f"What is {first} + {second}?", "answer": first + second, "category": "adding"})
    return rows


def main(vlm: str, donor: str, base: str) -> dict[str, Any]:
    """Adds the largest singular directions of the donor's delta to the VLM, and returns the comparison."""
    model = frism_jax.load(vlm)
    delta = frism_jax.delta(frism_jax.load(donor).params, frism_jax.load(base).params)
    basis = frism_jax.decompose(delta, rank=RANK)
    merged = model.replace(params=frism_jax.inject(model.params, basis, gates=1.0, scale=SCALE))

    result = frism_jax.eval(merged, against=model, data=questions(), max_new_tokens=16, split_images=False)
    for category, scores in result["categories"].items():
        before = result["against"]["categories"][category]
        print(f"{category}: {before['accuracy']:.0%} before the merge, {scores['accuracy']:.0%} after")
    return result


if __name__ == "__main__":
    main(*sys.argv[1:])
