"""`frism generate`: the answer to one prompt, or to each row of a data set."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from conversion.errors import InputError
from conversion.reader import Checkpoint
from conversion.source import locate
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.example import Example
from frism_jax.data.images import Picture
from frism_jax.data.readers import read_examples
from frism_jax.models.chat import Chat, generation_settings
from frism_jax.models.generation import generate_tokens
from frism_jax.models.loading import identify, load_model
from frism_jax.models.prompts import encode_prompts
from frism_jax.models.settings import decoding
from frism_jax.recipes import GenerateRecipe, make_recipe

ImageLike = str | os.PathLike[str] | Image.Image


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
    a limit). With `data` in place of a prompt, returns `answers`: those three and the `question` for each row.
    `on_text` gets one prompt's answer piece by piece. docs/generation.md lists the `keys`.
    """
    settings = make_recipe(GenerateRecipe, keys)
    examples = _examples(prompt, images, data)
    cache, source = Cache(cache_dir), locate(model)
    chat = Chat(source, *identify(source), settings.system)
    for example in examples:
        chat.check(example)
    rules = decoding(generation_settings(source), settings, source.name)
    loaded = load_model(Checkpoint(source))
    prompts = encode_prompts(loaded, chat, examples, settings, cache)
    limits = [rules.limit(len(prompt)) for prompt in prompts]

    stream = _Stream(chat, on_text) if on_text and not data else None
    label, on_token = (None, stream.update) if stream else ("Answering", lambda index, tokens: None)
    done = sorted(generate_tokens(loaded, prompts, limits, chat.stop_tokens, label, rules.how, settings.seed, on_token))
    answers = [{"text": chat.decode(ids), "token_ids": ids, "stopped": ids[-1] in chat.stop_tokens} for _, ids in done]
    if stream:
        stream.update(*done[0], final=True)
    if not data:
        return answers[0]
    if cut := sum(not answer["stopped"] for answer in answers):
        progress.warn(f"{cut} of the {len(answers)} answers did not end. Raise --max-new-tokens.")
    return {"answers": [{"question": e.question, **answer} for e, answer in zip(examples, answers, strict=True)]}


def _examples(
    prompt: str, images: Sequence[ImageLike] | ImageLike, data: str | os.PathLike[str] | None
) -> list[Example]:
    listed = [images] if isinstance(images, str | os.PathLike | Image.Image) else images
    if data and (prompt or listed):
        raise InputError("--data holds its own questions and images. Leave out --prompt and --image.")
    if not (data or prompt or listed):
        raise InputError("The prompt is empty. Pass a question with --prompt, or several with --data.")
    pictures = tuple(Picture.of(i) if isinstance(i, Image.Image) else Picture(Path(i).expanduser()) for i in listed)
    examples = read_examples(os.fspath(data), sys.maxsize) if data else [Example(prompt, pictures)]
    for picture in dict.fromkeys(picture for example in examples for picture in example.images):
        picture.open()
    return examples


class _Stream:
    """Hands on the text that each token adds, once it is whole characters."""

    def __init__(self, chat: Chat, on_text: Callable[[str], None]) -> None:
        self._chat, self._on_text, self._sent = chat, on_text, 0

    def update(self, index: int, tokens: list[int], final: bool = False) -> None:
        text = self._chat.decode(tokens)
        # Bytes of an unfinished character decode as U+FFFD, and a tokenizer may take a last space back.
        text = text if final else text.rstrip("\ufffd ")
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)
