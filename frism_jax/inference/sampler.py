"""`Sampler`: chat, batch generation and the scoring of given answers, with a model that stays loaded."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from jaxtyping import Float

from conversion import hosts
from conversion.errors import InputError
from conversion.source import Source
from frism_jax.cache import Cache
from frism_jax.data.example import Example, check_images
from frism_jax.data.images import ImageLike, Picture, as_pictures
from frism_jax.inference.generation import generate_tokens
from frism_jax.inference.generation_config import Decoding, resolve_decoding
from frism_jax.inference.likelihood import answer_log_likelihoods
from frism_jax.inference.prompts import encode_prompts
from frism_jax.models.model import Model
from frism_jax.processing.batching import AnsweredPrompt
from frism_jax.processing.chat import ChatFormat, generation_settings
from frism_jax.recipes import DeviceOptions, GenerateRecipe, make_recipe

Images = Sequence[ImageLike] | ImageLike
"""The images of one prompt: a path or a Pillow image, or a list of those."""
OnText = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Reply:
    """What a model answered. `str(reply)` is its text.

    Attributes:
        token_ids: The new tokens, with the stop token.
        stopped: False if a length limit ended the reply, and not a stop token.
    """

    text: str
    token_ids: list[int]
    stopped: bool

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class GenerationSetup:
    """All that generation needs beside the weights, so that a job can check it before it loads them."""

    settings: GenerateRecipe
    template: ChatFormat
    decoding: Decoding

    @classmethod
    def create(cls, source: Source, template: ChatFormat, settings: GenerateRecipe) -> "GenerationSetup":
        """Lays the user's settings over the generation config of the checkpoint at `source`."""
        return cls(settings, template, resolve_decoding(generation_settings(source), settings, source.name))


class Sampler:
    """Generates text with a loaded model, in its chat template and with its parameters as they are.

        sampler = Sampler(frism_jax.load(MODEL), max_new_tokens=100)
        print(sampler.chat("What is this?", images="photo.jpg"))
        print(sampler.chat("What colour is it?"))

    Args:
        model: A model from `frism_jax.load`, changed or not.
        cache_dir: Where image features are cached, as for the commands.
        **keys: The keys of `frism generate`, such as `max_new_tokens`, `temperature`, `system` and `max_pixels`.
            Each method takes them too, and then they hold for that call alone.
    """

    def __init__(self, model: Model, *, cache_dir: str | os.PathLike[str] | None = None, **keys: Any) -> None:
        if not isinstance(model, Model):
            raise InputError("A Sampler holds a loaded model. Pass frism_jax.load(MODEL).")
        self._model = model
        self._cache = hosts.run_on_all(lambda: Cache(cache_dir))
        self._cache.check_shared()
        self._keys = keys
        self._templates: dict[str | None, ChatFormat] = {}
        self._setups: dict[GenerateRecipe, GenerationSetup] = {}
        self._turns: list[tuple[str, str]] = []
        self._pictures_by_turn: list[tuple[Picture, ...]] = []
        _parse_keys(keys)

    @property
    def model(self) -> Model:
        """The model that answers."""
        return self._model

    @property
    def history(self) -> list[tuple[str, str]]:
        """The questions and answers of the conversation so far."""
        return list(self._turns)

    def reset(self) -> None:
        """Forgets the conversation, so that the next `chat` begins a new one."""
        self._turns.clear()
        self._pictures_by_turn.clear()

    def chat(self, question: str, images: Images = (), *, on_text: OnText | None = None, **keys: Any) -> Reply:
        """Answers the next question of the conversation, and remembers both.

        The images stand before the question in this turn, and later questions can refer to them. `on_text` is called
        with each new piece of the reply. A call that fails leaves the conversation as it was.
        """
        setup = self._setup(keys)
        this_turn = _example(question, images)
        pictures_by_turn = [*self._pictures_by_turn, this_turn.images]
        conversation = dataclasses.replace(
            this_turn,
            images=tuple(picture for pictures in pictures_by_turn for picture in pictures),
            history=tuple(self._turns),
            images_per_turn=tuple(map(len, pictures_by_turn)),
        )
        (reply,) = self.replies([conversation], setup, on_text)
        # The history holds the bare text. The chat template adds control tokens and spaces when it renders the turn.
        self._turns.append((question, setup.template.decode(reply.token_ids).strip()))
        self._pictures_by_turn = pictures_by_turn
        return reply

    @overload
    def generate(  # type: ignore[overload-overlap]  # A str is a Sequence[str] too.
        self, prompts: str, images: Images | None = None, *, on_text: OnText | None = None, **keys: Any
    ) -> Reply: ...

    @overload
    def generate(self, prompts: Sequence[str], images: Sequence[Images] | None = None, **keys: Any) -> list[Reply]: ...

    def generate(
        self, prompts: str | Sequence[str], images: Any = None, *, on_text: OnText | None = None, **keys: Any
    ) -> Reply | list[Reply]:
        """Returns the reply to one prompt, or a list of replies to a list of prompts. The conversation plays no part.

        Args:
            images: For one prompt, an image or a list of images. For a list of prompts, a list with such an entry
                for each prompt; `[]` stands for no image.
            on_text: Called with each new piece of the reply to one prompt.
        """
        setup = self._setup(keys)
        if isinstance(prompts, str):
            (reply,) = self.replies([_example(prompts, images)], setup, on_text)
            return reply
        if on_text:
            raise InputError("on_text streams the reply to one prompt. Pass one text, or leave it out.")
        if not isinstance(prompts, list | tuple):
            raise InputError("prompts must be a text, or a list of texts.")
        if images is None:
            images = [()] * len(prompts)
        if not isinstance(images, list | tuple) or len(images) != len(prompts):
            raise InputError(f"images must be a list with an entry for each of the {len(prompts)} prompts.")
        examples = [
            _example(prompt, prompt_images, f"Prompt {number}")
            for number, (prompt, prompt_images) in enumerate(zip(prompts, images, strict=True), 1)
        ]
        return list(self.replies(examples, setup))

    def loglikelihood(
        self, prompt: str, answers: Sequence[str], images: Images = (), *, with_stop_token: bool = False, **keys: Any
    ) -> Float[np.ndarray, " answers"]:
        """Returns log p(answer | prompt, images) for each answer, in nats and summed over the answer's tokens.

        An answer is tokenised as the model would write it in its chat template. Of the keys, `system` and the image
        keys apply. The probabilities are the model's, with no temperature or penalty.

        Args:
            with_stop_token: Also count the token that ends the turn. Without it, an answer is at least as likely as
                any answer that continues it.
        """
        if not isinstance(answers, list | tuple) or not all(isinstance(answer, str) and answer for answer in answers):
            raise InputError("answers must be a list of texts, none of them empty.")
        settings = _parse_keys(self._keys | keys)
        template = self._template(settings.system)
        example = _example(prompt, images)
        (encoded,) = encode_prompts(self._model, template, [example], settings, self._cache)

        items = []
        max_length = self._model.config.decoder.max_length
        for number, answer in enumerate(answers, 1):
            template.check(Example(answer, origin=f"Answer {number}"))
            item = AnsweredPrompt(encoded, template.answer_ids(prompt, answer, finished=with_stop_token))
            if len(item) > max_length:
                raise InputError(
                    f"Answer {number} and the prompt have {len(item)} tokens, and the model reads {max_length}. "
                    "Shorten them."
                )
            items.append(item)
        return answer_log_likelihoods(self._model, items)

    def replies(
        self, examples: Sequence[Example], setup: GenerationSetup, on_text: OnText | None = None
    ) -> Iterator[Reply]:
        """Yields the reply to each example in order, as soon as it and those before it have ended.

        `chat`, `generate` and `frism generate` are built on this. `on_text` streams the reply to a single example.
        """
        settings, template = setup.settings, setup.template
        prompts = encode_prompts(self._model, template, examples, settings, self._cache)
        limits = [setup.decoding.limit(len(prompt)) for prompt in prompts]
        decode = functools.partial(template.decode, keep_special=settings.keep_special)
        streamer = _TextStreamer(decode, on_text) if on_text else None

        def on_token(index: int, token_ids: list[int]) -> None:
            if streamer:
                streamer.update(token_ids)

        progress_label = None if streamer else "Answering"  # A progress bar would break into the streamed text.
        finished = generate_tokens(
            self._model,
            prompts,
            limits,
            template.stop_tokens,
            progress_label,
            setup.decoding.sampling,
            settings.seed,
            on_token,
        )
        for token_ids in _in_order(finished):
            if streamer:
                streamer.finish(token_ids)
            yield Reply(decode(token_ids), token_ids, token_ids[-1] in template.stop_tokens)

    def _template(self, system: str | None) -> ChatFormat:
        """Returns the chat template with this system prompt. It is kept, since creating it reads the tokenizer."""
        if system not in self._templates:
            model = self._model
            self._templates[system] = ChatFormat(model.checkpoint.source, model.family, model.config, system)
        return self._templates[system]

    def _setup(self, keys: Mapping[str, Any]) -> GenerationSetup:
        """Returns the setup for one call. It is kept, so that notes on the generation config are not repeated."""
        settings = _parse_keys({**self._keys, **keys})
        if settings not in self._setups:
            template = self._template(settings.system)
            self._setups[settings] = GenerationSetup.create(self._model.checkpoint.source, template, settings)
        return self._setups[settings]


def _parse_keys(keys: Mapping[str, Any]) -> GenerateRecipe:
    """Checks the keys of `frism generate`, and refuses those that mean nothing to a loaded model."""
    for field in dataclasses.fields(DeviceOptions):
        if field.name in keys:
            raise InputError(
                f"{field.name} sets how a model is loaded, and a Sampler's is loaded already. Leave it out. "
                "frism_jax.load takes mesh= and dtype=."
            )
    for key in ("data", "data_config", "data_split"):
        if key in keys:
            raise InputError(
                f"A Sampler reads no data set, so it has no key {key}. Use frism_jax.generate(model, ...)."
            )
    return make_recipe(GenerateRecipe, keys)


def _example(question: str, images: Images | None, origin: str = "The prompt") -> Example:
    """Returns a user's prompt as an example whose images are known to open."""
    if not isinstance(question, str):
        raise InputError(f"{origin} must be one text, not {type(question).__name__}.")
    example = Example(question, () if images is None else as_pictures(images), origin=origin)
    if not question and not example.images:
        raise InputError(f"{origin} is empty. Pass a question or an image.")
    check_images([example])
    return example


def _in_order(finished: Iterator[tuple[int, list[int]]]) -> Iterator[list[int]]:
    """Yields replies in the order of their prompts, given (index, tokens) in the order in which they end."""
    waiting: dict[int, list[int]] = {}
    next_index = 0
    for index, token_ids in finished:
        waiting[index] = token_ids
        while next_index in waiting:
            yield waiting.pop(next_index)
            next_index += 1


class _TextStreamer:
    """Passes on the text that each new token adds to a reply, once it consists of whole characters."""

    def __init__(self, decode: Callable[[list[int]], str], on_text: OnText) -> None:
        self._decode = decode
        self._on_text = on_text
        self._characters_sent = 0

    def update(self, token_ids: list[int]) -> None:
        """Takes the reply so far, and holds back the part of its text that a later token could change."""
        # The bytes of an unfinished character decode as U+FFFD, and a tokenizer may take a last space back.
        self._send(self._decode(token_ids).rstrip("\ufffd "))

    def finish(self, token_ids: list[int]) -> None:
        """Takes the whole reply, and sends what was held back."""
        self._send(self._decode(token_ids))

    def _send(self, text: str) -> None:
        if len(text) > self._characters_sent:
            self._on_text(text[self._characters_sent :])
            self._characters_sent = len(text)
