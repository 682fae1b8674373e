"""Splits examples so that no image is on both sides."""

import random
from collections.abc import Sequence, Set
from typing import NamedTuple, TypeVar

from conversion.errors import InputError
from frism_jax.data.example import Example
from frism_jax.data.questions import Question
from frism_jax.merging.refusal import refuse

Keyed = TypeVar("Keyed", Example, Question)


class Splits(NamedTuple):
    train: list[Example]
    validation: list[Example]
    test: list[Example]


def image_groups(examples: Sequence[Keyed]) -> list[list[Keyed]]:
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
    groups: dict[str, list[Keyed]] = {}
    for example, (first, *_) in zip(examples, keys, strict=True):
        groups.setdefault(root(first), []).append(example)
    return list(groups.values())


def split_by_image(
    examples: Sequence[Example],
    share: float,
    validate: bool,
    seed: int,
    trained: Set[str] = frozenset(),
    force: bool = False,
) -> Splits:
    """Gives `share` of the images to the test split and, with `validate`, as many to validation.

    What has a key in `trained` was trained on before, and is never held out. With too few images for that,
    `force` holds out other questions on the same images.
    """
    held = 2 if validate else 1
    if len(examples) <= held:
        raise InputError(f"Calibration needs at least {held + 1} examples, and has {len(examples)}. Add more.")
    groups = image_groups(examples)
    if len(groups) <= held:
        fault = (
            f"The data has too few images to hold any out, so the KL would be measured on images that the merge was "
            f"fitted to. Give at least {held + 1}."
        )
        refuse([fault], force)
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


def split_benchmarks(
    benchmarks: Sequence[Sequence[Question]], share: float, seed: int
) -> list[tuple[list[Question], list[Question]]]:
    """Each benchmark's validation and test questions. No image is on both sides, in one benchmark or across them.

    Answers play no part in it.
    """
    groups = image_groups([question for questions in benchmarks for question in questions])
    group_of = {question: number for number, group in enumerate(groups) for question in group}
    validates: dict[int, bool] = {}
    for questions in benchmarks:
        own = list(dict.fromkeys(group_of[question] for question in questions))
        random.Random(seed).shuffle(own)
        wanted = round(share * len(own)) - sum(validates.get(group, False) for group in own)
        validates |= {group: place < wanted for place, group in enumerate(g for g in own if g not in validates)}
    return [
        ([q for q in own if validates[group_of[q]]], [q for q in own if not validates[group_of[q]]])
        for own in benchmarks
    ]
