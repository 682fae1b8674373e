"""The one type that every reader and generator of data returns."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from conversion.errors import InputError
from frism_jax.cache import digest
from frism_jax.data.images import Picture
from frism_jax.parallel.spread import parallel_map

LONGEST_TEXT = 2_000_000


def check_text(origin: str, *texts: str) -> None:
    if any(len(text) > LONGEST_TEXT for text in texts):
        raise InputError(f"{origin}: the text has over {LONGEST_TEXT:,} characters, which is the limit. Shorten it.")


@dataclasses.dataclass(frozen=True)
class Example:
    question: str
    images: tuple[Picture, ...] = ()
    answer: str | None = None
    origin: str = "The prompt"
    """Where it came from, for messages: a file and a line."""
    history: tuple[tuple[str, str], ...] = ()
    """Earlier questions and answers. The images stand before the first."""
    leads: tuple[str, ...] = ()
    """If given, the text before each image."""
    sides: tuple[int, ...] = ()
    """In an episode, what each image is to the query: one of `episodes.Side`."""
    system: str | None = None
    """The system turn of its conversation."""

    def __post_init__(self) -> None:
        check_text(self.origin, self.question, self.answer or "")

    @property
    def keys(self) -> list[str]:
        """What a split must keep to one side: digests of the images or, with none, of the question."""
        return [image.key for image in self.images] or [digest(self.question)]

    @property
    def group(self) -> str:
        """Examples of one group share their images, and so are not independent."""
        return "+".join(self.keys)


def image_paths(examples: Iterable[Example]) -> set[Path]:
    return {own.content for example in examples for own in example.images if not isinstance(own.content, bytes)}


def check_images(examples: Sequence[Example]) -> None:
    """Refuses an image that cannot be decoded. Each host reads a share of them, and tells the others their keys."""

    def checked_key(picture: Picture) -> str:
        picture.open()
        return picture.key

    pictures = [picture for example in examples for picture in example.images]
    distinct = list({(picture.content, picture.box): picture for picture in reversed(pictures)}.values())[::-1]
    keys = parallel_map(checked_key, distinct, "Checking images" if len(examples) > 1 else None)
    by_content = {(picture.content, picture.box): key for picture, key in zip(distinct, keys, strict=True)}
    for picture in pictures:
        picture.set_key(by_content[picture.content, picture.box])
