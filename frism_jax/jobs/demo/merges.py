"""The merges that the demo compares: FRISM in two variants, and task arithmetic as the baseline."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from conversion.checkpoint import Checkpoint
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.synthetic.arithmetic import problems
from frism_jax.jobs.demo.scoring import IMAGES, MAX_NEW_TOKENS
from frism_jax.jobs.merge import merge
from frism_jax.jobs.merge.examples import BUILT_IN
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.export import export_merge
from frism_jax.merging.streaming import StreamingMerger
from frism_jax.methods.recipe import tensor_update
from frism_jax.models.model import Model
from frism_jax.recipes import DemoRecipe

_PUBLISHED = "frism"
_WITH_DONOR_OBJECTIVE = "frism-donor-objective"
FRISM_LABELS = {_PUBLISHED: "FRISM as published", _WITH_DONOR_OBJECTIVE: "FRISM with the donor objective"}
"""The label of each variant, by the name of its folder in the demo's output."""


class Parents(NamedTuple):
    """The models that every merge of the demo is made from."""

    vlm: Checkpoint
    donor: Checkpoint
    base: Checkpoint

    @property
    def fingerprints(self) -> list[str]:
        """Identifies the three in cache keys."""
        return [checkpoint.fingerprint for checkpoint in self]


def frism_merges(parents: Parents, settings: DemoRecipe, cache: Cache) -> dict[str, Path]:
    """Returns the folder, in the cache, of each variant in `FRISM_LABELS`."""
    keys = dataclasses.asdict(IMAGES) | {
        "examples": settings.examples,
        "steps": settings.steps,
        "learning_rate": settings.learning_rate,
        "alpha": settings.alpha,
        "seed": settings.seed,
        "data": BUILT_IN,
        "held_out": 0.15,
        "max_new_tokens": MAX_NEW_TOKENS,
        "batch_size": 3,
        "scale": 1,
        "force": True,  # The demo scores each merge, good or bad.
    }
    donor_objective_keys = keys | {
        "alpha": settings.donor_alpha,
        "beta": settings.beta,
        "donor_max_new_tokens": MAX_NEW_TOKENS,
        "donor_pictured": 0,  # No sum is shown as an image in training.
    }
    donor_prompts = [problem.as_text().question for problem in problems("prompts", settings.examples)]
    return {
        _PUBLISHED: _cached_merge(_PUBLISHED, parents, keys, [], cache),
        _WITH_DONOR_OBJECTIVE: _cached_merge(
            _WITH_DONOR_OBJECTIVE, parents, donor_objective_keys, donor_prompts, cache
        ),
    }


def _cached_merge(
    variant: str, parents: Parents, keys: Mapping[str, Any], donor_prompts: Sequence[str], cache: Cache
) -> Path:
    """Runs `frism merge` into a folder of the cache unless that exists, and returns the folder."""
    path = cache.folder("demo-merge", keys, donor_prompts, *parents.fingerprints)
    if path.exists():
        return path
    inputs: dict[str, Any] = {role: checkpoint.source.pinned for role, checkpoint in parents._asdict().items()}
    if donor_prompts:  # They go in a file, so that the merge's saved recipe can be run again.
        prompts_file = path.with_suffix(".jsonl")
        prompts_file.parent.mkdir(parents=True, exist_ok=True)
        lines = [json.dumps({"question": question}) + "\n" for question in donor_prompts]
        prompts_file.write_text("".join(lines), encoding="utf-8")
        inputs["donor_prompts"] = prompts_file
    progress.log.info("Merging: %s.", FRISM_LABELS[variant])
    merge(out=path, cache_dir=cache.root, **keys, **inputs)
    return path


def task_arithmetic(vlm: Model, parents: Parents, scale: float) -> Model:
    """Returns `vlm` plus `scale` times the donor's delta, rounded as `frism merge` would write it."""
    alignment = Alignment(parents.vlm, [(parents.donor, parents.base)])
    update = tensor_update(alignment, method="task_arithmetic")
    merged = export_merge(StreamingMerger(alignment, update), scale)
    return vlm.with_tensors(merged, merged.changed)
