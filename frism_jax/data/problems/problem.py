"""The `Problem` type, which can be asked as text or shown in an image, and the `Task` that groups problems."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import xxhash

from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.data.question import Question
from frism_jax.recipes.keys import Kind

Split = Literal["train", "validation", "test"]

MIN_TEST_CLUSTERS = 6
"""With fewer independent problems, a two-sided paired test cannot reach 5%, even if every answer changes."""
_TRAIN_PERCENT = 55
_VALIDATION_PERCENT = 15


def split_of(key: str) -> Split:
    """Returns the split that a hash of `key` chooses: 55% of keys are train, 15% validation and 30% test."""
    percentile = xxhash.xxh3_64_intdigest(key.encode()) % 100
    if percentile < _TRAIN_PERCENT:
        return "train"
    return "validation" if percentile < _TRAIN_PERCENT + _VALIDATION_PERCENT else "test"


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of text cells."""

    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


@dataclasses.dataclass(frozen=True)
class Chart:
    """A chart with one value for each label."""

    style: Literal["bar", "line", "pie"]
    title: str
    labels: tuple[str, ...]
    values: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Shape:
    """A geometric figure, with a label such as "7" or "?" on each of its measures.

    The measures are a rectangle's width and height, a right triangle's two legs and its hypotenuse, a triangle's three
    angles, and a circle's radius. An empty label is not drawn.
    """

    name: Literal["rectangle", "right_triangle", "triangle_angles", "circle"]
    measures: tuple[float, ...]
    labels: tuple[str, ...]


Figure = Table | Chart | Shape


@dataclasses.dataclass(frozen=True)
class Problem:
    """One problem. A language model reads `text`, and a VLM can be shown the same problem in an image."""

    key: str
    """Identifies the problem whatever its wording, such as "7 * 3 + 5". Several tasks may have the same key."""
    text: str
    """The whole problem in words, with any figure written out."""
    answer: str | None
    """The right answer, or None if it is not known. For a multiple-choice problem it is the option's letter."""
    figure: Figure | Picture | None = None
    """What an image shows: a figure to draw, or the user's image. If None, `text` itself is drawn."""
    question: str = ""
    """What is asked about the `figure`, without the figure's content."""
    scoring: Kind = "math"
    """How a reply is compared with `answer`."""
    choices: tuple[str, ...] = ()
    """The options of a multiple-choice problem. `text` and `question` list them under their letters."""
    origin: str = "A built-in problem"
    """Where the problem came from, for messages."""
    other_answers: tuple[str, ...] = ()
    """Further answers that are right too or, in VQA, the other votes."""
    precision: int | None = None
    """The number of decimal places to which a number is compared, if the data gives one."""
    group: str = ""
    """Problems that share this, as those about one image do, are in one split. Without it, `key` decides the split."""

    @property
    def cluster(self) -> str:
        """Problems that share this are not independent. They stay in one split, and count as one in a paired test."""
        return self.group or self.key

    @property
    def split(self) -> Split:
        """The split that the problem belongs to in every merge, whatever the seed."""
        return split_of(self.cluster)

    def as_text(self) -> Example:
        """Returns the prompt that asks the problem without an image."""
        return Example(self.text, origin=self.origin)

    def as_question(self, example: Example) -> Question:
        """Returns the question by which a reply to `example`, which asks this problem, is scored."""
        answers = () if self.answer is None else (self.answer, *self.other_answers)
        return Question(example, self.key, self.scoring, answers, self.choices, precision=self.precision, unit=self.key)


@dataclasses.dataclass(frozen=True)
class Task:
    """Problems of one kind and one level of difficulty."""

    kind: str
    level: int
    """Counts from 1. A model is asked a level only if it solved something at the level before."""
    problems: Callable[[Split, int], list[Problem]]
    """Returns up to that many distinct problems of a split. A longer list begins with the shorter one."""

    @property
    def name(self) -> str:
        """The kind, with any level above the first, such as "equations, level 2"."""
        return self.kind if self.level == 1 else f"{self.kind}, level {self.level}"
