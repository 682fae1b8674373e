"""Measures how far the precision `mixed` moves a VLM from float32, in its replies and in KL."""

import dataclasses
from pathlib import Path

import typer

import frism_jax
from frism_jax.cache import Cache
from frism_jax.data.builtin import perception_questions
from frism_jax.evaluate.drift import drift_examples, measure_kl
from frism_jax.inference.prompts import encode_prompts
from frism_jax.models.loading import identify
from frism_jax.models.model import Model
from frism_jax.processing.batching import AnsweredPrompt
from frism_jax.processing.chat import ChatFormat
from frism_jax.recipes import ImageOptions
from frism_jax.training.teacher import run_teacher

_MAX_NEW_TOKENS = 32


def main(work: Path, vlm: str = "HuggingFaceTB/SmolVLM-256M-Instruct", questions: int = 30) -> None:
    """Asks a question about each image of the first perception QUESTIONS, and asks for its description.

    WORK caches the image features and the replies.
    """
    cache = Cache(work)
    examples = drift_examples(perception_questions(questions))
    exact = frism_jax.load(vlm, dtype="float32")
    mixed = frism_jax.load(vlm, dtype="mixed")
    source = exact.checkpoint.source
    chat = ChatFormat(source, *identify(source))

    def answer(model: Model) -> list[AnsweredPrompt]:
        prompts = encode_prompts(model, chat, examples, ImageOptions(split_images=False), cache)
        return run_teacher(model, prompts, _MAX_NEW_TOKENS, chat.stop_tokens, cache)

    pairs = list(zip(answer(exact), answer(mixed), strict=True))
    changed = sum(list(exact_row.answer) != list(mixed_row.answer) for exact_row, mixed_row in pairs)
    # The mixed model is scored on float32's answers, but reads the image features that it computed itself.
    rows = [dataclasses.replace(exact_row, prompt=mixed_row.prompt) for exact_row, mixed_row in pairs]
    kl = measure_kl(exact, mixed, rows, [example.group for example in examples], "KL")
    print(f"{changed} of {len(examples)} replies differ, at a KL of {kl.value:.2g} per token.")


if __name__ == "__main__":
    typer.run(main)
