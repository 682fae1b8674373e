"""Problems of the form a + b - c, as text and as images: the skill that the demo teaches and measures."""

import dataclasses
import functools
import random
from typing import Literal

from conversion.errors import InputError
from frism_jax.data import scenes
from frism_jax.data.example import Example
from frism_jax.data.images import Picture

Use = Literal["teaching", "prompts", "validation", "test"]
_USES: tuple[Use, ...] = ("teaching", "prompts", "validation", "test")
_WORDINGS = (
    "What is {}?",
    "Calculate {}.",
    "{} = ? Solve it.",
    "What is the value of {}?",
    "{}\nCalculate the result.",
)
_IMAGE_QUESTION = "Calculate the result of the expression in the image."


@dataclasses.dataclass(frozen=True)
class Problem:
    a: int
    b: int
    c: int

    def __str__(self) -> str:
        return f"{self.a} + {self.b} - {self.c}"

    @property
    def result(self) -> int:
        return self.a + self.b - self.c

    @property
    def working(self) -> str:
        total = self.a + self.b
        return f"{self.a} + {self.b} = {total}. {total} - {self.c} = {self.result}. The answer is {self.result}."

    def as_text(self) -> Example:
        question = random.Random(str(self)).choice(_WORDINGS).format(self)
        return Example(question, answer=str(self.result), origin=f"Problem {self}")

    def as_image(self) -> Example:
        """The numbers appear only in the picture."""
        rng = random.Random(str(self))
        image, draw = scenes.blank(rng)
        scenes.write(draw, str(self), (256 + rng.randint(-15, 15), rng.randint(190, 320)), rng.randint(56, 72))
        return Example(_IMAGE_QUESTION, (Picture.of(image),), str(self.result), f"Problem {self}")


@functools.cache
def _shuffled() -> list[tuple[int, int, int]]:
    numbers = range(10, 100)
    triples = [(a, b, c) for a in numbers for b in numbers for c in numbers if a + b > c]
    random.Random(0).shuffle(triples)
    return triples


def problems(use: Use, count: int) -> list[Problem]:
    """Two-digit problems with a positive result. No problem serves two uses."""
    pool = _shuffled()[_USES.index(use) :: len(_USES)]
    if count > len(pool):
        raise InputError(f"There are {len(pool)} problems for {use}, and {count} were asked for. Ask for fewer.")
    return [Problem(*triple) for triple in pool[:count]]
