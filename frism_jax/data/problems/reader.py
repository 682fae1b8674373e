"""Reads a user's problems from any source that `frism eval` reads, and divides them into tasks and splits."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from scipy.cluster.hierarchy import DisjointSet

from conversion import hosts
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.cache import digest
from frism_jax.data.answers import normalize_unicode
from frism_jax.data.example import Example, check_images
from frism_jax.data.fields import Row, as_text, parse_rows
from frism_jax.data.images import Picture
from frism_jax.data.problems.formats import ProblemRow, as_problem_row, as_problems, read_image
from frism_jax.data.problems.problem import MIN_TEST_CLUSTERS, Problem, Split, Task, split_of
from frism_jax.data.readers import read_rows
from frism_jax.data.tables import NoHeader

MIN_PROBLEMS = 40
"""The fewest problems that a source must have, and that make a category a task."""

_ALL_PROBLEMS = "your problems"
_OTHER_PROBLEMS = "other problems"


def read_tasks(data: str, limit: int, config: str | None, split: str | None, seed: int) -> list[Task]:
    """Returns a task for each large category of the problems in `data`, and one for all the others.

    No answer has a say in which problems are used, in their order or in their splits.

    Args:
        data: A file, a folder, a Hub data set or a name from `in_memory_rows`.
        limit: The most problems to use. They are the first rows of Parquet files and of the Hub, which are streamed,
            and a random sample of other data.
        config: The configuration of a data set.
        split: The split of the source to read. Its rows are divided anew into train, validation and test problems.
        seed: Chooses the sample and the order of the problems.
    """
    rows, duplicates, images = hosts.run_on_all(lambda: _read_problem_rows(data, limit, config, split, seed))
    check_images([Example("", (image,)) for image in images.values()])
    groups = _groups([*rows, *duplicates], images)

    converted = as_problems(rows, images)
    # An answer such as 1,234 is read by the other rows' answers, so these rows are read again without the test rows.
    converted |= as_problems([row for row in rows if split_of(groups[row.key]) != "test"], images)
    problems = [dataclasses.replace(converted[row.key][0], group=groups[row.key]) for row in rows]
    categories = _with_one_spelling([converted[row.key][1] or "" for row in rows])
    _check_enough(data, problems)

    answered = sum(problem.answer is not None for problem in problems)
    progress.log.info('Read %d distinct problems from %s, of which %d have an "answer".', len(problems), data, answered)
    by_task = _by_task(problems, categories)
    return [Task(name, 1, functools.partial(_first_of_split, by_task[name])) for name in sorted(by_task)]


def _read_problem_rows(
    data: str, limit: int, config: str | None, split: str | None, seed: int
) -> tuple[list[ProblemRow], list[ProblemRow], dict[str, Picture]]:
    """Returns up to `limit` shuffled rows, the later rows that have the same keys, and the rows' images by key."""
    source_rows, folder = _read_source_rows(data, limit, config, split)
    rows_by_key = collections.defaultdict(list)
    for row in map(as_problem_row, parse_rows(source_rows, split if folder else None, data)):
        rows_by_key[row.key].append(row)
    keys = sorted(rows_by_key, key=lambda key: digest(seed, key))[:limit]
    rows = [rows_by_key[key][0] for key in keys]
    duplicates = [row for key in keys for row in rows_by_key[key][1:]]
    images = {row.key: read_image(row, folder) for row in rows}
    return rows, duplicates, {key: image for key, image in images.items() if image}


def _read_source_rows(data: str, limit: int, config: str | None, split: str | None) -> tuple[list[Row], Path | None]:
    """Calls `read_rows`. A table's header may have "problem" in place of "question"."""
    try:
        return read_rows(data, limit, config, split)
    except NoHeader:
        with contextlib.suppress(NoHeader):
            return read_rows(data, limit, config, split, question_column="problem")
        raise


def _groups(rows: Sequence[ProblemRow], images: Mapping[str, Picture]) -> dict[str, str]:
    """Returns each row's group, by key. Rows that share a key, a context, a story, an image or `group` are in one."""
    contexts = DisjointSet(row.context for row in rows)
    first_context: dict[tuple[str, str], str] = {}
    for row in rows:
        image_key = images[row.key].key if row.key in images else ""
        links = {"key": row.key, "story": row.story, "image": image_key, "group": as_text(row.row.fields.get("group"))}
        for field, value in links.items():
            if value:
                contexts.merge(row.context, first_context.setdefault((field, value), row.context))
    group_of_context: dict[str, str] = {}
    for linked in contexts.subsets():
        group_of_context |= dict.fromkeys(linked, min(linked))
    return {row.key: group_of_context[row.context] for row in rows}


def _with_one_spelling(categories: Sequence[str]) -> list[str]:
    """Gives categories that differ only in case, in Unicode's spelling or by a final period their commonest form."""
    common_form: dict[str, str] = {}
    renamed = {}
    for category, _ in collections.Counter(categories).most_common():
        renamed[category] = common_form.setdefault(normalize_unicode(category).casefold().rstrip("."), category)
    return [renamed[category] for category in categories]


def _missing_splits(problems: Sequence[Problem]) -> list[str]:
    present = {problem.split for problem in problems}
    return [split for split in get_args(Split) if split not in present]


def _check_enough(data: str, problems: Sequence[Problem]) -> None:
    if len(problems) < MIN_PROBLEMS:
        raise InputError(
            f"{data} has too few distinct problems to divide into train, validation and test problems: "
            f"{len(problems)}. Give at least {MIN_PROBLEMS}, and a few hundred for a clear verdict."
        )
    missing = _missing_splits(problems)
    if missing:
        group_count = len({problem.group for problem in problems})
        raise InputError(
            f'No problem of {data} falls in the {missing[0]} split. Problems that share an image, a table or a "group" '
            f"stay together, and the number of such sets is {group_count}. Add problems that share none."
        )
    test_groups = len({problem.group for problem in problems if problem.split == "test"})
    if test_groups < MIN_TEST_CLUSTERS:
        raise InputError(
            f"The test split of {data} has {test_groups} independent problems, and a verdict needs "
            f'{MIN_TEST_CLUSTERS}. Problems that share an image, a table or a "group" count as one. Add others.'
        )


def _by_task(problems: Sequence[Problem], categories: Sequence[str]) -> dict[str, list[Problem]]:
    """Returns the problems of each task, in their order. Every task has problems in every split."""
    by_category = collections.defaultdict(list)
    for problem, category in zip(problems, categories, strict=True):
        by_category[category].append(problem)
    by_task = {}
    for category, members in by_category.items():
        if category and category != _OTHER_PROBLEMS and len(members) >= MIN_PROBLEMS and not _missing_splits(members):
            by_task[category] = members
    if not by_task:
        return {_ALL_PROBLEMS: list(problems)}

    others = [problem for problem, category in zip(problems, categories, strict=True) if category not in by_task]
    if not _missing_splits(others):
        by_task[_OTHER_PROBLEMS] = others
    elif others:
        progress.warn(
            f"The problems outside the large categories ({len(others)}, such as {others[0].origin}) are too few to "
            'divide into splits, so they are not used. Give them the "category" of other rows.'
        )
    return by_task


def _first_of_split(problems: Sequence[Problem], split: Split, count: int) -> list[Problem]:
    return [problem for problem in problems if problem.split == split][:count]
