"""Makes the demo's donor: a small LLM fine-tuned to work sums out step by step."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from conversion.card import write_card
from conversion.output import Output
from conversion.reader import Checkpoint
from conversion.record import write_record
from frism_jax.cache import Cache
from frism_jax.data.arithmetic import problems
from frism_jax.merging.export import export_model
from frism_jax.methods.loading import load_model
from frism_jax.models.loading import identify
from frism_jax.processing.batching import AnsweredPrompt, Prompt
from frism_jax.processing.chat import Chat
from frism_jax.training.finetune import finetune

BATCH_SIZE = 8
_LEARNING_RATE = 3e-4
_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""SmolVLM's turn format, as far as SmolLM2's vocabulary has it. The paper's donors share their VLM's format too."""


def make_donor(base: Checkpoint, steps: int, seed: int, cache: Cache) -> Path:
    lessons = [(problem.as_text().question, problem.working) for problem in problems("teaching", steps * BATCH_SIZE)]
    return taught_donor(base, lessons, seed, cache)


def taught_donor(
    base: Checkpoint, lessons: Sequence[tuple[str, str]], seed: int, cache: Cache, dtype: str = "float32"
) -> Path:
    """The folder, in the cache, of `base` after one pass over these questions and answers."""
    path = cache.folder("demo-donor", base.fingerprint, lessons, _TEMPLATE, _LEARNING_RATE, seed, dtype)
    if path.exists():
        return path
    chat = Chat(base.source, *identify(base.source))
    chat.processor.chat_template = _TEMPLATE
    items = []
    for question, working in lessons:
        token_ids = np.array(chat.prompt_ids(question), np.int32)
        items.append(
            AnsweredPrompt(Prompt(token_ids, np.zeros(len(token_ids), bool)), chat.answer_ids(question, working))
        )
    output = Output(path)
    with output.writing() as folder:
        donor, history = finetune(
            load_model(base, dtype=dtype),
            items,
            steps=len(lessons) // BATCH_SIZE,
            batch_size=BATCH_SIZE,
            learning_rate=_LEARNING_RATE,
            seed=seed,
            state_folder=output.work / "state",
        )
        note = "The donor of the frism-jax demo: fine-tuned on worked arithmetic."
        export_model(donor).write(folder)
        write_card(folder, note, [("base", base.source)], "finetune", {})
        (folder / "chat_template.jinja").write_text(_TEMPLATE, encoding="utf-8")
        write_record(folder, "demo", inputs=output.redact({"base": base.source.pinned}), history=history)
    return path
