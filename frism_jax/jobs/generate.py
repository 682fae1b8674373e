"""`frism generate`: the answer to one prompt, or to each row of a data set."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from conversion import hosts
from conversion.adapter import locate_runnable
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.cache import Cache, digest
from frism_jax.data.example import Example, check_images
from frism_jax.data.images import ImageLike, as_pictures
from frism_jax.data.readers import read_examples
from frism_jax.inference.generation import generate_tokens
from frism_jax.inference.generation_config import decoding
from frism_jax.inference.prompts import encode_prompts
from frism_jax.methods.loading import load_model
from frism_jax.models.loading import identify, open_checkpoint
from frism_jax.models.placement import place
from frism_jax.processing.chat import Chat, generation_settings
from frism_jax.recipes import GenerateRecipe, make_recipe


def generate(
    model: str | os.PathLike[str],
    prompt: str = "",
    images: Sequence[ImageLike] | ImageLike = (),
    *,
    data: str | os.PathLike[str] | None = None,
    on_text: Callable[[str], None] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Answers `prompt` in the model's chat template, with the images before the text.

    Returns `text`, `token_ids` (the new tokens, with the stop token) and `stopped` (false if the answer ran into
    a limit). With `data` in place of a prompt, returns `answers`: those three, `origin` and `question` for each row.
    `on_text` gets the answer piece by piece, or each row's as a line of JSON. docs/generation.md lists the `keys`.
    """
    settings = make_recipe(GenerateRecipe, keys)
    examples = _examples(prompt, images, data, settings)
    cache, source = hosts.run_on_all(lambda: (Cache(cache_dir), locate_runnable(model)))
    asked = digest([(example.question, example.group) for example in examples])
    hosts.check_same(**dataclasses.asdict(settings), model=source.pinned, questions=asked)
    family, config = identify(source)
    placement, chat = place(settings, config), Chat(source, family, config, settings.system)
    cache.check_shared()
    for example in examples:
        chat.check(example)
    rules = decoding(generation_settings(source), settings, source.name)
    loaded = load_model(open_checkpoint(source), *placement)
    prompts = encode_prompts(loaded, chat, examples, settings, cache)
    limits = [rules.limit(len(prompt)) for prompt in prompts]

    decode = functools.partial(chat.decode, keep_special=settings.keep_special)
    stream = _Stream(decode, on_text) if on_text and not data else None
    label, on_token = (None, stream.update) if stream else ("Answering", lambda index, tokens: None)
    ended: dict[int, list[int]] = {}
    answers: list[dict[str, Any]] = []
    for index, ids in generate_tokens(
        loaded, prompts, limits, chat.stop_tokens, label, rules.how, settings.seed, on_token
    ):
        ended[index] = ids
        while ids := ended.pop(len(answers), []):
            example = examples[len(answers)]
            about = {"origin": example.origin, "question": example.question} if data else {}
            answers.append(about | {"text": decode(ids), "token_ids": ids, "stopped": ids[-1] in chat.stop_tokens})
            if data and on_text:
                on_text(json.dumps(answers[-1]) + "\n")
    if stream:
        stream.update(0, answers[0]["token_ids"], final=True)
    if not data:
        return answers[0]
    if cut := sum(not answer["stopped"] for answer in answers):
        progress.warn(f"{cut} of the {len(answers)} answers did not end. Raise --max-new-tokens.")
    return {"answers": answers}


def _examples(
    prompt: str, images: Sequence[ImageLike] | ImageLike, data: str | os.PathLike[str] | None, settings: GenerateRecipe
) -> list[Example]:
    pictures = as_pictures(images)
    if not isinstance(prompt, str):
        raise InputError("The prompt must be one text. Put several in a file, and pass that as data.")
    if data and (prompt or pictures):
        raise InputError("--data holds its own questions and images. Leave out --prompt and --image.")
    if not (data or prompt or pictures):
        raise InputError("The prompt is empty. Pass a question with --prompt, or several with --data.")
    examples = (
        read_examples(os.fspath(data), sys.maxsize, settings.data_config, settings.data_split)
        if data
        else [Example(prompt, pictures)]
    )
    check_images(examples)
    return examples


class _Stream:
    """Hands on the text that each token adds, once it is whole characters."""

    def __init__(self, decode: Callable[[list[int]], str], on_text: Callable[[str], None]) -> None:
        self._decode, self._on_text, self._sent = decode, on_text, 0

    def update(self, index: int, tokens: list[int], final: bool = False) -> None:
        text = self._decode(tokens)
        # Bytes of an unfinished character decode as U+FFFD, and a tokenizer may take a last space back.
        text = text if final else text.rstrip("\ufffd ")
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)
