"""Converts the cells of data sets, tables and Python rows to the values that JSON would give, plus image files."""

import base64
import binascii
import datetime
import decimal
import functools
import os
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from conversion.errors import InputError, first_line
from frism_jax.cache import digest
from frism_jax.data.images import encode_png

EncodedImages = dict[int, tuple[Image.Image, bytes]]
"""Pillow images and their PNG files, by `id`. Holding each image keeps Python from reusing its `id`."""

_MAX_INDEX_LENGTH = 64
"""In VLMEvalKit's tables an `image` cell up to this length is another row's index, and a longer one is base64."""
_MAX_SUFFIX_LENGTH = 6
"""Base64 has no dots, so a cell with a dot among this many last characters is a file's name."""


def from_dataset(value: Any, feature: Any) -> Any:
    """Returns a cell of a `datasets` row with class labels as names, dates as text and embedded images as bytes.

    `feature` is the type that `datasets` gives the cell's column, or None if that is unknown.
    """
    if isinstance(value, list):
        return [from_dataset(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None  # An unlabelled row has the class -1.
    if isinstance(value, datetime.datetime):  # Arrow parses any text of JSON that looks like a date.
        return _datetime_text(value)
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        return value["bytes"]
    return value


def from_python(value: Any, origin: str, encoded_images: EncodedImages) -> Any:
    """Returns a copy of a value from the user's program that holds only JSON's types, and images as bytes.

    Args:
        origin: The row and field of the value, for messages.
        encoded_images: The images that have been encoded so far, which this adds to. Rows often share one image.
    """
    if isinstance(value, Image.Image):
        if id(value) not in encoded_images:
            encoded_images[id(value)] = (value, _encode_image(value, origin))
        _, png = encoded_images[id(value)]
        return png
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Mapping):
        return {str(name): from_python(item, origin, encoded_images) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [from_python(item, origin, encoded_images) for item in value]
    if hasattr(value, "tolist"):  # A scalar or an array of NumPy, JAX or torch.
        if getattr(value, "ndim", 0) > 1:
            raise InputError(
                f"{origin} holds an array with {value.ndim} axes. If it is an image, convert it with "
                "PIL.Image.fromarray. Otherwise remove the field."
            )
        return from_python(value.tolist(), origin, encoded_images)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime.datetime):
        return _datetime_text(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID):
        return str(value)
    raise InputError(
        f"{origin} holds a value of type {type(value).__name__}. Give text, a number, an image, or a list or "
        "dictionary of those, or remove the field."
    )


def _encode_image(image: Image.Image, origin: str) -> bytes:
    try:
        return encode_png(image)
    except Exception as error:  # Pillow decodes an opened file only now, and each decoder raises different errors.
        raise InputError(
            f"{origin} holds an image that cannot be decoded ({first_line(error)}). Replace it."
        ) from error


def _datetime_text(value: datetime.datetime) -> str:
    return str(value).removesuffix(" 00:00:00")


def decode_base64_image(origin: str, cell: Any) -> Any:
    """Returns a temporary file with the image that a table's cell holds in base64. Other cells are left as they are."""
    if not isinstance(cell, str) or len(cell) <= _MAX_INDEX_LENGTH or "." in cell[-_MAX_SUFFIX_LENGTH:]:
        return cell
    encoded = cell.partition(",")[2] if cell.startswith("data:") else cell
    try:
        content = base64.b64decode("".join(encoded.split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise InputError(f"{origin}: the image is neither a file's name nor base64. Restore the cell.") from error
    return move_bytes_to_disk(content)


def move_bytes_to_disk(value: Any) -> Any:
    """Replaces bytes, also in a list, with the path of a temporary file, so that images do not stay in memory."""
    if isinstance(value, list):
        return [move_bytes_to_disk(item) for item in value]
    if not isinstance(value, bytes):
        return value
    path = Path(_temporary_folder().name) / digest(value)
    path.write_bytes(value)
    return path


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Returns this process's folder for images. The cache keeps it alive until the process exits."""
    return tempfile.TemporaryDirectory(prefix="frism-")
