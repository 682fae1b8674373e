"""Takes a model through the stages of a training.

Trained weights stay in float32 from stage to stage, beside a copy in the model's dtype. So they are rounded only once,
when they are written.
"""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import traverse_util

from conversion.names import Tree
from frism_jax.models.model import Model, overlay
from frism_jax.models.soft_prompt import SoftPrompt
from frism_jax.nn.gated_svd import GatedDelta
from frism_jax.parallel.sharding import shard, to_host
from frism_jax.recipes.training import TrainRecipe
from frism_jax.training import loop, lora, tuning
from frism_jax.training.batches import split_into_microbatches
from frism_jax.training.hooks import OnStep
from frism_jax.training.image_pipeline import ImagePipeline
from frism_jax.training.method import TrainingMethod
from frism_jax.training.stage_loader import StageLoader
from frism_jax.training.state import History


class StageResult(NamedTuple):
    """What one stage did. The default is a stage with no steps."""

    examples: int = 0
    trained_parameters: int = 0
    history: History = []  # noqa: RUF012

    def summary(self) -> dict[str, Any]:
        """Returns the stage's entry in the result. Its `loss` is the mean over the last tenth of the steps."""
        last_steps = self.history[-max(1, len(self.history) // 10) :]
        return {
            "examples": self.examples,
            "steps": len(self.history),
            "trained_parameters": self.trained_parameters,
            "loss": float(np.mean([step["loss"] for step in last_steps])) if last_steps else None,
        }


class StagedTrainer:
    """Holds a model, and trains it one stage at a time.

    Args:
        adapter_params: The parameters of the pipeline's adapter in float32, if it has one.
        optimizer: The user's optimizer, in place of the recipe's AdamW. Each stage starts it afresh.
        on_step: The user's callback. Its metrics also hold the number of the `stage`.

    Attributes:
        model: The model after the stages so far, in the dtype in which it computes.
        trained_weights: The model's leaves that have changed, in float32, by their path in its parameters.
        lora_deltas: For each stage with a LoRA, the delta that it added at each such path.
    """

    def __init__(
        self,
        model: Model,
        adapter_params: Tree | None,
        method: TrainingMethod,
        pipeline: ImagePipeline,
        optimizer: optax.GradientTransformation | None = None,
        on_step: OnStep | None = None,
    ) -> None:
        self.model = model
        self.trained_weights: dict[str, jax.Array] = {}
        self.lora_deltas: list[dict[str, GatedDelta]] = []
        self._adapter_params = adapter_params
        self._method = method
        self._pipeline = pipeline
        self._optimizer = optimizer
        self._on_step = on_step

    def run_stage(
        self, number: int, stage: TrainRecipe, loader: StageLoader, state_folder: Path, log_folder: Path
    ) -> StageResult:
        """Trains one stage, resuming from any checkpoint in `state_folder`. Stages are numbered from 1."""
        model = self.model
        rng = jax.random.fold_in(jax.random.key(stage.seed), number)
        adapter_params = self._adapter_params if self._method.trains_image_pipeline else None
        adapter_rates = self._pipeline.learning_rates(stage)
        trained, history = loop.train(
            tuning.make_objective(model.module, stage, self._pipeline, self._method.loss(stage)),
            tuning.init_trainable(self._unrounded_params(), adapter_params, model.soft, stage, rng),
            (model.params, self._pipeline.adapter_of(model)),
            loader.batch_at,
            optimizer=self._optimizer or tuning.make_optimizer(stage, loader.steps, adapter_rates),
            steps=loader.steps,
            mesh=model.mesh,
            state_folder=state_folder,
            label=f"Stage {number}",
            split=split_into_microbatches(stage.accumulate),
            log_folder=log_folder,
            profile=stage.profile,
            on_step=self._on_step_of_stage(number),
        )
        self._update_model(trained, stage)
        return StageResult(len(loader.rows), sum(leaf.size for leaf in jax.tree.leaves(trained)), history)

    def _on_step_of_stage(self, number: int) -> OnStep | None:
        on_step = self._on_step
        if on_step is None:
            return None
        return lambda step, metrics: on_step(step, metrics | {"stage": number})

    def _unrounded_params(self) -> Tree:
        return overlay(self.model.params, traverse_util.unflatten_dict(self.trained_weights, sep="/"))

    def _update_model(self, trained: Tree, stage: TrainRecipe) -> None:
        """Puts a stage's trained parameters into the model, with its LoRA merged into the kernels."""
        model = self.model
        new_weights = trained[tuning.WEIGHTS]
        if tuning.LORA in trained:
            deltas = lora.as_deltas(trained[tuning.LORA], stage)
            kernels = lora.merged_kernels(self._unrounded_params(), deltas, deltas.keys(), jax.lax.Precision.HIGHEST)
            new_weights = new_weights | shard(kernels, model.mesh)
            self.lora_deltas.append(traverse_util.flatten_dict(deltas, sep="/"))
        self.trained_weights |= traverse_util.flatten_dict(new_weights, sep="/")
        model = model.replace(params=overlay(model.params, tuning.cast(new_weights, model.dtype)))
        if tuning.ADAPTER in trained:
            self._adapter_params = trained[tuning.ADAPTER]
            model = self._pipeline.with_adapter_params(model, tuning.cast(trained[tuning.ADAPTER], model.dtype))
        if tuning.SOFT_PROMPT in trained:
            model = model.replace(soft=SoftPrompt.from_vectors(to_host(trained[tuning.SOFT_PROMPT]), stage.prefix))
        self.model = model

    def model_to_write(self) -> Model:
        """Returns the model with its trained parameters in float32. Its weights stay sharded over the mesh."""
        model = self.model.replace(params=self._unrounded_params())
        return self._pipeline.with_adapter_params(model, to_host(self._adapter_params))
