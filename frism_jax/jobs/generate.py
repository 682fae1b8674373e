"""`frism generate`: one greedy answer."""

import os
from collections.abc import Sequence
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
from frism_jax.models.chat import Chat, generation_settings
from frism_jax.models.generation import generate_all
from frism_jax.models.loading import identify, load_model
from frism_jax.models.prompts import encode_prompts
from frism_jax.recipes import GenerateRecipe, make_recipe

_NEUTRAL = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
"""Generation settings that we do not apply, with the values at which they change nothing."""

ImageLike = str | os.PathLike[str] | Image.Image


def generate(
    model: str | os.PathLike[str],
    prompt: str,
    images: Sequence[ImageLike] | ImageLike = (),
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Answers `prompt` in the model's chat template, with the images before the text.

    `keys` are `max_new_tokens`, `max_pixels`, `min_pixels` and `split_images`. Returns `text`, `token_ids`
    (the new tokens, with the stop token) and `stopped` (false if the answer ran into the limit).
    """
    settings = make_recipe(GenerateRecipe, keys)
    listed = [images] if isinstance(images, str | os.PathLike | Image.Image) else images
    pictures = tuple(Picture.of(i) if isinstance(i, Image.Image) else Picture(Path(i).expanduser()) for i in listed)
    for picture in pictures:
        picture.open()
    if not prompt and not pictures:
        raise InputError("The prompt is empty. Pass a question with --prompt.")
    example, cache, source = Example(prompt, pictures), Cache(cache_dir), locate(model)
    chat = Chat(source, identify(source)[0].vision is not None)
    chat.check(example)
    wanted = generation_settings(source)
    if ignored := [key for key, neutral in _NEUTRAL.items() if wanted.get(key) not in (None, neutral)]:
        progress.warn(f"Decoding is plain greedy; the model's {', '.join(ignored)} is not applied.")
    loaded = load_model(Checkpoint(source))
    prompts = encode_prompts(loaded, chat, [example], settings, cache)
    (tokens,) = generate_all(loaded, prompts, settings.max_new_tokens, chat.stop_tokens)
    return {"text": chat.decode(tokens), "token_ids": tokens, "stopped": tokens[-1] in chat.stop_tokens}
