"""Generates problems of the form a + b - c, as text and as images. This is the skill that the demo transfers."""

import dataclasses
import functools
import itertools
import random
import typing
from typing import Literal

from conversion.errors import InputError
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.data.synthetic.drawing import CENTRE, draw_text, jitter, new_canvas

Split = Literal["teaching", "prompts", "validation", "test"]
"""The donor is fine-tuned on "teaching", and a merge asks the donor the "prompts". The other two splits are scored."""

_SPLITS = typing.get_args(Split)
_TWO_DIGIT_NUMBERS = range(10, 100)
_TEXT_TEMPLATES = (
    "What is {}?",
    "Calculate {}.",
    "{} = ? Solve it.",
    "What is the value of {}?",
    "{}\nCalculate the result.",
)
_IMAGE_QUESTION = "Calculate the result of the expression in the image."


@dataclasses.dataclass(frozen=True)
class Problem:
    """The expression `a + b - c`.

    The random choices of a wording and of an image's layout are seeded by the expression, so they never change.
    """

    a: int
    b: int
    c: int

    def __str__(self) -> str:
        return f"{self.a} + {self.b} - {self.c}"

    @property
    def result(self) -> int:
        """The value of the expression."""
        return self.a + self.b - self.c

    @property
    def worked_solution(self) -> str:
        """The solution in two steps, as the donor learns to write it."""
        total = self.a + self.b
        return f"{self.a} + {self.b} = {total}. {total} - {self.c} = {self.result}. The answer is {self.result}."

    def as_text(self) -> Example:
        """Returns the problem as a question without an image."""
        template = random.Random(str(self)).choice(_TEXT_TEMPLATES)
        return Example(template.format(self), answer=str(self.result), origin=f"Problem {self}")

    def as_image(self) -> Example:
        """Returns the problem as a question whose numbers appear only in its image."""
        rng = random.Random(str(self))
        image, draw = new_canvas(rng)
        x = jitter(rng, CENTRE, 15)
        y = rng.randint(190, 320)
        draw_text(draw, str(self), (x, y), font_size=rng.randint(56, 72))
        return Example(_IMAGE_QUESTION, (Picture.of(image),), str(self.result), f"Problem {self}")


def problems(split: Split, count: int) -> list[Problem]:
    """Returns the first `count` problems of a split. They have two-digit numbers and a positive result.

    No problem is in two splits.
    """
    operands = _shuffled_operands()[_SPLITS.index(split) :: len(_SPLITS)]
    if count > len(operands):
        raise InputError(f"There are {len(operands)} problems for {split}, and {count} were asked for. Ask for fewer.")
    return [Problem(a, b, c) for a, b, c in operands[:count]]


@functools.cache
def _shuffled_operands() -> list[tuple[int, int, int]]:
    operands = [(a, b, c) for a, b, c in itertools.product(_TWO_DIGIT_NUMBERS, repeat=3) if a + b > c]
    random.Random(0).shuffle(operands)
    return operands
