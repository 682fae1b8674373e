"""From a recipe's keys to the checked stages of a training, and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from conversion.errors import InputError
from frism_jax import progress
from frism_jax.methods.recipe import merge_keys
from frism_jax.methods.training_methods import TRAINING_METHODS, load_training_method, stage_keys, train_recipe_class
from frism_jax.recipes import make_recipe
from frism_jax.recipes.training import TrainRecipe
from frism_jax.training.tuning import ADAMW_KEYS

_ALWAYS_SAVED_KEYS = frozenset({"as_adapter", "cache_tower", "fused_attention", "postfix", "profile"})
"""Every saved recipe has these rarely needed keys, and a recipe that was written by hand hardly has them all."""


def is_training(values: Mapping[str, Any]) -> bool:
    """Returns whether a recipe with these keys is one of `train`, and not of `merge`."""
    train_keys = {field.name for field in dataclasses.fields(train_recipe_class())}
    keys_of_train_alone = {"stages", *train_keys.difference(merge_keys())}
    if not keys_of_train_alone.isdisjoint(values):
        return True
    if str(values.get("method")).lower() in TRAINING_METHODS:
        return True
    return "vlm" in values and train_keys.issuperset(values)


@progress.without_repeats()
def read_stages(recipe: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[TrainRecipe]:
    """Returns each stage's full recipe. A stage's keys take precedence over the recipe's, and `overrides` over both."""
    if recipe.keys() >= _ALWAYS_SAVED_KEYS:  # One that was saved before the key existed must repeat its batches.
        recipe = {"batch_by_image": False, **recipe}
    stage_values = {**recipe, **overrides}.get("stages") or [{}]
    if not isinstance(stage_values, list | tuple) or not all(isinstance(values, Mapping) for values in stage_values):
        raise InputError("stages must be a list of keys, such as [{llm_tuning: frozen}, {llm_tuning: full}].")
    stages = []
    for values in stage_values:
        stage = make_recipe(train_recipe_class(), _merge_layers(recipe, values, overrides))
        _check_stage(stage)
        run_keys = [key for key in values if key not in stage_keys()]
        if run_keys:
            raise InputError(f"All stages share {run_keys[0]}. Move it to the top level.")
        stages.append(stage)
    if stages[0].as_adapter and all(stage.steps == 0 for stage in stages):
        raise InputError("With steps: 0 there is no LoRA to write. Raise steps, or drop as_adapter.")
    return stages


def _merge_layers(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of all layers, in which later ones take precedence. `epochs` cancels an earlier `steps`."""
    values: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer:
            values["steps"] = None
        values.update(layer)
    values.pop("stages", None)
    return values


def _check_stage(stage: TrainRecipe) -> None:
    """Refuses keys that cannot work together."""
    names_vlm = stage.vlm and not stage.vision_tower and not stage.llm
    names_parts = stage.vision_tower and stage.llm and not stage.vlm
    if not (names_vlm or names_parts):
        raise InputError("Name either a vlm, or both a vision_tower and an llm, or a recipe such as igvlm-smolvlm.")
    if stage.batch_size % stage.accumulate:
        raise InputError(
            f"batch_size {stage.batch_size} cannot be taken in {stage.accumulate} equal parts. Change one."
        )
    trains_image_pipeline = load_training_method(stage.method).trains_image_pipeline
    if not (trains_image_pipeline or stage.changes_prompt_states or stage.postfix):
        raise InputError("This would train nothing. Set llm_tuning, tower_tuning, train_projector, prefix or postfix.")
    for name in TRAINING_METHODS:
        load_training_method(name).check_recipe(stage, is_selected=name == stage.method)
    if stage.cache_tower and stage.tower_tuning != "frozen":
        raise InputError("The states of a tower that is tuned cannot be kept. Set cache_tower: false.")
    tunes_weights = stage.llm or stage.llm_tuning == "full" or stage.train_projector
    if stage.as_adapter and (trains_image_pipeline or tunes_weights or stage.prefix or stage.postfix):
        raise InputError("A PEFT adapter holds only LoRA on a finished model. Train nothing else, or drop as_adapter.")


def record_optimizer(stages: Sequence[TrainRecipe], is_given: bool) -> list[TrainRecipe]:
    """Returns the stages with `custom_functions` saying whether the user passed an optimizer.

    A recipe that was saved with one is refused without it, since it would not repeat its training.
    """
    if not is_given:
        if "optimizer" in stages[0].custom_functions:
            raise InputError(
                "This recipe was made with a custom optimizer, which a file cannot hold. Pass it again, as in "
                "frism_jax.train(recipe, optimizer=...). For AdamW, set custom_functions=[]."
            )
        return list(stages)
    unused_keys = [key for key in ADAMW_KEYS if any(key in stage.changed_keys() for stage in stages)]
    if unused_keys:
        progress.warn(f"These keys have no effect on your optimizer: {', '.join(unused_keys)}.")
    return [dataclasses.replace(stage, custom_functions=("optimizer",)) for stage in stages]


def as_recipe(stages: Sequence[TrainRecipe]) -> dict[str, Any]:
    """Returns keys from which `read_stages` gives `stages` back. Only those that differ stand under `stages`."""
    stage_values = [dataclasses.asdict(stage) for stage in stages]
    first = stage_values[0]
    if len(stages) == 1:
        return first
    differing_keys = [key for key in first if any(values[key] != first[key] for values in stage_values)]
    recipe = {key: value for key, value in first.items() if key not in differing_keys}
    recipe["stages"] = [{key: values[key] for key in differing_keys} for values in stage_values]
    return recipe
