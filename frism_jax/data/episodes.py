"""Bongard-style episodes, and how they are put to a model."""

import dataclasses
import enum
import itertools
import re

from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.recipes import EpisodeOptions

LABELS = {True: "cat_2", False: "cat_1"}
"""The paper's names for the positive and the negative side."""
_TASK = "The cat_2 images share a concept that the cat_1 images lack."
_QUESTION = "Is the query cat_1 or cat_2?"
_MATCH = "Which matches the query, cat_1 or cat_2?"
_DIRECT, _STEPS = "Answer with the label.", "Think step by step, and end with 'Conclusion:' and the label."
_LABEL = re.compile(r"(?<![a-z])(?<!not )cat(?:egory)?[\\_ -]{0,2}([12])(?!\d| images)", re.IGNORECASE)
_CONCLUSION = re.compile(r"conclusion|answer(?: is|\W{0,3}:)|query(?: image)? (?:is|belongs to)", re.IGNORECASE)

Member = Picture | str
"""An image, or in Winoground a caption."""


class Side(enum.IntEnum):
    """What a member is to the query."""

    OWN = 1
    OTHER = 2
    QUERY = 3


@dataclasses.dataclass(frozen=True)
class Episode:
    positives: tuple[Member, ...]
    negatives: tuple[Member, ...]
    query: Member
    is_positive: bool
    origin: str
    concept: str = ""
    category: str = ""
    group: str = ""
    """Episodes of one group share their examples, and so are not independent."""

    def _in_order(self, options: EpisodeOptions) -> list[tuple[str, Member, Side]]:
        """Each member after its label. Captions come last."""
        sides = [
            [(f"\n{LABELS[sign]}:", own, Side.OWN if sign == self.is_positive else Side.OTHER) for own in members]
            for sign, members in ((True, self.positives), (False, self.negatives))
        ]
        if options.layout == "interleaved":
            shown = [own for pair in itertools.zip_longest(*sides) for own in pair if own]
        else:
            shown = [(label * (not n), own, side) for part in sides for n, (label, own, side) in enumerate(part)]
        query = [("\nQuery:", self.query, Side.QUERY)]
        return sorted(query + shown if options.query_first else shown + query, key=lambda own: isinstance(own[1], str))

    @property
    def captions(self) -> list[str]:
        return [own for own in (*self.positives, *self.negatives, self.query) if isinstance(own, str)]

    def example(self, options: EpisodeOptions, step_by_step: bool = False) -> Example:
        """Its `sides` are those of its images, and then of its `captions`."""
        members = self._in_order(options)
        first, *leads = (label for label, own, _ in members if isinstance(own, Picture))
        written = "".join(f"{label} {own}" for label, own, _ in members if isinstance(own, str))
        return Example(
            f"{written}\n{_MATCH if written else _QUESTION} {_STEPS if step_by_step else _DIRECT}",
            tuple(own for _, own, _ in members if isinstance(own, Picture)),
            LABELS[self.is_positive],
            self.origin,
            leads=(first.lstrip() if written else _TASK + first, *leads),
            sides=tuple(int(side) for _, _, side in members),
        )

    def reworded(self, place: int, text: str) -> "Episode":
        """With `text` for the caption at this place among the `captions`."""
        if isinstance(self.query, str):
            return dataclasses.replace(self, query=text)
        return dataclasses.replace(self, negatives=(text,)) if place else dataclasses.replace(self, positives=(text,))


def label_in(reply: str, stopped: bool, step_by_step: bool) -> bool | None:
    """Whether the reply calls the query positive. None if it is still thinking, or names neither label or both."""
    text = reply.rpartition("</think>")[2]
    if "<think>" in text and not stopped:
        return None
    for stated in reversed(_CONCLUSION.split(text)[1:]):
        if found := _LABEL.findall(stated.strip().partition("\n")[0]):
            return found[0] == "2" if len(set(found)) == 1 else None
    if step_by_step:  # Its reasons name both labels.
        text = re.split(r"[.\n]", text.strip(". \n"))[-1] * stopped
    found = _LABEL.findall(text) if stopped or _LABEL.match(text.lstrip(" *\n")) else []
    return found[0] == "2" if len(set(found)) == 1 else None
