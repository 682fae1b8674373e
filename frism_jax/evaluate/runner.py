"""Asks a model a benchmark's questions, and marks its replies."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

from frism_jax.cache import Cache
from frism_jax.data.questions import Question
from frism_jax.evaluate.metrics import Prediction
from frism_jax.evaluate.scoring import score_reply
from frism_jax.inference.generation_config import Decoding
from frism_jax.inference.prompts import encode_prompts
from frism_jax.models.model import Model
from frism_jax.processing.batching import Prompt
from frism_jax.processing.chat import Chat
from frism_jax.recipes import Benchmark, ImageOptions
from frism_jax.training.teacher import answer_entries, cached_answers

LONGEST_REPLY = 2048
"""In tokens, by default. It leaves a model room to think, since a reply that is cut short counts as wrong."""


@dataclasses.dataclass(frozen=True)
class BenchmarkData:
    benchmark: Benchmark
    questions: Sequence[Question]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """For `model`, and for merges of it: they share its tower, its template and so its prompts."""

    model: Model
    chat: Chat
    rules: Decoding
    thinking: Mapping[int, str]
    """The ids of thinking tags, however the model's own tokenizer spells them."""
    images: ImageOptions
    cache: Cache

    def prompts(self, paper: BenchmarkData) -> list[Prompt]:
        examples = [question.example for question in paper.questions]
        return encode_prompts(self.model, self.chat, examples, self.images, self.cache)

    def sit(
        self, paper: BenchmarkData, label: str, other: tuple[str, Callable[[], Model]] | None = None
    ) -> list[Prediction]:
        """`other` is a merge: its key in the cache, and what makes it if a reply is not there."""
        key, load = other or (self.model.fingerprint, lambda: self.model)
        prompts, stop, how = self.prompts(paper), self.chat.stop_tokens, self.rules.how
        limit = paper.benchmark.max_new_tokens or self.rules.max_new_tokens or LONGEST_REPLY
        entries = answer_entries(key, prompts, limit, self.cache, how)
        answers = cached_answers(load, prompts, entries, limit, stop, f"{label}: {paper.benchmark.name}", how)
        predictions = []
        for question, prompt, tokens in zip(paper.questions, prompts, answers, strict=True):
            reply, stopped, opened = self.decode(tokens), tokens[-1] in stop, self.opening(prompt)
            answer, score = score_reply(question, opened + reply, stopped)
            predictions.append(Prediction(question, reply, tokens, stopped, answer, score, opened))
        return predictions

    def opening(self, prompt: Prompt) -> str:
        """The thinking tag, if the prompt opens it for the model."""
        return "<think>" * self.decode(prompt.token_ids[~prompt.is_image][-12:].tolist()).rstrip().endswith("<think>")

    def decode(self, tokens: Sequence[int]) -> str:
        runs = itertools.groupby(tokens, self.thinking.get)
        return "".join(tag or self.chat.decode(list(run)) for tag, run in runs)
