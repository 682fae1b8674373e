"""Opens the demo's VLM, its donor of expressions and its questions, and the calibration data of `frism merge`."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from conversion.checkpoint import Checkpoint
from conversion.output import Output
from conversion.source import locate
from frism_jax.cache import Cache, digest
from frism_jax.data.problems.problem import Split
from frism_jax.evaluate.runner import BenchmarkData
from frism_jax.jobs.demo.donor import make_donor
from frism_jax.jobs.demo.scoring import EVAL_SETTINGS, Scorer, in_images
from frism_jax.jobs.demo.skills import held_out_problems
from frism_jax.jobs.measurement import Candidate
from frism_jax.jobs.merge.context import prepare_context
from frism_jax.jobs.merge.inputs import open_inputs
from frism_jax.jobs.merge.probing import KLProbe
from frism_jax.jobs.merge.settings import resolve_recipe
from frism_jax.jobs.runnable import RunnableModel
from frism_jax.methods.base import FittedMerge, MergeContext, MergeMethod
from frism_jax.methods.hooks import UserHooks
from frism_jax.methods.recipe import MergeRecipe
from frism_jax.models.placement import prefer_mixed
from frism_jax.recipes import DemoRecipe
from frism_jax.recipes.keys import DemoSkill

KL_BUDGET = 0.05
_DEMO = DemoRecipe()
_SKILL: DemoSkill = "expressions"


class Pair(NamedTuple):
    """The VLM and one donor, opened and calibrated once for all merges of them."""

    donor: Checkpoint
    recipe: MergeRecipe
    context: MergeContext
    open_probe: Callable[[FittedMerge], KLProbe]

    def method(self, **keys: Any) -> tuple[MergeMethod, MergeContext]:
        """Returns the method that these recipe keys describe, and its context. The calibration data stays the same."""
        models = {"vlm": self.recipe.vlm, "donor": self.recipe.donor, "base": self.recipe.base}
        recipe = resolve_recipe(None, models | keys, hook_names=[])
        run_key = recipe.run_key()
        work_folder = self.context.work_folder / digest(run_key)
        work_folder.mkdir(parents=True, exist_ok=True)
        context = dataclasses.replace(
            self.context, options=recipe.merge_options, run_key=run_key, work_folder=work_folder
        )
        return recipe.merge_method, context


def _problems(split: Split) -> BenchmarkData:
    count = _DEMO.items if split == "test" else _DEMO.validation_items
    return in_images(held_out_problems(_SKILL, split, count))


class Study:
    """What all experiments share. The donor, the images' features and the replies are cached as the demo's are."""

    def __init__(self, work: Path) -> None:
        self.work = work
        self.cache = Cache()
        candidate = Candidate(RunnableModel(locate(_DEMO.vlm).pinned), prefer_mixed(EVAL_SETTINGS))
        self.scorer = Scorer(candidate.evaluator(self.cache), _DEMO.perception_questions)
        self.vlm = self.scorer.evaluator.model
        self.base = Checkpoint(locate(_DEMO.base))
        donor_folder = make_donor(self.base, _SKILL, _DEMO.donor_steps, _DEMO.seed, self.cache, self.vlm.precision)
        self.donor = Checkpoint(locate(donor_folder))
        self.problems = functools.cache(_problems)

    def perception(self, split: Split) -> BenchmarkData:
        """Returns the demo's perception questions. The two splits share no image."""
        return self.scorer.perception if split == "test" else self.scorer.validation_perception

    @functools.cached_property
    def plain_pair(self) -> Pair:
        """The VLM with the demo's donor."""
        return self.pair(self.donor)

    def pair(self, donor: Checkpoint) -> Pair:
        """Prepares the merges of a donor, as `frism merge --set objective=paper` does."""
        checkpoints = {"vlm": self.vlm.checkpoint, "donor": donor, "base": self.base}
        keys: dict[str, Any] = {role: checkpoint.source.pinned for role, checkpoint in checkpoints.items()}
        keys |= {"objective": "paper", "kl_budget": KL_BUDGET, "data": "builtin", "split_images": False}
        recipe = resolve_recipe(None, keys, hook_names=[])
        inputs = open_inputs(recipe, Output(self.work / "unwritten"), is_loaded=True)
        return Pair(donor, recipe, *prepare_context(inputs, recipe, UserHooks(), self.cache, self.work, self.vlm))
