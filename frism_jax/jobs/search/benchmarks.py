"""Reads a search's benchmarks, and divides them into a validation split to choose on and a test split to report."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from conversion.errors import InputError
from frism_jax.data.question import Question
from frism_jax.data.question_readers import read_questions
from frism_jax.evaluate.runner import BenchmarkData
from frism_jax.evaluate.splits import split_benchmarks
from frism_jax.merging.refusal import refuse
from frism_jax.recipes import Benchmark
from frism_jax.recipes.benchmarks import read_benchmarks

SUITES = ("reasoning", "perception")
"""The two groups of benchmarks. A search maximises the first while it keeps the second above a floor."""
Split = dict[str, list[BenchmarkData]]
"""The benchmarks of each suite, with the questions that are in this split."""


def read_splits(
    named_by_suite: Mapping[str, Any], validation_fraction: float, seed: int, force: bool = False
) -> tuple[Split, Split]:
    """Returns the validation split and the test split. An image that is in both is refused, unless `force` is set."""
    for suite in SUITES:
        if not named_by_suite.get(suite):
            raise InputError(f"The recipe names no {suite} benchmark. Add '{suite}: FILE', or a benchmark's name.")
    suites, benchmarks = [], []
    for suite in SUITES:
        for benchmark in read_benchmarks(named_by_suite[suite], {}):
            suites.append(suite)
            benchmarks.append(benchmark)

    validation: Split = {suite: [] for suite in SUITES}
    test: Split = {suite: [] for suite in SUITES}
    divided = _divide(benchmarks, validation_fraction, seed)
    for suite, benchmark, (validation_questions, test_questions) in zip(suites, benchmarks, divided, strict=True):
        if not validation_questions or not test_questions:
            raise InputError(f"{benchmark.name} has too few images to split. Add more, or change validation_share.")
        validation[suite].append(BenchmarkData(benchmark, validation_questions))
        test[suite].append(BenchmarkData(benchmark, test_questions))

    shared = image_keys(validation) & image_keys(test)
    if shared:
        fault = f"{len(shared)} images are in both validation and test, which flatters the winner. Remove them."
        refuse([fault], force)
    return validation, test


def _divide(
    benchmarks: Sequence[Benchmark], validation_fraction: float, seed: int
) -> list[tuple[Sequence[Question], Sequence[Question]]]:
    """Returns each benchmark's validation and test questions.

    A benchmark with a `validation` file keeps all its `data` for the test. The others are split together, so that an
    image that two of them use stays on one side.
    """
    questions = [read_questions(benchmark) for benchmark in benchmarks]
    to_split = [questions[index] for index, benchmark in enumerate(benchmarks) if not benchmark.validation]
    halves = iter(split_benchmarks(to_split, validation_fraction, seed))
    divided: list[tuple[Sequence[Question], Sequence[Question]]] = []
    for benchmark, all_questions in zip(benchmarks, questions, strict=True):
        if benchmark.validation:
            validation_file = dataclasses.replace(benchmark, data=benchmark.validation, data_split=None)
            divided.append((read_questions(validation_file), all_questions))
        else:
            divided.append(next(halves))
    return divided


def all_benchmarks(split: Split) -> list[BenchmarkData]:
    """Returns the benchmarks of both suites."""
    return [data for benchmarks in split.values() for data in benchmarks]


def image_keys(split: Split) -> set[str]:
    """Returns the digests of a split's images. A question without an image contributes the digest of its text."""
    keys: set[str] = set()
    for data in all_benchmarks(split):
        for question in data.questions:
            keys.update(question.example.keys)
    return keys
