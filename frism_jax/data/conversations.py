"""Examples with answers to learn: LLaVA's conversations, questions as `frism eval` reads them, or episodes."""

import dataclasses
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from conversion import storage
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.data import drills
from frism_jax.data.choices import LETTERS
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.example import Example, check_images
from frism_jax.data.fields import as_text, parse_rows, system_prompt
from frism_jax.data.image_fields import read_images
from frism_jax.data.images import Picture
from frism_jax.data.questions import Question, as_questions, has_empty_right_option
from frism_jax.data.readers import read_rows
from frism_jax.data.tables import TableRecord
from frism_jax.recipes import Benchmark, TrainRecipe


def read_training_examples(stage: TrainRecipe) -> list[Example]:
    """One example for each answer. It holds the turns before it, and nothing of those after."""
    if stage.method == "lsc":
        return _episodes(stage)
    data, images, split = stage.data or "", stage.images, stage.data_split
    rows, folder = read_rows(data, 1 << 62, stage.data_config, split)
    records = parse_rows(rows, split if folder else None, data)
    folder = storage.as_path(images) if images else folder
    plain = [row for row in records if not isinstance(row[2].get("conversations"), list)]
    questions = iter(as_questions(plain, folder, Benchmark(hide_choices=stage.hide_choices)))
    lessons: list[Example] = []
    for origin, _, fields in records:
        if isinstance(turns := fields.get("conversations"), list):
            said = [turn for turn in turns if not isinstance(turn, dict) or turn.get("from") != "system"]
            lessons += _turns(origin, said, read_images(origin, fields, folder), system_prompt(origin, fields))
        else:
            lessons.append(_with_answer(next(questions), stage.hide_choices))
    if isinstance(rows[0][1], TableRecord):  # A comma outside quotes shifts cells in a way that only a person can see.
        for lesson in lessons[:3]:
            progress.log.info(
                "%s is read as %.100r, with the answer %.100r.", lesson.origin, lesson.question, lesson.answer
            )
    check_images(lessons)
    return lessons


def _with_answer(question: Question, hide_choices: bool) -> Example:
    """Returns the question with the answer to teach: the most common one, or the right option's letter or text."""
    answer = statistics.mode(question.answers)
    if has_empty_right_option(question):
        raise InputError(f"{question.example.origin}: the right option, {answer}, is empty. Restore its text.")
    if question.choices and hide_choices:
        answer = question.choices[LETTERS.index(answer)]
    return dataclasses.replace(question.example, answer=answer)


def _episodes(stage: TrainRecipe) -> list[Example]:
    episodes, rng = read_episodes(stage, stage.seed, stage.counterbalance), random.Random(stage.seed)
    if any(episode.captions for episode in episodes):
        if stage.contrastive:
            raise InputError(f"The contrastive loss compares images, but {stage.data} has captions. Leave it out.")
        if stage.copy_query:
            raise InputError(f"copy_query repeats an image, but {stage.data} has captions. Set copy_query=false.")
    if stage.copy_query:
        episodes = drills.with_copied_queries(episodes, rng)
    if stage.counterbalance:
        episodes, alone = drills.counterbalanced(episodes, rng)
        if alone:
            progress.warn(
                f"{len(alone)} episodes, such as {alone[0].origin}, share their examples with no query of the other "
                "side. They are mirrored, but their batches are not fully balanced."
            )
    return [episode.example(stage) for episode in episodes]


def _turns(origin: str, turns: Sequence[Any], pictures: tuple[Picture, ...], system: str | None) -> Iterator[Example]:
    roles = ("human", "user"), ("gpt", "assistant")
    for number, turn in enumerate(turns):
        value = turn.get("value") if isinstance(turn, dict) and turn.get("from") in roles[number % 2] else None
        if not isinstance(value, str | int | float) or not as_text(value):
            wanted = f'{{"from": "{roles[number % 2][0]}", "value": "..."}}'
            raise InputError(f"{origin}: turn {number + 1} should be like {wanted}. Mend it.")
    if not turns or len(turns) % 2:
        raise InputError(f"{origin}: the conversation does not end with an answer. Add one, or drop its last turn.")
    if not pictures and any("<image>" in str(turn["value"]) for turn in turns[::2]):
        raise InputError(f'{origin}: the text has <image>, but the row names none. Add its "image".')
    texts = [str(turn["value"]).replace("<image>", "").strip() for turn in turns]
    pairs = tuple(zip(texts[::2], texts[1::2], strict=True))
    for number, (question, answer) in enumerate(pairs):
        yield Example(question, pictures, answer, f"{origin}, answer {number + 1}", pairs[:number], system=system)
