"""Converts conversations to token ids and back, in a model's chat template."""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jinja2

from conversion.adapter_files import with_adapter_settings
from conversion.errors import InputError, first_line
from conversion.files import read_json
from conversion.source import Source
from frism_jax import progress
from frism_jax.data.example import Example
from frism_jax.processing.processor import ConfigWithImageToken, FamilyWithProcessor, load_processor

_GROUNDING_TOKEN = re.compile(r"</?(ref|box|quad)>|<\|(object_ref|box|quad)_(start|end)\|>")
"""Special tokens that users may write themselves, to point at things in an image."""
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_THINKING_TAG = re.compile("</?think>")
_PROBE = "probe"
"""A question that is rendered to find out what the template writes around it."""

History = Sequence[tuple[str, str]]
"""The earlier questions of a conversation, each with its answer."""


def generation_settings(source: Source) -> dict[str, Any]:
    """Returns the content of generation_config.json. Without that file, transformers reads config.json, as we do."""
    path = with_adapter_settings(source).folder / "generation_config.json"
    if path.exists():
        return read_json(path)
    top_level = {key: value for key, value in source.config.items() if value is not None}
    return (source.config.get("text_config") or {}) | top_level


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the two sequences' common prefix."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _text_turn(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": text}


def _is_written_out(text: str, rendered: str) -> bool:
    """Returns whether a template wrote a turn's text. One that expects a string prints a list of parts with quotes."""
    return text in rendered and f"'{text}'" not in rendered


class ChatFormat:
    """A model's chat template, tokenizer and stop tokens. A language model without a template gets the bare text.

    Attributes:
        stop_tokens: The ids that end an answer.
        tokenizer_lock: A lock for callers with threads, since a tokenizer cannot be called from two at once.
    """

    def __init__(
        self, source: Source, family: FamilyWithProcessor, config: ConfigWithImageToken, system: str | None = None
    ) -> None:
        """Loads the processor and checks its template. A `system` prompt replaces that of every conversation."""
        self._name = source.name
        self._reads_images = family.vision is not None
        self._system = system
        self.processor = load_processor(source, family, config)
        self.tokenizer = self.processor.tokenizer if self._reads_images else self.processor
        self.tokenizer_lock = threading.Lock()
        if self._reads_images and not self.processor.chat_template:
            raise InputError(f"{source.name} has no chat template. Use the model's Instruct variant.")
        self.stop_tokens = self._find_stop_tokens(source, family.end_of_turn)
        self._control_tokens = [
            token.content
            for token_id, token in self.tokenizer.added_tokens_decoder.items()
            if (token.special or token_id == config.image_token_id) and not _GROUNDING_TOKEN.fullmatch(token.content)
        ]

        if not _is_written_out(_PROBE, self._render(_PROBE)):
            raise InputError(
                f"The chat template of {source.name} does not write a question out. Use the model's Instruct variant, "
                "with its chat_template.json or chat_template.jinja."
            )
        if system:
            self.check(Example(system, origin="The system prompt"))
            if not self._system_turn(system):
                raise InputError(f"The chat template of {source.name} has no system prompt. Put it in the question.")

    def _find_stop_tokens(self, source: Source, end_of_turn: str | None) -> tuple[int, ...]:
        configured = generation_settings(source).get("eos_token_id")
        stop_tokens = [configured] if isinstance(configured, int) else list(configured or ())
        added_tokens = self.tokenizer.get_added_vocab()
        if end_of_turn in added_tokens:
            stop_tokens.insert(0, added_tokens[end_of_turn])
        if not stop_tokens and self.tokenizer.eos_token_id is not None:
            progress.warn(f"The configs of {source.name} name no stop token. The tokenizer's is used.")
            stop_tokens = [self.tokenizer.eos_token_id]
        return tuple(stop_tokens)

    def check(self, example: Example) -> None:
        """Raises an InputError for an example that the model would misread, such as one with a control token."""
        if example.images and not self._reads_images:
            raise InputError(f"{self._name} is a language model and reads no images. Leave them out.")
        earlier = [example.system or "", *example.image_prefixes, *itertools.chain(*example.history)]
        text = "\n".join([*earlier, example.question, example.answer or ""])
        if _LONE_SURROGATE.search(text):
            raise InputError(f"{example.origin}: the text has half an emoji, or a byte that is not UTF-8. Remove it.")
        for token in self._control_tokens:
            if token in text:
                raise InputError(
                    f"{example.origin}: the text contains {token}, a control token of {self._name}. "
                    "Remove it; images and chat markers are added for you."
                )

    def prompt_ids(
        self,
        question: str,
        images: int = 0,
        history: History = (),
        image_prefixes: Sequence[str] = (),
        system: str | None = None,
        images_per_turn: Sequence[int] = (),
    ) -> list[int]:
        """Returns the token ids of a conversation up to where the model answers, with one image token per image.

        Args:
            images: The number of images. By default they all stand before the first question.
            image_prefixes: If given, the text before each image. The images then stand in the last question.
            system: The conversation's system turn. A system prompt that was set for the whole run replaces it.
            images_per_turn: If given, how many of the images stand before each question, the earliest first.
        """
        if image_prefixes:
            # Some templates move all images to the front, so their placeholders are written into the text.
            question = self._image_placeholder.join([*image_prefixes, question])
            images = 0
        text = self._render(question, images_per_turn or [images], history=history, system=system)
        frame_images = getattr(self.processor, "frame_images", None)
        if frame_images:
            text = frame_images(text)
        if self._reads_images:
            has_special_tokens = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        else:
            has_special_tokens = bool(self.processor.chat_template)
        return self.tokenizer.encode(text, add_special_tokens=not has_special_tokens)

    def answer_ids(self, question: str, answer: str, finished: bool = True) -> list[int]:
        """Returns the tokens of `answer` as the model would write it, with a stop token if it is `finished`."""
        prompt = self._render(question)
        conversation = self._render(question, answer=answer)
        after = self._render(question, answer=_PROBE).rpartition(_PROBE)[2]
        # The template may add a space, or close a thought that the prompt has opened.
        written = conversation.removeprefix(prompt).removesuffix(after)
        has_all_text = answer and all(part.strip() in written for part in _THINKING_TAG.split(answer))
        if not (conversation.startswith(prompt) and has_all_text):  # Some templates leave thoughts out of past turns.
            written = answer

        # The answer is tokenized after the prompt. Alone, SentencePiece would give it a leading space.
        prompt_ids = self._encode(prompt)
        all_ids = self._encode(prompt + written)
        ids = all_ids[len(prompt_ids) :] if all_ids[: len(prompt_ids)] == prompt_ids else self._encode(written)
        ids = list(itertools.takewhile(lambda token: token not in self.stop_tokens, ids))
        if not finished:
            return ids
        template_stops = [token for token in self._encode(after) if token in self.stop_tokens]
        return ids + [*template_stops, *self.stop_tokens][:1]

    def bare_prompt_ids(self, texts: Sequence[str], image_token_id: int) -> list[int]:
        """Returns the tokens of `texts` with an image token between each two, in no template but after any BOS."""
        token_ids = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        for text in texts:
            token_ids += [*(self._encode(text) if text else ()), image_token_id]
        return token_ids[:-1]

    def bare_answer_ids(self, answer: str) -> list[int]:
        """Returns the tokens of the answer to a prompt that has no template, with a stop token."""
        return [*self._encode(answer), *self.stop_tokens[:1]]

    def question_in(self, token_ids: Sequence[int]) -> str:
        """Returns the one question in the tokens that follow a prompt's images, without any answer."""
        after_question = self._render(_PROBE).rpartition(_PROBE)[2]
        after_answered_question = self._render(_PROBE, answer="reply").rpartition(_PROBE)[2]
        end_of_question = after_question[: common_prefix_length(after_question, after_answered_question)].strip()
        pieces = self.tokenizer.decode(token_ids).split(end_of_question) if end_of_question else [""]
        question = pieces[0]
        for token in self._control_tokens:
            question = question.replace(token, "")
        if len(pieces) != 2 or not question.strip():
            raise InputError("A row does not have exactly one question after its images. Pass instructions.")
        return question.strip()

    def decode(self, token_ids: Sequence[int], keep_special: bool = False) -> str:
        """Returns the text of an answer. With `keep_special`, special tokens other than the stop tokens are shown."""
        if keep_special:
            token_ids = [token for token in token_ids if token not in self.stop_tokens]
        return self.tokenizer.decode(list(token_ids), skip_special_tokens=not keep_special)

    def _system_turn(self, text: str) -> dict[str, Any] | None:
        """Returns a system turn in a form that the template writes out, or None if there is none."""
        return self._make_system_turn("system", text) if self._make_system_turn else None

    @functools.cached_property
    def _make_system_turn(self) -> Callable[[str, str], dict[str, Any]] | None:
        """The function for that form. Some templates drop a system turn, and some VLMs' take only a string for it."""
        if not self.processor.chat_template:
            return None
        probe = "a system probe"
        for make_turn in (self._turn, _text_turn):
            turns = [make_turn("system", probe), self._turn("user", _PROBE)]
            with contextlib.suppress(InputError):
                if _is_written_out(probe, self._apply_template(turns, add_generation_prompt=True)):
                    return make_turn
        return None

    @functools.cached_property
    def _image_placeholder(self) -> str:
        """The text that the template writes for one image."""
        with_one = self._render(_PROBE, [1])
        with_two = self._render(_PROBE, [2])
        start = common_prefix_length(with_one, with_two)
        return with_two[start : start + len(with_two) - len(with_one)]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _render(
        self,
        question: str,
        images_per_turn: Sequence[int] = (),
        answer: str | None = None,
        history: History = (),
        system: str | None = None,
    ) -> str:
        """Returns a conversation as text. Without an `answer`, it ends where the model starts to write."""
        texts = [*itertools.chain(*history), question]
        system = self._system or system
        system_turn = self._system_turn(system) if system else None
        if system and not system_turn:  # It opens the first question instead, as in Gemma's template.
            texts[0] = f"{system}\n\n{texts[0]}"
        if not self.processor.chat_template:
            return "\n".join(texts) + (answer or "")

        turns = [system_turn] if system_turn else []
        image_counts = iter(images_per_turn)
        for index, text in enumerate(texts):
            is_question = index % 2 == 0
            turns.append(
                self._turn("user", text, next(image_counts, 0)) if is_question else self._turn("assistant", text)
            )
        if answer is not None:
            turns.append(self._turn("assistant", answer))
        return self._apply_template(turns, add_generation_prompt=answer is None)

    def _turn(self, role: str, text: str, images: int = 0) -> dict[str, Any]:
        if not self._reads_images:
            return _text_turn(role, text)
        image_parts = [{"type": "image"} for _ in range(images)]
        return {"role": role, "content": [*image_parts, {"type": "text", "text": text}]}

    def _apply_template(self, turns: Sequence[dict[str, Any]], add_generation_prompt: bool) -> str:
        try:
            return self.processor.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The chat template of {self._name} refuses the prompt: {first_line(error)}") from error
