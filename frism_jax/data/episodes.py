"""Bongard-style episodes: their content, the prompt that shows one to a model, and the label in the model's reply.

An episode shows positive examples, which share a concept, and negative examples, which lack it. The model then has to
classify a query.
"""

import dataclasses
import enum
import itertools
import re
from typing import NamedTuple

from conversion.errors import InputError
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.recipes import EpisodeOptions

LABELS = {True: "cat_2", False: "cat_1"}
"""What the prompt calls the positive and the negative class. The names are those of the LSC paper."""
BARE_LABELS = {True: "2", False: "1"}
"""What a bare prompt calls them."""

_TASK = "The cat_2 images share a concept that the cat_1 images lack."
_CLASSIFY_QUESTION = "Is the query cat_1 or cat_2?"
_MATCH_QUESTION = "Which matches the query, cat_1 or cat_2?"
_DIRECT_INSTRUCTION = "Answer with the label."
_STEP_BY_STEP_INSTRUCTION = "Think step by step, and end with 'Conclusion:' and the label."
_LABEL = re.compile(r"(?<![a-z])(?<!not )cat(?:egory)?[\\_ -]{0,2}([12])(?!\d| images)", re.IGNORECASE)
"""A label in a reply, such as "cat_2" or "Category 2", but neither "not cat_2" nor "the cat_2 images"."""
_CONCLUSION = re.compile(r"conclusion|answer(?: is|\W{0,3}:)|query(?: image)? (?:is|belongs to)", re.IGNORECASE)
"""The words with which a reply introduces its answer."""

Member = Picture | str
"""An example or a query. It is an image, or in Winoground possibly a caption."""


class Side(enum.IntEnum):
    """How a member of an episode relates to the query."""

    SAME = 1
    """It is an example of the query's class."""
    OTHER = 2
    """It is an example of the other class."""
    QUERY = 3


class _PromptItem(NamedTuple):
    prefix: str
    """The text before the member, such as its label."""
    member: Member
    side: Side


@dataclasses.dataclass(frozen=True)
class Episode:
    """Examples of two classes, and one query that belongs to either."""

    positives: tuple[Member, ...]
    negatives: tuple[Member, ...]
    query: Member
    is_positive: bool
    """The right answer: whether the query belongs with the positives."""
    origin: str
    """Where the episode came from, for messages."""
    concept: str = ""
    """What the positives have in common, if the data says. The model is not shown it."""
    category: str = ""
    """What results are grouped by."""
    group: str = ""
    """Episodes of one group share their examples, and so are not independent."""

    @property
    def captions(self) -> list[str]:
        """The members that are text: first the positives, then the negatives, then the query."""
        return [member for member in (*self.positives, *self.negatives, self.query) if isinstance(member, str)]

    def example(self, options: EpisodeOptions, step_by_step: bool = False) -> Example:
        """Returns the episode as a prompt, with its label as the answer.

        The images come first, each after its text in `image_prefixes`. Captions are part of the question. `sides` has
        an entry for each image and then for each caption.
        """
        items = self._prompt_items(options)
        if options.bare_prompt:
            return self._bare_example(items, step_by_step)
        image_items = [item for item in items if isinstance(item.member, Picture)]
        caption_items = [item for item in items if isinstance(item.member, str)]

        prefixes = [item.prefix for item in image_items]
        prefixes[0] = prefixes[0].lstrip() if caption_items else _TASK + prefixes[0]
        caption_lines = "".join(f"{item.prefix} {item.member}" for item in caption_items)
        question = _MATCH_QUESTION if caption_items else _CLASSIFY_QUESTION
        instruction = _STEP_BY_STEP_INSTRUCTION if step_by_step else _DIRECT_INSTRUCTION
        return Example(
            question=f"{caption_lines}\n{question} {instruction}",
            images=tuple(item.member for item in items if isinstance(item.member, Picture)),
            answer=LABELS[self.is_positive],
            origin=self.origin,
            image_prefixes=tuple(prefixes),
            sides=tuple(int(item.side) for item in image_items + caption_items),
        )

    def _bare_example(self, items: list[_PromptItem], step_by_step: bool) -> Example:
        if step_by_step:
            raise InputError("A bare prompt has no words, so it cannot ask for reasons. Set bare_prompt=false.")
        if self.captions:
            raise InputError(f"{self.origin} has captions, and a bare prompt only images. Set bare_prompt=false.")
        return Example(
            question="",
            images=tuple(item.member for item in items if isinstance(item.member, Picture)),
            answer=BARE_LABELS[self.is_positive],
            origin=self.origin,
            image_prefixes=tuple(item.prefix for item in items),
            sides=tuple(int(item.side) for item in items),
            is_bare=True,
        )

    def with_caption(self, index: int, text: str) -> "Episode":
        """Returns the episode with `captions[index]` replaced by `text`.

        Only Winoground has captions. There either the query is one, or the single positive and the single negative are.
        """
        if isinstance(self.query, str):
            return dataclasses.replace(self, query=text)
        if index == 0:
            return dataclasses.replace(self, positives=(text,))
        return dataclasses.replace(self, negatives=(text,))

    def _prompt_items(self, options: EpisodeOptions) -> list[_PromptItem]:
        """Returns the examples and the query in the order that `options` asks for."""
        positives = self._class_items(options, is_positive=True)
        negatives = self._class_items(options, is_positive=False)
        if options.layout == "interleaved":
            alternating = itertools.chain.from_iterable(itertools.zip_longest(positives, negatives))
            examples = [item for item in alternating if item is not None]
        else:
            examples = positives + negatives
        query = _PromptItem("?" if options.bare_prompt else "\nQuery:", self.query, Side.QUERY)
        return [query, *examples] if options.query_first else [*examples, query]

    def _class_items(self, options: EpisodeOptions, is_positive: bool) -> list[_PromptItem]:
        """Returns the examples of one class. The label stands before each of them, or only before the first."""
        members = self.positives if is_positive else self.negatives
        side = Side.SAME if is_positive == self.is_positive else Side.OTHER
        label = BARE_LABELS[is_positive] if options.bare_prompt else f"\n{LABELS[is_positive]}:"
        label_each = options.layout == "interleaved"
        return [
            _PromptItem(label if label_each or index == 0 else "", member, side) for index, member in enumerate(members)
        ]


def parse_label(reply: str, stopped: bool, step_by_step: bool) -> bool | None:
    """Returns whether a reply calls the query positive, or None if it gives no answer or both.

    Args:
        stopped: Whether the model ended the reply itself, and was not cut off at the token limit.
        step_by_step: Whether the model was asked to reason first.
    """
    text = reply.rpartition("</think>")[2]
    if "<think>" in text and not stopped:
        return None
    conclusions = _CONCLUSION.split(text)[1:]
    for conclusion in reversed(conclusions):
        first_line = conclusion.strip().partition("\n")[0]
        if _LABEL.search(first_line):
            return _only_label(first_line)
    if step_by_step:
        # The reasoning names both labels, so only the last sentence of a finished reply counts.
        last_sentence = re.split(r"[.\n]", text.strip(". \n"))[-1]
        return _only_label(last_sentence) if stopped else None
    starts_with_label = _LABEL.match(text.lstrip(" *\n"))
    return _only_label(text) if stopped or starts_with_label else None


def parse_bare_label(reply: str) -> bool | None:
    """Returns whether the reply to a bare prompt is the positive label, or None if it is anything but a label."""
    return next((is_positive for is_positive, label in BARE_LABELS.items() if reply.strip() == label), None)


def _only_label(text: str) -> bool | None:
    """Returns whether the one label that `text` names is the positive one, or None if it names neither or both."""
    digits = set(_LABEL.findall(text))
    if len(digits) != 1:
        return None
    return digits == {"2"}
