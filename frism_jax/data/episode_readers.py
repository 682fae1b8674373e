"""Reads few-shot episodes from rows or folders of problems, or draws them from class folders or generated scenes."""

import dataclasses
import itertools
import random
from collections.abc import Sequence
from pathlib import Path

from conversion import hosts, storage
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data.episode_folders import episode_pairs, problem_folders, warn_of_unread_problems
from frism_jax.data.episode_formats import episodes_of_row
from frism_jax.data.episodes import Episode
from frism_jax.data.example import check_images
from frism_jax.data.fields import Row, parse_rows
from frism_jax.data.folders import image_files
from frism_jax.data.images import Picture
from frism_jax.data.readers import read_rows
from frism_jax.data.rows import ALL_ROWS
from frism_jax.data.synthetic import bongard
from frism_jax.recipes import EpisodeOptions

DEFAULT_SHOTS = 6
"""The default number of examples of each class in a drawn episode."""
DEFAULT_EPISODES = 500
"""The default number of episodes to draw."""

_WINOGROUND_FILE = "examples.jsonl"


def read_episodes(options: EpisodeOptions, seed: int, queries: int = 1) -> list[Episode]:
    """Returns the episodes of `options.data`. Every image is decoded once, so a broken one is reported at the start.

    Args:
        seed: Seeds the drawing of episodes from classes, and the choice of rows under `options.episodes`.
        queries: How many drawn episodes in a row share their examples. It is 1, or even.
    """
    episodes = hosts.run_on_all(lambda: _read_or_draw(options, random.Random(seed), queries))
    check_images([episode.example(options) for episode in episodes])
    return episodes


def _read_or_draw(options: EpisodeOptions, rng: random.Random, queries: int) -> list[Episode]:
    data = options.data
    if not data:
        raise InputError("There are no episodes. Pass --data: a file, a folder of class folders, or bongard:test.")
    path = storage.as_path(data)
    if data.startswith(bongard.PREFIX):
        contrasts = bongard.contrasts(data)
    elif (path / _WINOGROUND_FILE).is_file():
        return _read_from_rows(str(path / _WINOGROUND_FILE), options, rng)
    elif path.is_dir():
        warn_of_unread_problems(path)
        problems = problem_folders(path)
        if problems:
            return _select([pair for problem in problems for pair in episode_pairs(problem)], options, rng)
        contrasts = [_read_class_folders(path)]
    else:
        return _read_from_rows(str(path) if path.exists() else data, options, rng)
    shots = options.shots or DEFAULT_SHOTS
    _check_class_sizes(data, contrasts, shots, queries)
    return _draw_episodes(data, contrasts, shots, options.episodes or DEFAULT_EPISODES, rng, queries)


def _read_from_rows(source: str, options: EpisodeOptions, rng: random.Random) -> list[Episode]:
    """Returns the episodes in the rows of `source`, cut down to `options.episodes` and `options.shots`."""
    split = options.data_split
    rows, folder = read_rows(source, ALL_ROWS, options.data_config, split, question_column="query")
    # The rows of Bongard-HOI are lists, and so have no field `split`.
    if split and folder and all(isinstance(row.record, dict) for row in rows):
        rows = [Row(row.origin, row.record) for row in parse_rows(rows, split, options.data or source)]
    if options.images:
        folder = storage.as_path(options.images)
    return _select([episodes_of_row(row.origin, row.record, folder) for row in rows], options, rng)


def _select(episodes_by_row: Sequence[list[Episode]], options: EpisodeOptions, rng: random.Random) -> list[Episode]:
    """Returns the rows' episodes, cut down to `options.episodes` and `options.shots`."""
    if options.episodes:
        episodes_by_row = _sample_whole_rows(episodes_by_row, options.episodes, rng)
    episodes = list(itertools.chain.from_iterable(episodes_by_row))
    return _limit_shots(episodes, options.shots) if options.shots else episodes


def _sample_whole_rows(
    episodes_by_row: Sequence[list[Episode]], episode_count: int, rng: random.Random
) -> list[list[Episode]]:
    """Returns random rows, in their original order, with about `episode_count` episodes. At least one is returned."""
    wanted_rows = max(1, episode_count // len(episodes_by_row[0]))
    indices = rng.sample(range(len(episodes_by_row)), min(len(episodes_by_row), wanted_rows))
    return [episodes_by_row[index] for index in sorted(indices)]


def _limit_shots(episodes: Sequence[Episode], shots: int) -> list[Episode]:
    """Keeps the first `shots` examples of each class, and warns of episodes that have fewer."""
    short = [episode for episode in episodes if min(len(episode.positives), len(episode.negatives)) < shots]
    if short:
        progress.warn(f"{len(short)} episodes have under {shots} examples a side, such as {short[0].origin}.")
    return [
        dataclasses.replace(episode, positives=episode.positives[:shots], negatives=episode.negatives[:shots])
        for episode in episodes
    ]


def _read_class_folders(root: Path) -> bongard.Contrast:
    """Returns the images of each subfolder as one class."""
    folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))
    if len(folders) < 2:
        raise InputError(f"{root} has {len(folders)} class folders. Give a folder with two or more, each with images.")
    classes = {folder.name: list(map(Picture, image_files(folder))) for folder in folders}
    return bongard.Contrast(category="", classes=classes)


def _check_class_sizes(data: str, contrasts: Sequence[bongard.Contrast], shots: int, queries: int) -> None:
    """Refuses a class that has too few images for `shots` examples and its half of the `queries`."""
    needed = shots + _queries_per_class(queries)
    keys = "shots or queries" if queries > 2 else "shots"
    for contrast in contrasts:
        for name, images in contrast.classes.items():
            if len(images) >= needed:
                continue
            if data.startswith(bongard.PREFIX):
                fix = f"Raise the count of images, or lower {keys}."
            elif len(images) > 1:
                fix = f"Add images, or lower {keys}."
            else:
                fix = "Add images, or remove it."
            raise InputError(f"{data}: the class '{name}' has {len(images)} images, and needs {needed}. {fix}")


def _queries_per_class(queries: int) -> int:
    return max(1, queries // 2)


def _draw_episodes(
    data: str, contrasts: Sequence[bongard.Contrast], shots: int, count: int, rng: random.Random, queries: int
) -> list[Episode]:
    """Draws `count` episodes. The contrasts take turns, and positive and negative queries alternate."""
    per_class = _queries_per_class(queries)
    episodes = []
    for index in range(count):
        contrast = contrasts[index // (2 * per_class) % len(contrasts)]
        is_positive = index % 2 == 0
        origin = f"{data}, episode {index + 1}"
        if index % queries == 0:
            positive_class, negative_class = rng.sample(list(contrast.classes), 2)
            positives = rng.sample(contrast.classes[positive_class], per_class + shots)
            negatives = rng.sample(contrast.classes[negative_class], per_class + shots)
            group = origin
        query_class = positives if is_positive else negatives
        episodes.append(
            Episode(
                tuple(positives[per_class:]),
                tuple(negatives[per_class:]),
                query_class[index % queries // 2],
                is_positive,
                origin,
                concept=f"{positive_class} against {negative_class}",
                category=contrast.category,
                group=group,
            )
        )
    return episodes
