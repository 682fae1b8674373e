"""Reads recipes, which are YAML files or keyword arguments, and checks them against frozen dataclasses."""

from frism_jax.recipes.files import parse_setting, read_recipe, shipped_recipes, to_yaml
from frism_jax.recipes.keys import (
    Benchmark,
    DemoRecipe,
    DeviceOptions,
    DiagnoseRecipe,
    EpisodeOptions,
    EvalRecipe,
    GenerateRecipe,
    ImageOptions,
    InspectRecipe,
    SearchRecipe,
    VerifyRecipe,
)
from frism_jax.recipes.merging import CalibrationOptions, MergeOptions
from frism_jax.recipes.training import TrainRecipe
from frism_jax.recipes.values import make_recipe

__all__ = [
    "Benchmark",
    "CalibrationOptions",
    "DemoRecipe",
    "DeviceOptions",
    "DiagnoseRecipe",
    "EpisodeOptions",
    "EvalRecipe",
    "GenerateRecipe",
    "ImageOptions",
    "InspectRecipe",
    "MergeOptions",
    "SearchRecipe",
    "TrainRecipe",
    "VerifyRecipe",
    "make_recipe",
    "parse_setting",
    "read_recipe",
    "shipped_recipes",
    "to_yaml",
]
