"""Splits examples so that no image is on both sides."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data.example import Example


class Splits(NamedTuple):
    train: list[Example]
    validation: list[Example]
    test: list[Example]


def image_groups(examples: Sequence[Example]) -> list[list[Example]]:
    """Examples that share an image, directly or through others, in order of first appearance."""
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    keys = [[image.key for image in example.images] or [example.question] for example in examples]
    for first, *others in keys:
        for other in others:
            parent[root(other)] = root(first)
    groups: dict[str, list[Example]] = {}
    for example, (first, *_) in zip(examples, keys, strict=True):
        groups.setdefault(root(first), []).append(example)
    return list(groups.values())


def split_by_image(examples: Sequence[Example], share: float, validate: bool, seed: int) -> Splits:
    """Gives `share` of the images to the test split and, with `validate`, as many to validation."""
    needed = 3 if validate else 2
    if len(examples) < needed:
        raise InputError(f"Calibration needs at least {needed} examples, and has {len(examples)}. Add more.")
    groups = image_groups(examples)
    if len(groups) < needed:
        progress.warn("There are too few images to hold any out, so the held-out KL is on seen images. Add more.")
        groups = [[example] for example in examples]
    random.Random(seed).shuffle(groups)
    size = min(max(1, round(share * len(groups))), (len(groups) - 1) // (needed - 1))
    end = size * (needed - 1)
    parts = (groups[end:], groups[size:end], groups[:size])
    return Splits(*([example for group in part for example in group] for part in parts))
