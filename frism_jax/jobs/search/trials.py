"""Candidate merges, made in memory and scored. Nothing here is ever given the test split to choose on."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from conversion.output import Output
from frism_jax import stats
from frism_jax.cache import code_version, digest
from frism_jax.data.example import Example
from frism_jax.evaluate import metrics
from frism_jax.evaluate.drift import measure_kl
from frism_jax.evaluate.metrics import Prediction
from frism_jax.evaluate.runner import Evaluator
from frism_jax.inference.prompts import encode_prompts
from frism_jax.jobs.merge import DecidedMerge, decide_merge
from frism_jax.jobs.merge.inputs import MergeInputs, open_inputs
from frism_jax.jobs.merge.settings import resolve_recipe
from frism_jax.jobs.merge.user_hooks import UserHooks
from frism_jax.jobs.search.benchmarks import Split
from frism_jax.merging.refusal import refuse
from frism_jax.models.model import Model
from frism_jax.recipes import MergeRecipe, make_recipe
from frism_jax.training.teacher import run_teacher

SplitPredictions = dict[str, list[Prediction]]
"""By suite, pooled over its benchmarks."""
_EVEN_IF_BAD = {"force": True}
"""A candidate is only scored. The winner, which is written, can still be refused."""


@dataclasses.dataclass(frozen=True)
class Trial:
    arm: str
    keys: dict[str, Any]
    scores: dict[str, dict[str, Any]]
    """Of each suite, on validation."""

    def accuracy(self, suite: str) -> float:
        return self.scores[suite]["accuracy"]

    def merit(self, floor: float) -> float:
        """Reasoning, at or above the floor on perception. Below it, the shortfall, which is negative."""
        short = self.accuracy("perception") - floor
        return self.accuracy("reasoning") if short >= -1e-9 else short


def best(trials: Sequence[Trial], floor: float) -> Trial:
    """Ties go to the better perception, and then to the earlier trial."""
    return max(
        trials, key=lambda trial: (trial.merit(floor), trial.accuracy("perception"), trial.accuracy("reasoning"))
    )


def on_front(trial: Trial, trials: Sequence[Trial]) -> bool:
    own, *others = ((t.accuracy("reasoning"), t.accuracy("perception")) for t in (trial, *trials))
    return not any(other != own and other[0] >= own[0] and other[1] >= own[1] for other in others)


def summarised(sat: SplitPredictions) -> dict[str, dict[str, Any]]:
    return {suite: metrics.summary(predictions) for suite, predictions in sat.items()}


class TrialRunner:
    """Holds the VLM, whose image features and compiled programs all candidates share."""

    def __init__(self, examiner: Evaluator, common: Mapping[str, Any], output: Output, guarded: set[str]) -> None:
        self._examiner, self._common, self._output, self._guarded = examiner, common, output, guarded

    def _open(self, keys: Mapping[str, Any]) -> tuple[MergeInputs, str]:
        """The inputs, and a key for all the settings and inputs that decide the merged weights."""
        settings = resolve_recipe(None, {**self._common, **keys}, (), quiet=True)
        inputs = open_inputs(settings, self._output, is_loaded=True)
        seen = inputs.trained | {key for e in (inputs.examples.all() if inputs.examples else ()) for key in e.keys}
        if shared := seen & self._guarded:
            fault = f"{len(shared)} test images are calibration images too, which flatters the merge. Remove them."
            refuse([fault], make_recipe(MergeRecipe, self._common).force)
            self._guarded -= shared
        models = [model.checkpoint.fingerprint for model in inputs.alignment.models]
        gates = inputs.saved_gates and inputs.saved_gates.checksum()
        recipe = inputs.pinned.run_key()
        return inputs, digest(recipe, models, inputs.fingerprints(), gates, self._examiner.model.fingerprint)

    def _make(self, inputs: MergeInputs, key: str) -> DecidedMerge:
        work, examiner = self._output.work / key, self._examiner
        return decide_merge(inputs, inputs.pinned, UserHooks(None, None), examiner.cache, work, examiner.model)

    def made(self, keys: Mapping[str, Any]) -> DecidedMerge:
        """Gates that were trained in this search are restored, not trained again."""
        return self._make(*self._open(keys))

    def drift(self, keys: Mapping[str, Any], examples: Sequence[Example]) -> stats.Estimate:
        """KL a token on the VLM's own answers."""
        examiner, merged = self._examiner, self.made({**keys, **_EVEN_IF_BAD}).merged
        prompts = encode_prompts(examiner.model, examiner.chat, examples, examiner.images, examiner.cache)
        items = run_teacher(
            examiner.model, prompts, MergeRecipe.max_new_tokens, examiner.chat.stop_tokens, examiner.cache
        )
        model = examiner.model.with_tensors(merged, merged.changed)
        return measure_kl(examiner.model, model, items, [example.group for example in examples], "Drift")

    def sit(self, keys: Mapping[str, Any] | None, split: Split, label: str) -> SplitPredictions:
        """The merge with these keys, or with None the VLM. It is made only if a reply is not in the cache."""
        other = None
        if keys is not None:
            inputs, key = self._open({**keys, **_EVEN_IF_BAD})
            self._output.check_disk_space(inputs.output_bytes(), inputs.gates_bytes())

            def load() -> Model:
                merged = self._make(inputs, key).merged
                return self._examiner.model.with_tensors(merged, merged.changed)

            other = digest(key, code_version()), functools.cache(load)
        return {
            suite: [prediction for paper in papers for prediction in self._examiner.sit(paper, label, other)]
            for suite, papers in split.items()
        }
