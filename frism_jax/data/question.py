"""The `Question` type: an example from a benchmark, with what it takes to score a reply."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from frism_jax.data.choices import LETTERS
from frism_jax.data.example import Example
from frism_jax.recipes.keys import Kind


@dataclasses.dataclass(frozen=True, eq=False)
class Question:
    """One question of a benchmark."""

    example: Example
    """The prompt. Its `question` is the whole text that the model is given, with any hint, options and instruction."""
    id: str
    """The row's id or, if it has none, its position from 0."""
    kind: Kind
    """How a reply is scored."""
    answers: tuple[str, ...]
    """The accepted answers. For a multiple-choice question this is the right option's letter alone."""
    choices: tuple[str, ...] = ()
    """The options of a multiple-choice question."""
    lettered: bool = True
    """Whether the model is shown the options under their letters."""
    precision: int | None = None
    """The number of decimal places to which a number is compared, if the row gives one."""
    category: str | None = None
    """What scores are broken down by."""
    group: str | None = None
    """The name of a set of questions that are also scored together, such as those about one image."""
    unit: str = ""
    """Identifies the question in a score. In circular evaluation its rotations share this, and count as one."""
    columns: Mapping[str, Any] | None = None
    """The row without its images, for exported tables. It is None for a rotation that the data does not have."""

    @property
    def keys(self) -> list[str]:
        """The example's keys, `unit` and `group`. Questions that have one of these in common are not independent."""
        keys = [*self.example.keys, self.unit]
        if self.group:
            keys.append(self.group)
        return keys

    @property
    def has_empty_right_option(self) -> bool:
        """Whether the right option has lost its text, as "None" does in a table that has passed through pandas."""
        return bool(self.choices) and not self.choices[LETTERS.index(self.answers[0])]
