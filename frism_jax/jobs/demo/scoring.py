"""The demo's four measures, on items that are used for nothing else."""

import dataclasses
from collections.abc import Callable

import numpy as np

from frism_jax import stats
from frism_jax.cache import Cache
from frism_jax.data import scenes
from frism_jax.data.arithmetic import problems
from frism_jax.data.example import Example
from frism_jax.evaluate.drift import measure_kl
from frism_jax.inference.generation import generate_all
from frism_jax.inference.prompts import encode_prompts
from frism_jax.jobs.demo.scorers import number_is_right, word_is_right
from frism_jax.models.model import Model
from frism_jax.processing.chat import Chat
from frism_jax.recipes import DemoRecipe, ImageOptions
from frism_jax.training.teacher import run_teacher

IMAGES = ImageOptions(max_pixels=scenes.SIZE**2, split_images=False)
MAX_NEW_TOKENS = 48


@dataclasses.dataclass(frozen=True)
class Measure:
    examples: list[Example]
    is_right: Callable[[str, str], bool]
    max_new_tokens: int


@dataclasses.dataclass(frozen=True)
class Scores:
    replies: dict[str, list[str]]
    right: dict[str, list[bool]]
    accuracy: dict[str, stats.Estimate]
    kl: stats.Estimate


class Exam:
    """Holds the items and scores models that share the VLM's vision tower and head."""

    def __init__(self, vlm: Model, chat: Chat, settings: DemoRecipe, cache: Cache) -> None:
        sums = problems(settings.split, settings.items)
        # Perception has twice the questions, three to a scene, because a small loss has to show in it.
        seen = [scenes.scene(settings.split, index) for index in range(-(-2 * settings.items // 3))]
        self.measures = {
            "image_arithmetic": Measure([problem.as_image() for problem in sums], number_is_right, MAX_NEW_TOKENS),
            "text_arithmetic": Measure([problem.as_text() for problem in sums], number_is_right, MAX_NEW_TOKENS),
            "perception": Measure([example for scene in seen for example in scene], word_is_right, 20),
        }
        self._drift = [
            example
            for index, scene in enumerate(seen)
            for example in (scene[index // 3 % 3], Example(scenes.DESCRIBE[index % 4], scene[0].images))
        ][: settings.items]
        self._vlm, self._chat, self._cache = vlm, chat, cache
        self._prompts = {
            name: encode_prompts(vlm, chat, m.examples, IMAGES, cache) for name, m in self.measures.items()
        }
        prompts = encode_prompts(vlm, chat, self._drift, IMAGES, cache)
        self._taught = run_teacher(vlm, prompts, MAX_NEW_TOKENS, chat.stop_tokens, cache)

    def score(self, label: str, key: object, load: Callable[[], Model]) -> Scores:
        """`key` identifies the model in the cache; `load` is called only if it was not scored before."""
        asked = [([p.key for p in self._prompts[name]], m.max_new_tokens) for name, m in self.measures.items()]
        entry = self._cache.entry("demo-scores", key, asked, [item.prompt.key for item in self._taught])
        if not entry.exists():
            model = load()
            kl = measure_kl(self._vlm, model, self._taught, [example.group for example in self._drift], f"{label}: KL")
            answers = {name: self._replies(model, name, label) for name in self.measures}
            entry.write(kl=np.array(dataclasses.astuple(kl), float), **answers)
        replies = {name: entry.read(name).tolist() for name in self.measures}
        right = {
            name: [m.is_right(reply, e.answer or "") for reply, e in zip(replies[name], m.examples, strict=True)]
            for name, m in self.measures.items()
        }
        accuracy = {
            name: stats.proportion(right[name], [e.group for e in m.examples]) for name, m in self.measures.items()
        }
        value, *bounds = entry.read("kl").tolist()
        return Scores(replies, right, accuracy, stats.Estimate(value, *(None if np.isnan(b) else b for b in bounds)))

    def _replies(self, model: Model, name: str, label: str) -> list[str]:
        limit, bar = self.measures[name].max_new_tokens, f"{label}: {name.replace('_', ' ')}"
        return [
            self._chat.decode(t) for t in generate_all(model, self._prompts[name], limit, self._chat.stop_tokens, bar)
        ]
