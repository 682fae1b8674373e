"""The `Example` type, which every reader and generator of data returns, and the checks of its text and images."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from conversion.errors import InputError
from frism_jax.cache import digest
from frism_jax.data.images import Picture
from frism_jax.parallel.spread import parallel_map

MAX_TEXT_LENGTH = 2_000_000
"""The most characters in a question or an answer."""


def check_text_length(origin: str, *texts: str) -> None:
    """Raises an InputError if one of the texts is longer than `MAX_TEXT_LENGTH`."""
    if any(len(text) > MAX_TEXT_LENGTH for text in texts):
        raise InputError(f"{origin}: the text has over {MAX_TEXT_LENGTH:,} characters, which is the limit. Shorten it.")


@dataclasses.dataclass(frozen=True)
class Example:
    """A question to a model, with its images, the conversation before it and, if that is known, the answer."""

    question: str
    images: tuple[Picture, ...] = ()
    answer: str | None = None
    origin: str = "The prompt"
    """Where the example came from, for messages. It is usually a file and a line."""
    history: tuple[tuple[str, str], ...] = ()
    """The earlier questions and answers of the conversation."""
    image_prefixes: tuple[str, ...] = ()
    """If given, the text that stands before each image."""
    sides: tuple[int, ...] = ()
    """In a few-shot episode, how each image relates to the query, as a value of `episodes.Side`."""
    system: str | None = None
    """The system turn of the conversation."""
    images_per_turn: tuple[int, ...] = ()
    """If given, the number of images before each question of `history` and then before `question`.

    By default all images stand before the first question.
    """
    is_bare: bool = False
    """Whether the model reads `image_prefixes`, the images and the question as they are, with no chat template."""

    def __post_init__(self) -> None:
        check_text_length(self.origin, self.question, self.answer or "")

    @property
    def keys(self) -> list[str]:
        """The digests of the images or, if there are none, of the question.

        Examples that have a key in common must go into the same split.
        """
        if not self.images:
            return [digest(self.question)]
        return [image.key for image in self.images]

    @property
    def group(self) -> str:
        """All `keys` in one string. The examples of a group share their images, and so are not independent."""
        return "+".join(self.keys)


def image_paths(examples: Iterable[Example]) -> set[Path]:
    """Returns the paths of the examples' images, leaving out images that are in memory."""
    contents = (image.content for example in examples for image in example.images)
    return {content for content in contents if not isinstance(content, bytes)}


def check_images(examples: Sequence[Example]) -> None:
    """Decodes each distinct image once, and raises an InputError on every host if that fails.

    The hosts divide the images between them and exchange their keys, so that no host has to read all of them.
    """

    def decode_and_digest(image: Picture) -> str:
        image.open()
        return image.key

    images = [image for example in examples for image in example.images]
    # The first mention of an image stands for all of them, so an error names the first row that has it.
    distinct: dict[Hashable, Picture] = {}
    for image in images:
        distinct.setdefault((image.content, image.box), image)
    label = "Checking images" if len(examples) > 1 else None
    keys = parallel_map(decode_and_digest, list(distinct.values()), label)
    key_by_content = dict(zip(distinct, keys, strict=True))
    for image in images:
        image.set_key(key_by_content[image.content, image.box])
