"""Scores the demo's models on three tasks and by their KL from the VLM, on items that are used for nothing else.

The questions are asked by the `Evaluator` of `frism eval`, which caches each reply as it ends.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from frism_jax import stats
from frism_jax.cache import Cache
from frism_jax.data.example import Example
from frism_jax.data.question import Question
from frism_jax.data.synthetic import scenes
from frism_jax.data.synthetic.arithmetic import problems
from frism_jax.evaluate.drift import measure_kl
from frism_jax.evaluate.runner import BenchmarkData
from frism_jax.inference.prompts import encode_prompts
from frism_jax.jobs.demo.scorers import number_is_right, word_is_right
from frism_jax.jobs.measurement import Candidate
from frism_jax.models.model import Model
from frism_jax.recipes import Benchmark, DemoRecipe, EvalRecipe, ImageOptions
from frism_jax.training.teacher import run_teacher

IMAGES = ImageOptions(max_pixels=scenes.SIZE**2, split_images=False)
EVAL_SETTINGS = EvalRecipe(**dataclasses.asdict(IMAGES), compute_dtype="float32", repetition_penalty=1.0)
MAX_NEW_TOKENS = 48
_PERCEPTION_MAX_NEW_TOKENS = 20
_QUESTIONS_PER_SCENE = 3
_DESCRIPTION_WORDINGS = 4


class Task(NamedTuple):
    """Questions, and the rule that compares a reply with an example's answer."""

    examples: list[Example]
    is_right: Callable[[str, str], bool]
    max_new_tokens: int


@dataclasses.dataclass(frozen=True)
class Scores:
    """One model's results. The first three fields are by task."""

    replies: dict[str, list[str]]
    right: dict[str, list[bool]]
    accuracy: dict[str, stats.Estimate]
    kl: stats.Estimate


class Scorer:
    """Scores the VLM and merges of it. They share its vision tower, and so its encoded prompts.

    Attributes:
        vlm: The loaded VLM.
        tasks: The tasks, by their keys in the demo's result.
    """

    def __init__(self, vlm: Candidate, settings: DemoRecipe, cache: Cache) -> None:
        self._evaluator = vlm.evaluator(cache)
        self._cache = cache
        self.vlm = self._evaluator.model

        sums = problems(settings.split, settings.items)
        # Perception has twice as many questions, because a small loss has to show in it.
        scene_count = math.ceil(2 * settings.items / _QUESTIONS_PER_SCENE)
        questions_by_scene = [scenes.scene(settings.split, index) for index in range(scene_count)]
        perception = [example for questions in questions_by_scene for example in questions]
        self.tasks = {
            "image_arithmetic": Task([problem.as_image() for problem in sums], number_is_right, MAX_NEW_TOKENS),
            "text_arithmetic": Task([problem.as_text() for problem in sums], number_is_right, MAX_NEW_TOKENS),
            "perception": Task(perception, word_is_right, _PERCEPTION_MAX_NEW_TOKENS),
        }

        self._kl_examples = _kl_examples(questions_by_scene)[: settings.items]
        chat = self._evaluator.chat
        prompts = encode_prompts(self.vlm, chat, self._kl_examples, IMAGES, cache)
        self._vlm_answers = run_teacher(self.vlm, prompts, MAX_NEW_TOKENS, chat.stop_tokens, cache)

    def score(self, label: str, fingerprint: str, load: Callable[[], Model]) -> Scores:
        """Scores the model that `fingerprint` identifies. `load` is called only if a result is not in the cache."""
        load = functools.cache(load)
        kl = self._kl(label, fingerprint, load)
        replies, right, accuracy = {}, {}, {}
        for name, task in self.tasks.items():
            predictions = self._evaluator.evaluate(_as_benchmark(name, task), label, (fingerprint, load))
            replies[name] = [prediction.reply for prediction in predictions]
            right[name] = [
                task.is_right(reply, example.answer or "")
                for reply, example in zip(replies[name], task.examples, strict=True)
            ]
            accuracy[name] = stats.proportion(right[name], [example.group for example in task.examples])
        return Scores(replies, right, accuracy, kl)

    def _kl(self, label: str, fingerprint: str, load: Callable[[], Model]) -> stats.Estimate:
        """Returns KL(VLM ‖ model) per token of the VLM's answers. In the cache, NaN stands for a missing interval."""
        entry = self._cache.entry("demo-kl", fingerprint, [item.prompt.key for item in self._vlm_answers])
        if not entry.exists():
            groups = [example.group for example in self._kl_examples]
            kl = measure_kl(self.vlm, load(), self._vlm_answers, groups, f"{label}: KL")
            entry.write(kl=np.array(dataclasses.astuple(kl), float))
        value, *interval = entry.read("kl").tolist()
        low, high = (None if math.isnan(end) else end for end in interval)
        return stats.Estimate(value, low, high)


def _kl_examples(questions_by_scene: Sequence[Sequence[Example]]) -> list[Example]:
    """Returns one short question and one request for a description for each scene, cycling through the kinds."""
    examples = []
    for index, questions in enumerate(questions_by_scene):
        examples.append(questions[index // _QUESTIONS_PER_SCENE % _QUESTIONS_PER_SCENE])
        examples.append(Example(scenes.DESCRIPTION_PROMPTS[index % _DESCRIPTION_WORDINGS], questions[0].images))
    return examples


def _as_benchmark(name: str, task: Task) -> BenchmarkData:
    """Returns a task in the evaluator's form. Only its replies are used, since the task has the rule for scoring."""
    questions = [
        Question(example, id=str(index), kind="text", answers=(example.answer or "",))
        for index, example in enumerate(task.examples)
    ]
    return BenchmarkData(Benchmark(name=name.replace("_", " "), max_new_tokens=task.max_new_tokens), questions)
