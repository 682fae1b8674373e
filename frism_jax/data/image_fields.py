"""Finds the images that a row holds or names."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from conversion import storage
from conversion.errors import InputError, first_line
from frism_jax.data.fields import QUESTION_FIELDS, as_list, first_of, is_empty
from frism_jax.data.images import IMAGE_SUFFIXES, Picture, is_file

_IMAGE_FIELDS = ("decoded_image", "image", "images", "image_path", "file_name")
_NUMBERED_IMAGE_FIELDS = tuple(f"image_{number}" for number in range(1, 10))
_VIDEO_FIELDS = ("video", "videos", "video_path")
_OPTION_COLUMNS = tuple("abcdefghij")
_TEXT_FIELDS = (
    *QUESTION_FIELDS,
    *("answer", "answers", "label", "choices", "options", "hint", "group", "id"),
    *_OPTION_COLUMNS,
)
"""These fields may hold the name of an image file without meaning that the image is to be shown."""
_IMAGE_LIKE_NAME = re.compile(r"(?:img|image|pic|picture|photo)s?(?:[ _-]?(?:file|path|url|name|base64|\d)s?)?")
_ENCODED_IMAGE_PREFIXES = ("data:image/", "iVBORw0KGgo", "/9j/")
"""How a data URL starts, and how PNG and JPEG files start in base64."""


def read_images(origin: str, fields: Mapping[str, Any], folder: Path | None) -> tuple[Picture, ...]:
    """Returns the images of a row. A row with a video, or with an image under an unknown name, is refused.

    `folder` is what image paths are relative to. A Hub data set has none, and may not name local files.
    """
    for name in _VIDEO_FIELDS:
        if fields.get(name):
            raise InputError(f'{origin}: Video input ("{name}") is not implemented. Name frames under "image".')
    if not any(name in fields for name in (*_IMAGE_FIELDS, _NUMBERED_IMAGE_FIELDS[0])):
        _check_no_other_image_field(origin, fields)
    return tuple(resolve_image(origin, value, folder) for value in image_values(fields))


def image_values(fields: Mapping[str, Any]) -> list[Any]:
    """Returns one value for each image of a row, as the row has it: a path, bytes or a data set's cell."""
    value = first_of(fields, _IMAGE_FIELDS)
    if value:
        return as_list(value)
    return [fields[name] for name in _NUMBERED_IMAGE_FIELDS if fields.get(name)]


def resolve_image(origin: str, value: Any, folder: Path | None) -> Picture:
    """Returns the image that one of a row's values holds or names. `folder` is as in `read_images`."""
    if isinstance(value, Picture):
        return value
    if isinstance(value, Path):  # A temporary file, to which a reader has moved the image.
        return Picture(value, origin)
    if isinstance(value, dict):  # The form in which `datasets` stores an image.
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return Picture(value, origin)
    if isinstance(value, Image.Image):
        return Picture.of(value, origin)
    if not isinstance(value, str):
        raise InputError(f'{origin}: "image" must be a path or a list of paths.')
    if folder is None:
        return _image_on_hub(origin, value)
    if storage.is_remote(folder):
        return _image_in_bucket(origin, value, folder)
    return _image_on_disk(origin, value, folder)


def _image_on_disk(origin: str, name: str, folder: Path) -> Picture:
    if "://" in name:
        raise _not_fetched(origin, name)
    path = folder / os.path.expanduser(name)
    if not is_file(path):  # The name may have been written on Windows.
        path = folder / name.replace("\\", "/")
    image = Picture(path, origin)
    image.check_exists()
    return image


def _image_in_bucket(origin: str, name: str, folder: Path) -> Picture:
    """Returns an image in the same bucket as `folder`.

    A request for each row would take long, so it is not checked here. The images that are used are checked later.
    """
    if storage.bucket_of(name) == storage.bucket_of(folder):
        return Picture(storage.address(name), origin)
    if "://" in name:
        raise _not_fetched(origin, name)
    return Picture(folder / name.replace("\\", "/"), origin)


def _image_on_hub(origin: str, address: str) -> Picture:
    """Downloads an image that a Hub data set keeps as a file of its repository, or inside an archive there."""
    from datasets.utils.file_utils import xopen

    if not address.startswith(("hf://", "zip://")):
        raise _not_fetched(origin, address)
    outermost_file = address.split("::")[-1]  # A member of an archive is written zip://MEMBER::ARCHIVE.
    if not outermost_file.startswith("hf://"):
        raise InputError(f"{origin}: the image {address[:200]} is outside the Hub, and is not fetched.")
    try:
        with xopen(address, "rb") as file:
            return Picture(file.read(), origin)
    except OSError as error:
        raise InputError(f"{origin}: cannot fetch {address} ({first_line(error)}). Check the network.") from error


def _not_fetched(origin: str, address: str) -> InputError:
    return InputError(f"{origin}: the image {address[:200]} is not fetched. Download it and name it in JSON Lines.")


def _check_no_other_image_field(origin: str, fields: Mapping[str, Any]) -> None:
    """Refuses a row whose image stands under a name that is not read, since it would be used without the image."""
    for name, value in fields.items():
        if name in _TEXT_FIELDS or is_empty(value):
            continue
        if _IMAGE_LIKE_NAME.fullmatch(name) or any(map(_looks_like_image, as_list(value))):
            raise InputError(
                f'{origin}: "{name}" seems to hold the image, but images are read from "image". Rename it, or for eval '
                f'pass --set "fields={{image: {name}}}". To go without images, remove it.'
            )


def _looks_like_image(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower().endswith(IMAGE_SUFFIXES) or value.startswith(_ENCODED_IMAGE_PREFIXES)
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, Path | bytes | Image.Image)
