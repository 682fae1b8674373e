"""A model on its way through the stages. What has been trained is kept in float32, and rounded once, at the end."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from conversion.names import Tree
from conversion.output import LOGS
from frism_jax.cache import Cache, digest
from frism_jax.methods.lsc import contrastive
from frism_jax.models.model import Model, overlay
from frism_jax.models.soft_prompt import SoftPrompt
from frism_jax.nn.gated_svd import GatedDelta
from frism_jax.parallel.sharding import shard, to_host
from frism_jax.recipes import TrainRecipe
from frism_jax.recipes.training import DRILL_KEYS
from frism_jax.training import lora, tuning
from frism_jax.training.batches import split_into_microbatches
from frism_jax.training.loop import train
from frism_jax.training.stage_loader import StageLoader


def _deciding(stage: TrainRecipe) -> dict[str, Any]:
    """The keys that name a run's state. Those that older states' names lack are left out while they are off."""
    keys = dataclasses.asdict(dataclasses.replace(stage, mesh=None, accumulate=1, profile=False, cache_tower=False))
    return {name: value for name, value in keys.items() if value or name not in (*DRILL_KEYS, "hold")}


class StagedTrainer:
    def __init__(self, model: Model, steering: Tree | None, fingerprint: str) -> None:
        self.model, self._steering, self._run = model, steering, fingerprint
        self.changed: dict[str, jax.Array] = {}
        """By path in the model's parameters."""
        self.loras: list[dict[str, GatedDelta]] = []
        """What each stage's LoRA added, by path."""

    def _exact(self) -> Tree:
        return overlay(self.model.params, traverse_util.unflatten_dict(self.changed, sep="/"))

    def learn(
        self, number: int, stage: TrainRecipe, course: StageLoader | None, cache: Cache, work: Path
    ) -> dict[str, Any]:
        """Runs one stage, or restores it. Returns its facts and its `history`."""
        if not course:
            return {"examples": 0, "steps": 0, "trained_parameters": 0, "loss": None, "history": []}
        model = self.model
        if stage.cache_tower and course.largest.views:
            course.store_tower(model, cache)
        self._run = digest(self._run, _deciding(stage), course.fingerprint())
        key = jax.random.fold_in(jax.random.key(stage.seed), number)
        trained, history = train(
            tuning.make_objective(model.module, stage, contrastive.combined_loss(stage)),
            tuning.init_trainable(self._exact(), self._steering, model.soft, stage, key),
            (model.params, model.guide),
            course.batch_at,
            optimizer=tuning.make_optimizer(stage, course.steps),
            steps=course.steps,
            mesh=model.mesh,
            state_folder=work / f"state-{self._run}",
            label=f"Stage {number}",
            split=split_into_microbatches(stage.accumulate),
            log_folder=work / LOGS / f"stage-{number}",
            profile=stage.profile,
        )
        self._keep(trained, stage)
        last = history[-max(1, len(history) // 10) :]
        return {
            "examples": len(course.rows),
            "steps": course.steps,
            "trained_parameters": sum(leaf.size for leaf in jax.tree.leaves(trained)),
            "loss": float(np.mean([step["loss"] for step in last])),
            "history": history,
        }

    def _keep(self, trained: Tree, stage: TrainRecipe) -> None:
        model, new = self.model, trained["weights"]
        if "lora" in trained:
            deltas = lora.deltas(trained["lora"], stage)
            new = new | shard(lora.folded(self._exact(), deltas, deltas, jax.lax.Precision.HIGHEST), model.mesh)
            self.loras.append(traverse_util.flatten_dict(deltas, sep="/"))
        self.changed |= traverse_util.flatten_dict(new, sep="/")
        self._steering = trained.get("steering", self._steering)
        guide = model.guide and model.guide.replace(params=tuning.cast(self._steering or {}, model.dtype))
        soft = model.soft and SoftPrompt.of(to_host(trained["soft"]), stage.prefix)
        self.model = model.replace(params=overlay(model.params, tuning.cast(new, model.dtype)), guide=guide, soft=soft)

    def finished(self) -> Model:
        """For writing: with all that was trained on the host, unrounded."""
        model, changed = self.model, traverse_util.unflatten_dict(to_host(self.changed), sep="/")
        guide = model.guide and model.guide.replace(params=to_host(self._steering))
        return model.replace(params=overlay(model.params, changed), guide=guide)
