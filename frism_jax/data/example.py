"""The one type that every reader and generator of data returns."""

import dataclasses

from frism_jax.cache import digest
from frism_jax.data.images import Picture


@dataclasses.dataclass(frozen=True)
class Example:
    question: str
    images: tuple[Picture, ...] = ()
    answer: str | None = None
    origin: str = "The prompt"
    """Where it came from, for messages: a file and a line."""

    @property
    def keys(self) -> list[str]:
        """What a split must keep to one side: digests of the images or, with none, of the question."""
        return [image.key for image in self.images] or [digest(self.question)]

    @property
    def group(self) -> str:
        """Examples of one group share their images, and so are not independent."""
        return "+".join(self.keys)
