"""Episodes from our JSON Lines, Bongard-OpenWorld, Bongard-HOI, Winoground, class folders or our generator."""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from conversion import hosts, storage
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data import bongard
from frism_jax.data.episodes import Episode, Member
from frism_jax.data.example import check_images
from frism_jax.data.fields import as_list, fields_of, first_of, parse_rows
from frism_jax.data.folders import image_files
from frism_jax.data.image_fields import resolve_image
from frism_jax.data.images import Picture, is_file
from frism_jax.data.readers import read_rows
from frism_jax.recipes import EpisodeOptions

SHOTS, DRAWN = 6, 500
"""By default: the examples a side, and the episodes, where they are drawn."""
_LABELS = dict.fromkeys(("positive", "true", "1", "yes", "cat_2"), True)
_LABELS |= dict.fromkeys(("negative", "false", "0", "no", "cat_1"), False)


def read_episodes(options: EpisodeOptions, seed: int, in_pairs: bool = False) -> list[Episode]:
    """Every image is opened once, so that a missing or broken one is named now.

    With `in_pairs`, each two drawn episodes share their examples, as Bongard-OpenWorld's do.
    """
    episodes = hosts.run_on_all(lambda: _read(options, random.Random(seed), in_pairs))
    check_images([episode.example(options) for episode in episodes])
    return episodes


def _read(options: EpisodeOptions, rng: random.Random, in_pairs: bool) -> list[Episode]:
    if not (data := options.data):
        raise InputError("There are no episodes. Pass --data: a file, a folder of class folders, or bongard:test.")
    shots, path, split = options.shots or SHOTS, storage.as_path(data), options.data_split
    if data.startswith(bongard.PREFIX):
        return _drawn(data, bongard.contrasts(data), shots, options.episodes or DRAWN, rng, in_pairs)
    if (path / "examples.jsonl").is_file():
        path /= "examples.jsonl"
    elif path.is_dir():
        return _drawn(data, _classes(path), shots, options.episodes or DRAWN, rng, in_pairs)
    rows, folder = read_rows(str(path) if path.exists() else data, 1 << 62, options.data_config, split, "query")
    if split and folder and all(isinstance(record, dict) for _, record in rows):
        rows = [(origin, record) for origin, record, _ in parse_rows(rows, split, data)]
    folder = storage.as_path(options.images) if options.images else folder
    problems = [[*_problem(origin, record, folder)] for origin, record in rows]
    if options.episodes:  # Whole problems are kept.
        count = min(len(problems), max(1, options.episodes // len(problems[0])))
        problems = [problems[place] for place in sorted(rng.sample(range(len(problems)), count))]
    episodes = [episode for problem in problems for episode in problem]
    if short := [e for e in episodes if min(len(e.positives), len(e.negatives)) < (options.shots or 0)]:
        progress.warn(f"{len(short)} episodes have under {options.shots} examples a side, such as {short[0].origin}.")
    return [
        dataclasses.replace(e, positives=e.positives[: options.shots], negatives=e.negatives[: options.shots])
        for e in episodes
    ]


def _problem(origin: str, record: Any, folder: Path | None) -> Iterator[Episode]:
    if isinstance(record, list):
        if len(record) < 2 or not all(isinstance(side, list) for side in record[:2]):
            raise InputError(f"{origin}: expected Bongard-HOI's [positives, negatives, concept]. Mend it.")
        sides = [[_cropped(origin, own, folder) for own in side] for side in record[:2]]
        return _with_last_as_queries(origin, sides, str(record[-1]) if len(record) > 2 else "")
    fields = fields_of(origin, record) if isinstance(record, dict) else {}
    concept = str(first_of(fields, ["concept"]) or "")
    if "imagefiles" in fields:
        if len(files := as_list(fields["imagefiles"])) != 14:
            raise InputError(f"{origin}: imageFiles has {len(files)} images, and Bongard-OpenWorld has 14. Mend it.")
        pictures = [resolve_image(origin, name, folder) for name in files]
        return _with_last_as_queries(origin, [pictures[:7], pictures[7:]], concept)
    if "caption_0" in fields:
        return _winoground(origin, fields, folder)
    if absent := [key for key in ("positives", "negatives", "query", "label") if first_of(fields, [key]) is None]:
        raise InputError(
            f'{origin}: "{absent[0]}" is missing or empty. An episode has positives, negatives, query, label.'
        )
    if (label := _LABELS.get(str(fields["label"]).strip().lower())) is None:
        raise InputError(f"{origin}: the label is '{fields['label']}'. Write positive or negative.")
    positives, negatives, query = (
        tuple(resolve_image(origin, name, folder) for name in as_list(fields[key]))
        for key in ("positives", "negatives", "query")
    )
    if len(query) != 1:
        raise InputError(f"{origin}: there are {len(query)} queries. Give each its own episode.")
    category, group = (str(first_of(fields, [key]) or "") for key in ("category", "group"))
    return iter([Episode(positives, negatives, query[0], label, origin, concept, category, group or origin)])


def _with_last_as_queries(origin: str, sides: Sequence[Sequence[Picture]], concept: str) -> Iterator[Episode]:
    for name, side, sign in zip(("positive", "negative"), sides, (True, False), strict=True):
        if len(side) < 2:
            raise InputError(f"{origin}: the {name} class has {len(side)} images. It needs an example and a query.")
        shown = (tuple(own[:-1]) for own in sides)
        yield Episode(next(shown), next(shown), side[-1], sign, f"{origin}, {name} query", concept, group=origin)


def _cropped(origin: str, record: Any, folder: Path | None) -> Picture:
    """As the benchmark's own loader does, this scales boxes on Open Images, and ignores one that then does not fit."""
    try:
        path, scale = record["im_path"], 1.6 if "openimages" in str(record["im_path"]) else 1
        left, top, right, bottom = (int(scale * float(edge)) for edge in record["crop_bbox"])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{origin}: each image needs an im_path and a crop_bbox of four numbers. Mend it.") from error
    picture = resolve_image(origin, path, folder)
    if scale != 1 and (np.array([right, bottom]) > picture.open().size).any():
        return picture
    return dataclasses.replace(picture, box=(left, top, right, bottom))


def _winoground(origin: str, fields: Mapping[str, Any], folder: Path | None) -> Iterator[Episode]:
    """Each image must pick its caption, and each caption its image."""

    def picture(value: Any) -> Picture:
        names = [value, f"{value}.png", f"images/{value}", f"images/{value}.png"] if isinstance(value, str) else []
        found = next((name for name in names if folder and is_file(folder / name)), names[-1] if names else value)
        return resolve_image(origin, found, folder)

    if absent := [key for key in ("caption_0", "caption_1", "image_0", "image_1") if not first_of(fields, [key])]:
        raise InputError(f'{origin}: "{absent[0]}" is missing or empty. Add it.')
    captions, images = (
        [str(fields[f"caption_{n}"]).strip() for n in (0, 1)],
        [picture(fields[f"image_{n}"]) for n in (0, 1)],
    )
    concept = str(first_of(fields, ["collapsed_tag", "tag"]) or "")
    kinds: dict[str, tuple[Sequence[Member], ...]] = {"text": (captions, images), "image": (images, captions)}
    for kind, (choices, queries) in kinds.items():
        for number, query in enumerate(queries):
            named = f"{origin}, {kind} choice {number}"
            yield Episode((choices[0],), (choices[1],), query, not number, named, concept, kind, origin)


def _classes(root: Path) -> list[bongard.Contrast]:
    folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))
    if len(folders) < 2:
        raise InputError(f"{root} has {len(folders)} class folders. Give a folder with two or more, each with images.")
    return [bongard.Contrast("", {own.name: [*map(Picture, image_files(own))] for own in folders})]


def _drawn(
    data: str, contrasts: Sequence[bongard.Contrast], shots: int, count: int, rng: random.Random, in_pairs: bool
) -> list[Episode]:
    """The contrasts take turns, each with a positive query and then a negative one."""
    for name, pictures in (pair for contrast in contrasts for pair in contrast.classes.items()):
        if len(pictures) <= shots:
            fix = "Add images, or lower shots." if len(pictures) > 1 else "Add images, or remove it."
            fix = "Raise the count of images, or lower shots." if data.startswith(bongard.PREFIX) else fix
            raise InputError(f"{data}: the class '{name}' has {len(pictures)} images, and needs {shots + 1}. {fix}")
    episodes = []
    for number in range(count):
        (category, classes), sign = contrasts[number // 2 % len(contrasts)], not number % 2
        origin = f"{data}, episode {number + 1}"
        if sign or not in_pairs:
            names, group = rng.sample(list(classes), 2), origin
            (query, *positives), (other, *negatives) = (rng.sample(classes[name], shots + 1) for name in names)
        shown, concept = (tuple(positives), tuple(negatives)), " against ".join(names)
        episodes.append(Episode(*shown, query if sign else other, sign, origin, concept, category, group))
    return episodes
