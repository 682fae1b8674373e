"""Text to tokens and back, in a model's own chat template."""

import functools
import itertools
import re
import threading
from collections.abc import Sequence
from typing import Any

import jinja2

from conversion.adapter_files import with_adapter_settings
from conversion.errors import InputError, first_line
from conversion.files import read_json
from conversion.source import Source
from frism_jax import progress
from frism_jax.data.example import Example
from frism_jax.models.family import Family, ModelConfig
from frism_jax.processing.processor import read_tokenizer

_GROUNDING = re.compile(r"</?(ref|box|quad)>|<\|(object_ref|box|quad)_(start|end)\|>")
"""Special tokens that users write themselves, to point at things."""
History = Sequence[tuple[str, str]]


def load_processor(source: Source, family: Family, config: ModelConfig) -> Any:
    import transformers

    source = with_adapter_settings(source)
    try:
        if not family.vision:
            return read_tokenizer(source)
        if family.vision.processor:
            return family.vision.processor(source, config)
        return transformers.AutoProcessor.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(
            f"Cannot load the tokenizer or processor of {source.name} ({first_line(error)}). "
            "Copy those files from the original model."
        ) from error


def generation_settings(source: Source) -> dict[str, Any]:
    """generation_config.json or, as in transformers, config.json where there is none."""
    path = with_adapter_settings(source).folder / "generation_config.json"
    if path.exists():
        return read_json(path)
    top = {key: value for key, value in source.config.items() if value is not None}
    return (source.config.get("text_config") or {}) | top


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common beginning."""
    pairs = list(zip(first, second, strict=False))
    return next((place for place, (one, two) in enumerate(pairs) if one != two), len(pairs))


class Chat:
    """A user's turn and its answer. A language model without a template gets the bare text."""

    def __init__(self, source: Source, family: Family, config: ModelConfig, system: str | None = None) -> None:
        sees_images, self._system = family.vision is not None, system
        self.processor = load_processor(source, family, config)
        self.tokenizer = self.processor.tokenizer if sees_images else self.processor
        self.one_at_a_time = threading.Lock()
        """For callers with threads: a tokenizer cannot be called from two at once."""
        self._name, self._sees_images = source.name, sees_images
        if sees_images and not self.processor.chat_template:
            raise InputError(f"{source.name} has no chat template. Use the model's Instruct variant.")
        stop = generation_settings(source).get("eos_token_id")
        self.stop_tokens: tuple[int, ...] = () if stop is None else (stop,) if isinstance(stop, int) else tuple(stop)
        if end_of_turn := getattr(self.processor, "end_of_turn", None):
            self.stop_tokens = (self.tokenizer.convert_tokens_to_ids(end_of_turn), *self.stop_tokens)
        if not self.stop_tokens and self.tokenizer.eos_token_id is not None:
            progress.warn(f"The configs of {source.name} name no stop token. The tokenizer's is used.")
            self.stop_tokens = (self.tokenizer.eos_token_id,)
        added = self.tokenizer.added_tokens_decoder.items()
        self._markers = [token.content for id, token in added if token.special or id == config.image_token_id]
        self._markers = [marker for marker in self._markers if not _GROUNDING.fullmatch(marker)]
        if "probe" not in (probe := self._render("probe")) or "'probe'" in probe:
            raise InputError(
                f"The chat template of {source.name} does not write a question out. Use the model's Instruct variant, "
                "with its chat_template.json or chat_template.jinja."
            )
        if system:
            self.check(Example(system, origin="The system prompt"))
            if not self._has_system_turn:
                raise InputError(f"The chat template of {source.name} has no system prompt. Put it in the question.")

    def check(self, example: Example) -> None:
        """Refuses what the model would misread."""
        if example.images and not self._sees_images:
            raise InputError(f"{self._name} is a language model and reads no images. Leave them out.")
        earlier = [example.system or "", *example.leads, *itertools.chain(*example.history)]
        text = "\n".join([*earlier, example.question, example.answer or ""])
        if re.search("[\ud800-\udfff]", text):
            raise InputError(f"{example.origin}: the text has half an emoji, or a byte that is not UTF-8. Remove it.")
        for marker in self._markers:
            if marker in text:
                raise InputError(
                    f"{example.origin}: the text contains {marker}, a control token of {self._name}. "
                    "Remove it; images and chat markers are added for you."
                )

    def prompt_ids(
        self,
        question: str,
        images: int = 0,
        history: History = (),
        leads: Sequence[str] = (),
        system: str | None = None,
    ) -> list[int]:
        """Returns the prompt, with one image token for each image.

        Args:
            leads: If given, the text before each image.
            system: The conversation's system turn. A system prompt that was set for the whole run replaces it.
        """
        if leads:  # Some templates move all images to the front, so they are written into the text.
            question, images = self._image_mark.join([*leads, question]), 0
        text = self._render(question, images, history=history, system=system)
        if self._sees_images:
            needs_start = not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        else:
            needs_start = not self.processor.chat_template
        return self.tokenizer.encode(text, add_special_tokens=needs_start)

    @functools.cached_property
    def _has_system_turn(self) -> bool:
        """Whether the template writes a system turn out. Some drop it, and some raise an error."""
        turns = [self._turn("system", "a system probe"), self._turn("user", "probe")]
        try:
            return bool(self.processor.chat_template) and "a system probe" in self._apply_template(turns, True)
        except InputError:
            return False

    @functools.cached_property
    def _image_mark(self) -> str:
        one, two = (self._render("probe", images) for images in (1, 2))
        start = shared_start(one, two)
        return two[start : start + len(two) - len(one)]

    def answer_ids(self, question: str, answer: str, finished: bool = True) -> list[int]:
        """`answer` as this model would write it after the prompt. Only a finished one gets a stop token."""
        prompt, whole = self._render(question), self._render(question, answer=answer)
        written = whole.removeprefix(prompt) if whole.startswith(prompt) else answer
        lead, _, after = written.partition(answer) if answer and answer in written else ("", "", written)
        # Alone, a SentencePiece answer would get a space of its own.
        start, ids = self._encode(prompt), self._encode(prompt + lead + answer)
        ids = ids[len(start) :] if ids[: len(start)] == start else self._encode(lead + answer)
        ids = list(itertools.takewhile(lambda token: token not in self.stop_tokens, ids))
        stops = [token for token in self._encode(after) if token in self.stop_tokens] + list(self.stop_tokens)
        return ids + stops[:1] if finished else ids

    def question_in(self, token_ids: Sequence[int]) -> str:
        """The one question that these tokens, which follow the images, hold. Its answer is left out."""
        ends = [self._render("probe", answer=answer).rpartition("probe")[2] for answer in (None, "reply")]
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*ends, strict=False))
        closing = "".join(pair[0] for pair in shared).strip()
        question, *after = self.tokenizer.decode(token_ids).split(closing) if closing else [""]
        for marker in self._markers:
            question = question.replace(marker, "")
        if len(after) != 1 or not question.strip():
            raise InputError("A row does not have exactly one question after its images. Pass instructions.")
        return question.strip()

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int], keep_special: bool = False) -> str:
        shown = [token for token in token_ids if not keep_special or token not in self.stop_tokens]
        return self.tokenizer.decode(shown, skip_special_tokens=not keep_special)

    def _render(
        self,
        question: str,
        images: int = 0,
        answer: str | None = None,
        history: History = (),
        system: str | None = None,
    ) -> str:
        said = [*itertools.chain(*history), question, *([] if answer is None else [answer])]
        system = self._system or system
        if system and not self._has_system_turn:  # It opens the first question instead, as Gemma's template has it.
            said[0], system = f"{system}\n\n{said[0]}", None
        if not self.processor.chat_template:
            return "\n".join(said[: 2 * len(history) + 1]) + (answer or "")
        turns = [self._turn("assistant" if n % 2 else "user", text, 0 if n else images) for n, text in enumerate(said)]
        if system:
            turns.insert(0, self._turn("system", system))
        return self._apply_template(turns, add_generation_prompt=answer is None)

    def _turn(self, role: str, text: str, images: int = 0) -> dict[str, Any]:
        parts = [*[{"type": "image"}] * images, {"type": "text", "text": text}]
        return {"role": role, "content": parts if self._sees_images else text}

    def _apply_template(self, turns: Sequence[dict[str, Any]], add_generation_prompt: bool) -> str:
        try:
            return self.processor.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The chat template of {self._name} refuses the prompt: {first_line(error)}") from error
