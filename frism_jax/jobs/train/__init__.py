"""`frism train` trains a model, in one stage or several, by one of the methods in `methods.training_methods`."""

import dataclasses
from typing import Any

import optax

from conversion import hosts
from conversion.errors import InputError
from conversion.output import WORK_LOG_FOLDER, Output
from frism_jax.data.example import Example, image_paths
from frism_jax.jobs.preamble import PathLike, existing_paths, start_job
from frism_jax.jobs.train.initial_model import InitialModel
from frism_jax.jobs.train.output import write_documents, write_model
from frism_jax.jobs.train.run_keys import StateFolders
from frism_jax.jobs.train.settings import read_stages, record_optimizer
from frism_jax.jobs.train.staged_trainer import StagedTrainer, StageResult
from frism_jax.merging.export import stored_bytes
from frism_jax.methods.training_methods import load_training_method
from frism_jax.recipes import read_recipe
from frism_jax.recipes.training import TrainRecipe
from frism_jax.training.hooks import OnStep, check_training_hooks, fingerprint_functions
from frism_jax.training.method import TrainingMethod
from frism_jax.training.sampling import has_ungrouped_state
from frism_jax.training.stage_loader import StageLoader


def train(
    recipe: PathLike | None = None,
    *,
    out: PathLike,
    overwrite: bool = False,
    cache_dir: PathLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    on_step: OnStep | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Writes the trained model and a report to `out`, and returns what `frism train --json` prints.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        optimizer: An Optax transformation to use in place of AdamW. Each stage starts it afresh.
        on_step: Called after each step with its number in the stage, counted from 1, and its metrics. Those also hold
            the number of the `stage`.
        **keys: These override the recipe's keys, in every stage. docs/recipes.md lists them.
    """
    with start_job() as job:
        # All that can be checked without reading the weights is checked first.
        check_training_hooks(optimizer, on_step)
        keys = job.name_inputs(keys)
        recipe_keys = hosts.run_on_all(lambda: read_recipe(recipe))
        stages = job.resolve(lambda: record_optimizer(read_stages(recipe_keys, keys), optimizer is not None))
        settings = stages[0]  # The keys that hold for the whole run are the same in every stage.
        method = load_training_method(settings.method)
        cache = job.open_cache(cache_dir)
        if settings.caches_images:
            cache.check_shared()
        output = job.open_output(out, overwrite, recipe=recipe)
        given_keys = {*recipe_keys, *keys}
        if "batch_by_image" not in given_keys and has_ungrouped_state(output.work):
            # The interrupted run goes on with the batches that it began with.
            stages = [dataclasses.replace(stage, batch_by_image=False) for stage in stages]
        initial = InitialModel(stages, given_keys)
        output.protect([source.weights_folder for source in initial.sources.values()])

        examples_by_stage = [_read_examples(method, stage, output) for stage in stages]
        unloaded = initial.open_unloaded()
        loaders = [
            StageLoader(unloaded, initial.chat, examples, stage, method.batching(stage), initial.pipeline)
            if examples
            else None
            for stage, examples in zip(stages, examples_by_stage, strict=True)
        ]
        all_examples = [example for examples in examples_by_stage for example in examples]
        unloaded.image_encoder.check_examples(all_examples)
        method.check_examples(all_examples)

        with output.writing(0 if settings.as_adapter else stored_bytes(unloaded.checkpoint, settings.out_dtype)):
            fingerprint = initial.fingerprint(unloaded)
            optimizer_fingerprint = None if optimizer is None else fingerprint_functions([optimizer], "optimizer")
            state_folders = StateFolders(output.work, fingerprint, optimizer_fingerprint)
            trainer = StagedTrainer(*initial.load(unloaded, all_examples), method, initial.pipeline, optimizer, on_step)
            stage_results = []
            for number, (stage, loader) in enumerate(zip(stages, loaders, strict=True), 1):
                if loader is None:
                    stage_results.append(StageResult())
                    continue
                if stage.caches_images and loader.largest.views:
                    loader.cache_frozen_encoders(trainer.model, cache)
                state_folder = state_folders.for_next_stage(stage, loader)
                log_folder = output.work / WORK_LOG_FOLDER / f"stage-{number}"
                stage_results.append(trainer.run_stage(number, stage, loader, state_folder, log_folder))

            write_model(output, trainer, settings)
            private_sections = initial.pipeline.private_report_sections(trainer.model, initial.chat, all_examples)
            result: dict[str, Any] = {
                **output.locations,
                "method": settings.method,
                "stages": [stage_result.summary() for stage_result in stage_results],
                "warnings": job.warnings,
                "seconds": job.seconds,
            }
            if hosts.is_leader():
                histories = [stage_result.history for stage_result in stage_results]
                recorded = [dataclasses.replace(stage, **initial.pipeline.keys_in_force()) for stage in stages]
                write_documents(output, recorded, initial.sources, fingerprint, result, histories, private_sections)
    return result


def _read_examples(method: TrainingMethod, stage: TrainRecipe, output: Output) -> list[Example]:
    """Returns the stage's examples, and refuses an output that would replace their files."""
    if stage.steps == 0:
        return []
    if not stage.data:
        raise InputError("There is no data to train on. Pass --data, or set data in each stage.")
    examples = method.read_examples(stage)
    output.protect([*existing_paths([stage.data]), *image_paths(examples)])
    return examples
