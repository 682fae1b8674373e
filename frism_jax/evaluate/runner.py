"""Generates a model's replies to a benchmark's questions, and scores them."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

from frism_jax.cache import Cache
from frism_jax.data.question import Question
from frism_jax.evaluate.answers.scoring import score_reply
from frism_jax.evaluate.metrics import Prediction
from frism_jax.inference.generation_config import Decoding
from frism_jax.inference.prompts import encode_prompts
from frism_jax.models.model import Model
from frism_jax.processing.batching import Prompt
from frism_jax.processing.chat import ChatFormat
from frism_jax.recipes import Benchmark, ImageOptions
from frism_jax.training.teacher import answer_entries, cached_answers

DEFAULT_MAX_REPLY_TOKENS = 2048
"""The default `max_new_tokens`. It is long enough for a model to think, since a truncated reply counts as wrong."""

_THINKING_TAG = "<think>"
_PROMPT_TAIL_TOKENS = 12
"""This many of a prompt's last tokens are decoded to look for the thinking tag, which may take several tokens."""


@dataclasses.dataclass(frozen=True)
class BenchmarkData:
    """A benchmark's settings, and the questions that were read for it."""

    benchmark: Benchmark
    questions: Sequence[Question]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Evaluates `model`, or merges of it. They share its vision tower and its chat template, and so its prompts."""

    model: Model
    chat: ChatFormat
    decoding: Decoding
    """How to sample, and the default limit on a reply's length."""
    thinking_tags: Mapping[int, str]
    """The text of each thinking tag, by token id. The VLM's tokenizer may spell a donor's tags differently."""
    image_options: ImageOptions
    cache: Cache
    seed: int = 0
    """The seed for sampling."""

    def prompts(self, data: BenchmarkData) -> list[Prompt]:
        """Returns the tokenised prompt of each question. The images' features are computed once and cached."""
        examples = [question.example for question in data.questions]
        return encode_prompts(self.model, self.chat, examples, self.image_options, self.cache)

    def evaluate(
        self, data: BenchmarkData, label: str, merged: tuple[str, Callable[[], Model]] | None = None
    ) -> list[Prediction]:
        """Returns a scored reply to each question. Replies that are in the cache are not generated again.

        Args:
            data: The benchmark.
            label: The model's name in the progress display.
            merged: A merge to evaluate in place of `model`: its cache key, and a function that builds it. The function
                is called only if a reply is missing from the cache.
        """
        if merged is None:
            merged = (self.model.fingerprint, lambda: self.model)
        model_key, load_model = merged
        prompts = self.prompts(data)
        sampling = self.decoding.sampling
        stop_tokens = self.chat.stop_tokens
        max_new_tokens = self._max_new_tokens(data.benchmark)
        entries = answer_entries(model_key, prompts, max_new_tokens, stop_tokens, self.cache, sampling, self.seed)
        description = f"{label}: {data.benchmark.name}"
        replies = cached_answers(
            load_model, prompts, entries, max_new_tokens, stop_tokens, description, sampling, seed=self.seed
        )

        predictions = []
        for question, prompt, token_ids in zip(data.questions, prompts, replies, strict=True):
            reply = self.decode(token_ids)
            stopped = token_ids[-1] in stop_tokens
            opening = self.opening(prompt)
            answer, score = score_reply(question, opening + reply, stopped)
            predictions.append(Prediction(question, reply, token_ids, stopped, answer, score, opening))
        return predictions

    def _max_new_tokens(self, benchmark: Benchmark) -> int:
        """Returns the benchmark's limit, or else that of the generation settings, or else the default."""
        if benchmark.max_new_tokens:
            return benchmark.max_new_tokens
        if self.decoding.max_new_tokens:
            return self.decoding.max_new_tokens
        return DEFAULT_MAX_REPLY_TOKENS

    def opening(self, prompt: Prompt) -> str:
        """Returns the thinking tag if the prompt ends with it, as some chat templates do, or else an empty string."""
        text_token_ids = prompt.token_ids[~prompt.is_image]
        tail = self.decode(text_token_ids[-_PROMPT_TAIL_TOKENS:].tolist())
        return _THINKING_TAG if tail.rstrip().endswith(_THINKING_TAG) else ""

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text of `token_ids` with its thinking tags, which the tokenizer may drop as special tokens."""
        pieces = []
        for tag, consecutive_ids in itertools.groupby(token_ids, self.thinking_tags.get):
            pieces.append(tag if tag else self.chat.decode(list(consecutive_ids)))
        return "".join(pieces)
