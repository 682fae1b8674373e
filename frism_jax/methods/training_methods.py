"""The registry of the methods of `frism train`.

To add one, subclass `training.method.TrainingMethod`, and add an entry to `TRAINING_METHODS`. Entries name their
classes as text, so that reading a recipe's keys imports no JAX.
"""

import dataclasses
import functools
import pkgutil
from typing import TYPE_CHECKING, Literal, NamedTuple

from frism_jax.recipes.training import StageOptions, TrainRecipe

if TYPE_CHECKING:
    from frism_jax.training.method import TrainingMethod


class TrainingMethodEntry(NamedTuple):
    """Where a method's classes are, each as `module:Class` within this package.

    Attributes:
        implementation: Its `TrainingMethod`.
        run_options: Frozen dataclasses whose fields are its recipe keys that hold for the whole run.
        stage_options: Frozen dataclasses whose fields are its recipe keys that may differ from stage to stage.
    """

    implementation: str
    run_options: tuple[str, ...] = ()
    stage_options: tuple[str, ...] = ()


TRAINING_METHODS = {
    "igvlm": TrainingMethodEntry(
        "igvlm.training:IGVLMTraining",
        run_options=("igvlm.options:IGVLMOptions", "igvlm.options:IGVLMSources"),
        stage_options=("igvlm.options:IGVLMStageOptions",),
    ),
    "finetune": TrainingMethodEntry("finetune:FineTuning"),
    "lsc": TrainingMethodEntry("lsc.training:LSCTraining", stage_options=("lsc.options:LSCOptions",)),
}
DEFAULT_TRAINING_METHOD = "igvlm"


def _import_class(location: str) -> type:
    return pkgutil.resolve_name(f"{__package__}.{location}")


def load_training_method(name: str) -> "TrainingMethod":
    """Imports the method that is registered under `name`, and returns an instance of it."""
    return _import_class(TRAINING_METHODS[name].implementation)()


@functools.cache
def train_recipe_class() -> type[TrainRecipe]:
    """Returns the subclass of `TrainRecipe` that also has every method's keys, so that a user's recipe is flat."""
    locations = [
        location for entry in TRAINING_METHODS.values() for location in (*entry.run_options, *entry.stage_options)
    ]
    method_field = ("method", Literal[tuple(TRAINING_METHODS)], dataclasses.field(default=DEFAULT_TRAINING_METHOD))
    bases = (*map(_import_class, locations), TrainRecipe)
    return dataclasses.make_dataclass("FlatTrainRecipe", [method_field], bases=bases, frozen=True, kw_only=True)


def stage_keys() -> set[str]:
    """Returns the keys, of all methods, that may differ from stage to stage."""
    locations = [location for entry in TRAINING_METHODS.values() for location in entry.stage_options]
    option_classes = [StageOptions, *map(_import_class, locations)]
    return {field.name for option_class in option_classes for field in dataclasses.fields(option_class)}
