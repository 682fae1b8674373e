"""The sections of a merge's report that come from running the merged model on held-out examples."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from frism_jax.report.page import Figure, Section, Table

if TYPE_CHECKING:  # It imports Pillow, which a merge that runs no model does without.
    from frism_jax.data.example import Example

_SHOWN_ANSWERS = 12


class AnswerPair(NamedTuple):
    """One held-out example, with the VLM's answer and the merged model's."""

    example: "Example"
    before: str
    after: str


def free_running_section(behaviours: Mapping[str, Mapping[str, float]], max_new_tokens: int) -> Section:
    """Returns a table of how often the VLM and the merged model stop and repeat themselves."""
    rows = []
    for key, title in (("vlm", "The VLM"), ("merged", "Merged")):
        measured = behaviours[key]
        rows.append(
            (title, f"{measured['stop_rate']:.0%}", f"{measured['repetition']:.1%}", f"{measured['mean_length']:.1f}")
        )
    text = f"Both models answered the held-out prompts with greedy decoding, in at most {max_new_tokens} tokens."
    table = Table(("Model", "Ended in time", "Repeated 4-grams", "Mean tokens"), rows)
    return Section("Free-running check", [text, table])


def answers_section(answers: Sequence[AnswerPair]) -> Section:
    """Returns the first held-out examples with both answers. It shows the user's data, so it must stay private."""
    changed_count = sum(answer.before != answer.after for answer in answers)
    rows = []
    for example, before, after in answers[:_SHOWN_ANSWERS]:
        thumbnails = [Figure.thumbnail(image.open()) for image in example.images]
        rows.append((thumbnails, example.question, before.strip(), after.strip()))
    text = (
        f"{changed_count} of the {len(answers)} held-out answers changed. "
        f"These are the first {len(rows)}, changed or not."
    )
    return Section("Answers before and after", [text, Table(("Image", "Question", "The VLM", "Merged"), rows)])
