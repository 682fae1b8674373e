"""A search's benchmarks, split into what chooses and what reports."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from conversion.errors import InputError
from frism_jax.data.questions import read_questions
from frism_jax.evaluate.runner import BenchmarkData
from frism_jax.evaluate.splits import split_benchmarks
from frism_jax.merging.refusal import refuse
from frism_jax.recipes.benchmarks import read_benchmarks

SUITES = ("reasoning", "perception")
Split = dict[str, list[BenchmarkData]]
"""By suite."""


def read_splits(named: Mapping[str, Any], share: float, seed: int, force: bool = False) -> tuple[Split, Split]:
    """Validation and test. A benchmark with a `validation` file keeps all its `data` for the test."""
    for suite in SUITES:
        if not named.get(suite):
            raise InputError(f"The recipe names no {suite} benchmark. Add '{suite}: FILE', or a benchmark's name.")
    listed = [(suite, own) for suite in SUITES for own in read_benchmarks(named[suite], {})]
    read = [read_questions(own) for _, own in listed]
    halves = iter(
        split_benchmarks([q for q, (_, own) in zip(read, listed, strict=True) if not own.validation], share, seed)
    )
    validation: Split = {suite: [] for suite in SUITES}
    test: Split = {suite: [] for suite in SUITES}
    for (suite, own), questions in zip(listed, read, strict=True):
        separate = own.validation and read_questions(dataclasses.replace(own, data=own.validation, data_split=None))
        for split, part in zip((validation, test), (separate, questions) if separate else next(halves), strict=True):
            if not part:
                raise InputError(f"{own.name} has too few images to split. Add more, or change validation_share.")
            split[suite].append(BenchmarkData(own, part))
    if shared := len(image_keys(validation) & image_keys(test)):
        refuse([f"{shared} images are in both validation and test, which flatters the winner. Remove them."], force)
    return validation, test


def all_benchmarks(*splits: Split) -> Sequence[BenchmarkData]:
    return [paper for split in splits for papers in split.values() for paper in papers]


def image_keys(split: Split) -> set[str]:
    """A question without an image stands for itself."""
    return {key for paper in all_benchmarks(split) for question in paper.questions for key in question.example.keys}
