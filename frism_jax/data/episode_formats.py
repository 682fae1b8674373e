"""Converts one row to episodes. It may be in our format, or that of Bongard-OpenWorld, Bongard-HOI or Winoground."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion.errors import InputError
from frism_jax.data.episodes import Episode, Member
from frism_jax.data.fields import as_list, fields_of, first_of, is_empty
from frism_jax.data.image_fields import resolve_image
from frism_jax.data.images import Picture, is_file

_IS_POSITIVE = {
    **dict.fromkeys(("positive", "true", "1", "yes", "cat_2"), True),
    **dict.fromkeys(("negative", "false", "0", "no", "cat_1"), False),
}
"""The ways in which a row may spell its label."""
_OPENWORLD_IMAGES_PER_CLASS = 7
_OPEN_IMAGES_BOX_SCALE = 1.6


def episodes_of_row(origin: str, record: Any, folder: Path | None) -> list[Episode]:
    """Returns the episodes of one row: one in our format, two for a Bongard benchmark, and four for Winoground.

    `folder` is what image paths are relative to.
    """
    if isinstance(record, list):
        return _bongard_hoi_episodes(origin, record, folder)
    fields = fields_of(origin, record) if isinstance(record, dict) else {}
    if "imagefiles" in fields:
        return _bongard_openworld_episodes(origin, fields, folder)
    if "caption_0" in fields:
        return _winoground_episodes(origin, fields, folder)
    return [_native_episode(origin, fields, folder)]


def _optional_text(fields: Mapping[str, Any], *names: str) -> str:
    return str(first_of(fields, names) or "")


def _native_episode(origin: str, fields: Mapping[str, Any], folder: Path | None) -> Episode:
    """Returns the episode of a row with the fields `positives`, `negatives`, `query` and `label`."""

    def images(name: str) -> tuple[Picture, ...]:
        return tuple(resolve_image(origin, value, folder) for value in as_list(fields[name]))

    for name in ("positives", "negatives", "query", "label"):
        if is_empty(fields.get(name)):
            raise InputError(
                f'{origin}: "{name}" is missing or empty. An episode has positives, negatives, query, label.'
            )
    is_positive = _IS_POSITIVE.get(str(fields["label"]).strip().lower())
    if is_positive is None:
        raise InputError(f"{origin}: the label is '{fields['label']}'. Write positive or negative.")
    positives = images("positives")
    negatives = images("negatives")
    queries = images("query")
    if len(queries) != 1:
        raise InputError(f"{origin}: there are {len(queries)} queries. Write one episode for each.")
    return Episode(
        positives,
        negatives,
        queries[0],
        is_positive,
        origin,
        concept=_optional_text(fields, "concept"),
        category=_optional_text(fields, "category"),
        group=_optional_text(fields, "group") or origin,
    )


def _bongard_openworld_episodes(origin: str, fields: Mapping[str, Any], folder: Path | None) -> list[Episode]:
    """Returns the episodes of a row whose `imageFiles` lists seven positive and then seven negative images."""
    files = as_list(fields["imagefiles"])
    expected = 2 * _OPENWORLD_IMAGES_PER_CLASS
    if len(files) != expected:
        raise InputError(
            f"{origin}: imageFiles has {len(files)} images, and Bongard-OpenWorld has {expected}. Mend it."
        )
    images = [resolve_image(origin, name, folder) for name in files]
    positives = images[:_OPENWORLD_IMAGES_PER_CLASS]
    negatives = images[_OPENWORLD_IMAGES_PER_CLASS:]
    return _with_last_images_as_queries(origin, positives, negatives, _optional_text(fields, "concept"))


def _bongard_hoi_episodes(origin: str, record: list[Any], folder: Path | None) -> list[Episode]:
    """Returns the episodes of a row of the form [positives, negatives, concept]."""
    if len(record) < 2 or not isinstance(record[0], list) or not isinstance(record[1], list):
        raise InputError(f"{origin}: expected Bongard-HOI's [positives, negatives, concept]. Mend it.")
    positives = [_bongard_hoi_crop(origin, entry, folder) for entry in record[0]]
    negatives = [_bongard_hoi_crop(origin, entry, folder) for entry in record[1]]
    concept = str(record[-1]) if len(record) > 2 else ""
    return _with_last_images_as_queries(origin, positives, negatives, concept)


def _bongard_hoi_crop(origin: str, entry: Any, folder: Path | None) -> Picture:
    """Returns the cropped image of an entry with `im_path` and `crop_bbox`.

    As the benchmark's loader does, this scales the boxes on Open Images, and ignores one that then does not fit.
    """
    try:
        path = entry["im_path"]
        is_open_images = "openimages" in str(path)
        scale = _OPEN_IMAGES_BOX_SCALE if is_open_images else 1
        left, top, right, bottom = (int(scale * float(edge)) for edge in entry["crop_bbox"])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{origin}: each image needs an im_path and a crop_bbox of four numbers. Mend it.") from error
    image = resolve_image(origin, path, folder)
    if is_open_images:
        width, height = image.open().size
        if right > width or bottom > height:
            return image
    return dataclasses.replace(image, box=(left, top, right, bottom))


def _with_last_images_as_queries(
    origin: str, positives: Sequence[Picture], negatives: Sequence[Picture], concept: str
) -> list[Episode]:
    """Returns two episodes with the same examples. The last image of each class is held out as a query."""
    examples = (tuple(positives[:-1]), tuple(negatives[:-1]))
    episodes = []
    for class_name, images in (("positive", positives), ("negative", negatives)):
        if len(images) < 2:
            raise InputError(
                f"{origin}: the {class_name} class has {len(images)} images. It needs an example and a query."
            )
        is_positive = class_name == "positive"
        query_origin = f"{origin}, {class_name} query"
        episodes.append(Episode(*examples, images[-1], is_positive, query_origin, concept, group=origin))
    return episodes


def _winoground_episodes(origin: str, fields: Mapping[str, Any], folder: Path | None) -> list[Episode]:
    """Returns four episodes: each of two images must pick its caption, and each of two captions its image."""
    for name in ("caption_0", "caption_1", "image_0", "image_1"):
        if not fields.get(name):
            raise InputError(f'{origin}: "{name}" is missing or empty. Add it.')
    captions = [str(fields[name]).strip() for name in ("caption_0", "caption_1")]
    images = [_winoground_image(origin, fields[name], folder) for name in ("image_0", "image_1")]
    concept = _optional_text(fields, "collapsed_tag", "tag")

    def choose_among(options: Sequence[Member], queries: Sequence[Member], category: str) -> list[Episode]:
        return [
            Episode(
                positives=(options[0],),
                negatives=(options[1],),
                query=query,
                is_positive=index == 0,
                origin=f"{origin}, {category} choice {index}",
                concept=concept,
                category=category,
                group=origin,
            )
            for index, query in enumerate(queries)
        ]

    return choose_among(captions, images, "text") + choose_among(images, captions, "image")


def _winoground_image(origin: str, value: Any, folder: Path | None) -> Picture:
    """Returns an image of Winoground, whose rows name it without the folder `images` and the suffix `.png`."""
    if not isinstance(value, str):
        return resolve_image(origin, value, folder)
    for name in (value, f"{value}.png", f"images/{value}"):
        if folder and is_file(folder / name):
            return resolve_image(origin, name, folder)
    return resolve_image(origin, f"images/{value}.png", folder)
