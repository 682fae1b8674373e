"""Reads Bongard problems that are laid out as in Bongard-RWR: numbered folders, each with `left` and `right`."""

from pathlib import Path

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data.episodes import Episode
from frism_jax.data.folders import image_files
from frism_jax.data.images import Picture

_SIDES = ("left", "right")
"""The folders of the positive and of the negative images."""


def problem_folders(root: Path) -> list[Path]:
    """Returns the numbered folders in `root`, in order, or nothing if none of them has both sides."""
    numbered = [path for path in root.iterdir() if path.name.isdecimal() and path.is_dir()]
    if not any(map(_has_both_sides, numbered)):
        return []
    return sorted(numbered, key=lambda folder: (int(folder.name), folder.name))


def warn_of_unread_problems(root: Path) -> None:
    """Warns of a folder in `root` that looks like a problem, but is passed over or taken for a part of a class."""
    candidates = [*sorted(root.glob("[!._]*")), *sorted(root.glob("[!._]*/[0-9]*/"))]
    problems = problem_folders(root)
    unread = next((folder for folder in candidates if folder not in problems and _has_both_sides(folder)), None)
    if unread is None:
        return
    fix = f"Pass --data {unread.parent}." if unread.name.isdecimal() else "Give it a number as its name."
    progress.warn(f"{unread} has the folders left and right, but is not read as a Bongard problem. {fix}")


def _has_both_sides(folder: Path) -> bool:
    return all(_side_folder(folder, side).is_dir() for side in _SIDES)


def _side_folder(problem: Path, side: str) -> Path:
    """Returns the path of a side, whose name may be in capitals. It need not exist."""
    spellings = [problem / name for name in (side, side.title(), side.upper())]
    return next((path for path in spellings if path.is_dir()), spellings[0])


def episode_pairs(problem: Path) -> list[list[Episode]]:
    """Returns a pair of episodes for each n, in which the n-th image of either side is held out as the query."""
    positives, negatives = (_read_side(_side_folder(problem, side)) for side in _SIDES)
    pairs = []
    for index, queries in enumerate(zip(positives, negatives, strict=False)):
        positive_examples = _without(positives, index)
        negative_examples = _without(negatives, index)
        pair = [
            Episode(
                positive_examples,
                negative_examples,
                query,
                is_positive=side == _SIDES[0],
                origin=str(query.content),
                concept=f"problem {problem.name}",
                group=str(problem),
            )
            for side, query in zip(_SIDES, queries, strict=True)
        ]
        pairs.append(pair)
    return pairs


def _read_side(folder: Path) -> list[Picture]:
    """Returns a side's distinct images. A copy would give a query away, so only the first is kept."""
    distinct: dict[str, Picture] = {}
    for picture in map(Picture, image_files(folder)):
        distinct.setdefault(picture.key, picture)
    if len(distinct) < 2:
        raise InputError(
            f"{folder} has {len(distinct)} different images, and needs an example and a query. Add images, or remove "
            "the problem."
        )
    return list(distinct.values())


def _without(images: list[Picture], index: int) -> tuple[Picture, ...]:
    return (*images[:index], *images[index + 1 :])
