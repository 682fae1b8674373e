"""Recipes: YAML, checked against frozen dataclasses."""

from frism_jax.recipes.files import parse_setting, read_recipe, shipped_recipes, to_yaml
from frism_jax.recipes.keys import (
    DemoRecipe,
    DeviceOptions,
    GenerateRecipe,
    ImageOptions,
    InspectRecipe,
    MergeRecipe,
    VerifyRecipe,
)
from frism_jax.recipes.values import make_recipe

__all__ = [
    "DemoRecipe",
    "DeviceOptions",
    "GenerateRecipe",
    "ImageOptions",
    "InspectRecipe",
    "MergeRecipe",
    "VerifyRecipe",
    "make_recipe",
    "parse_setting",
    "read_recipe",
    "shipped_recipes",
    "to_yaml",
]
