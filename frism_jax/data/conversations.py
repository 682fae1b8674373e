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
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.example import Example, check_images
from frism_jax.data.images import Picture
from frism_jax.data.questions import LETTERS, as_question
from frism_jax.data.readers import in_split, pictures_of, read_rows
from frism_jax.recipes import Benchmark, TrainRecipe


def read_lessons(stage: TrainRecipe) -> list[Example]:
    """One example for each answer. It holds the turns before it, and nothing of those after."""
    if stage.method == "lsc":
        return _episodes(stage)
    data, images, split = stage.data or "", stage.images, stage.data_split
    rows, folder = read_rows(data, 1 << 62, stage.data_config, split)
    records = in_split(rows, split if folder else None, data)
    folder, lessons, with_system = storage.as_path(images) if images else folder, list[Example](), []
    for number, (origin, record, fields) in enumerate(records):
        if isinstance(turns := fields.get("conversations"), list):
            said = [turn for turn in turns if not isinstance(turn, dict) or turn.get("from") != "system"]
            with_system += [origin] * (len(said) < len(turns))
            lessons += _turns(origin, said, pictures_of(origin, fields, folder))
        else:
            question = as_question(number, origin, record, fields, folder, Benchmark(hide_choices=stage.hide_choices))
            answer = statistics.mode(question.answers)
            answer = question.choices[LETTERS.index(answer)] if question.choices and stage.hide_choices else answer
            lessons.append(dataclasses.replace(question.example, answer=answer))
    if with_system:
        progress.warn(f"{len(with_system)} conversations have a system turn, such as {with_system[0]}. It is left out.")
    check_images(lessons)
    return lessons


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


def _turns(origin: str, turns: Sequence[Any], pictures: tuple[Picture, ...]) -> Iterator[Example]:
    roles = ("human", "user"), ("gpt", "assistant")
    for number, turn in enumerate(turns):
        value = turn.get("value") if isinstance(turn, dict) and turn.get("from") in roles[number % 2] else None
        if not isinstance(value, str | int | float) or not str(value).strip():
            wanted = f'{{"from": "{roles[number % 2][0]}", "value": "..."}}'
            raise InputError(f"{origin}: turn {number + 1} should be like {wanted}. Mend it.")
    if not turns or len(turns) % 2:
        raise InputError(f"{origin}: the conversation does not end with an answer. Add one, or drop its last turn.")
    if not pictures and any("<image>" in str(turn["value"]) for turn in turns[::2]):
        raise InputError(f'{origin}: the text has <image>, but the row names none. Add its "image".')
    texts = [str(turn["value"]).replace("<image>", "").strip() for turn in turns]
    pairs = tuple(zip(texts[::2], texts[1::2], strict=True))
    for number, (question, answer) in enumerate(pairs):
        yield Example(question, pictures, answer, f"{origin}, answer {number + 1}", pairs[:number])
