"""Splits examples so that no image is on both sides."""

import random
from collections.abc import Sequence, Set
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

    keys = [example.keys for example in examples]
    for first, *others in keys:
        for other in others:
            parent[root(other)] = root(first)
    groups: dict[str, list[Example]] = {}
    for example, (first, *_) in zip(examples, keys, strict=True):
        groups.setdefault(root(first), []).append(example)
    return list(groups.values())


def split_by_image(
    examples: Sequence[Example], share: float, validate: bool, seed: int, trained: Set[str] = frozenset()
) -> Splits:
    """Gives `share` of the images to the test split and, with `validate`, as many to validation.

    What has a key in `trained` was trained on before, and is never held out.
    """
    held = 2 if validate else 1
    if len(examples) <= held:
        raise InputError(f"Calibration needs at least {held + 1} examples, and has {len(examples)}. Add more.")
    groups = image_groups(examples)
    if len(groups) <= held:
        progress.warn("There are too few images to hold any out, so the held-out KL is on seen images. Add more.")
        groups, trained = [[example] for example in examples], frozenset()
    random.Random(seed).shuffle(groups)
    fresh: list[list[Example]] = []
    seen: list[list[Example]] = []
    for group in groups:
        (fresh if all(trained.isdisjoint(example.keys) for example in group) else seen).append(group)
    if len(fresh) < held:
        raise InputError("The gates were trained on nearly all of these images. Give other --data to measure on.")
    size = min(max(1, round(share * len(groups))), (len(groups) - 1) // held, len(fresh) // held)
    parts = (fresh[size * held :] + seen, fresh[size : size * held], fresh[:size])
    return Splits(*([example for group in part for example in group] for part in parts))
