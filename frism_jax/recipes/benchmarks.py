"""Benchmarks as users name them: a data file, a shipped or own recipe, a suite of those, or keys."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conversion.errors import InputError
from frism_jax.recipes.files import read_recipe, shipped_recipes
from frism_jax.recipes.keys import Benchmark
from frism_jax.recipes.values import make_recipe

BENCHMARK_FOLDER = "eval"
BENCHMARK_KEYS = frozenset(field.name for field in dataclasses.fields(Benchmark))
_DEEPEST = 8


def read_benchmarks(named: Any, overrides: Mapping[str, Any]) -> list[Benchmark]:
    """`overrides` hold for each of them. Each gets a name of its own."""
    found = [make_recipe(Benchmark, _overridden(keys, overrides)) for keys in _expand(named, _DEEPEST)]
    if len(found) > 1 and "data" in overrides:
        raise InputError(f"One --data cannot serve {len(found)} benchmarks. Name one, or list them in a recipe.")
    if not all(benchmark.data for benchmark in found):
        raise InputError("A benchmark has no data. Pass --data, or set data in its recipe.")
    found = [dataclasses.replace(own, name=own.name or Path(own.data or "").stem) for own in found]
    names = [own.name for own in found]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two benchmarks are called '{twice[0]}'. Give one another name.")
    return found


def _overridden(keys: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Other data, such as VLMEvalKit's file of the same benchmark, has its own columns and no configuration."""
    of_the_source = ("data_config", "data_split", "fields") if "data" in keys and "data" in overrides else ()
    return {key: value for key, value in keys.items() if key not in of_the_source} | dict(overrides)


def _expand(named: Any, depth: int) -> list[dict[str, Any]]:
    if not depth:
        raise InputError("The benchmarks' recipes name one another in a circle. Break it.")
    if isinstance(named, list | tuple):
        return [keys for item in named for keys in _expand(item, depth)]
    if isinstance(named, Mapping):
        own = {key: value for key, value in named.items() if key != "benchmark"}
        if "benchmark" not in named:
            return [own]
        return [_overridden(keys, own) for keys in _expand(named["benchmark"], depth - 1)]
    name = os.fspath(named) if isinstance(named, os.PathLike) else str(named)
    is_data = "/" in name or Path(name).suffix or Path(name).exists()
    if is_data and Path(name).suffix not in (".yaml", ".yml") and name not in shipped_recipes(BENCHMARK_FOLDER):
        return [{"data": name}]
    return _expand(read_recipe(name, BENCHMARK_FOLDER), depth - 1)
