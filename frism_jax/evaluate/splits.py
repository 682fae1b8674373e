"""Splits examples so that no image is in two splits."""

import itertools
import random
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple, TypeVar

from scipy.cluster.hierarchy import DisjointSet

from conversion.errors import InputError
from frism_jax.data.example import Example
from frism_jax.data.question import Question
from frism_jax.merging.refusal import refuse

Item = TypeVar("Item", Example, Question)


class Splits(NamedTuple):
    """The examples for fitting a merge, for tuning its scale or budget, and for its final measurement."""

    train: list[Example]
    validation: list[Example]
    test: list[Example]


def image_groups(items: Sequence[Item]) -> list[list[Item]]:
    """Groups the items that share one of their `keys`, such as an image, directly or through other items.

    The groups, and the items within each, are in order of first appearance.
    """
    keys_by_item = [item.keys for item in items]
    connected_keys = DisjointSet(itertools.chain.from_iterable(keys_by_item))
    for first_key, *other_keys in keys_by_item:
        for key in other_keys:
            connected_keys.merge(first_key, key)

    groups: dict[str, list[Item]] = {}
    for item, keys in zip(items, keys_by_item, strict=True):
        root_key = connected_keys[keys[0]]
        groups.setdefault(root_key, []).append(item)
    return list(groups.values())


def split_by_image(
    examples: Sequence[Example],
    fraction: float,
    validate: bool,
    seed: int,
    trained_keys: Set[str] = frozenset(),
    force: bool = False,
) -> Splits:
    """Returns a random split of `examples` that keeps each of their `image_groups` whole.

    Args:
        examples: The calibration examples.
        fraction: The fraction of the groups that goes to the test split. Every split gets at least one group.
        validate: Whether as many groups go to a validation split. Otherwise that split is empty.
        seed: The seed of the shuffle.
        trained_keys: The keys of images that an earlier run trained on. These are never held out.
        force: If there are too few images to hold any out, hold out other questions on the same images.
    """
    held_out_splits = 2 if validate else 1
    minimum = held_out_splits + 1
    if len(examples) < minimum:
        raise InputError(f"Calibration needs at least {minimum} examples, and has {len(examples)}. Add more.")
    groups = image_groups(examples)
    if len(groups) < minimum:
        fault = (
            "The data has too few images to hold any out, so the KL would be measured on images that the merge was "
            f"fitted to. Give at least {minimum}."
        )
        refuse([fault], force)
        groups = [[example] for example in examples]
        trained_keys = frozenset()
    random.Random(seed).shuffle(groups)

    unseen_groups = []
    seen_groups = []
    for group in groups:
        if all(trained_keys.isdisjoint(example.keys) for example in group):
            unseen_groups.append(group)
        else:
            seen_groups.append(group)
    if len(unseen_groups) < held_out_splits:
        raise InputError("The gates were trained on nearly all of these images. Give other --data to measure on.")

    # Only unseen groups can be held out, and one group must remain for training.
    most_held_out = min(len(unseen_groups), len(groups) - 1)
    test_size = min(max(1, round(fraction * len(groups))), most_held_out // held_out_splits)
    held_out_size = test_size * held_out_splits
    return Splits(
        train=_flatten(unseen_groups[held_out_size:] + seen_groups),
        validation=_flatten(unseen_groups[test_size:held_out_size]),
        test=_flatten(unseen_groups[:test_size]),
    )


def split_benchmarks(
    benchmarks: Sequence[Sequence[Question]], fraction: float, seed: int
) -> list[tuple[list[Question], list[Question]]]:
    """Returns each benchmark's validation and test questions, with `fraction` of its images in validation.

    No image is on both sides, within one benchmark or across them. The answers play no part in the split.
    """
    group_of_question: dict[Question, int] = {}
    for index, members in enumerate(image_groups(_flatten(benchmarks))):
        group_of_question.update(dict.fromkeys(members, index))

    assigned_groups: set[int] = set()
    validation_groups: set[int] = set()
    splits = []
    for questions in benchmarks:
        groups = list(dict.fromkeys(group_of_question[question] for question in questions))
        random.Random(seed).shuffle(groups)
        # A group that an earlier benchmark shares keeps its side, and counts towards this benchmark's fraction.
        still_needed = round(fraction * len(groups)) - len(validation_groups.intersection(groups))
        new_groups = [group for group in groups if group not in assigned_groups]
        validation_groups.update(new_groups[: max(0, still_needed)])
        assigned_groups.update(new_groups)

        validation = [question for question in questions if group_of_question[question] in validation_groups]
        test = [question for question in questions if group_of_question[question] not in validation_groups]
        splits.append((validation, test))
    return splits


def _flatten(groups: Iterable[Sequence[Item]]) -> list[Item]:
    return list(itertools.chain.from_iterable(groups))
