"""Reads benchmarks in any of the forms in which users name them.

A benchmark may be given as a data file or Hub id, as a recipe's name or file, as a mapping of its keys, or as a list of
any of these. A recipe or a mapping may name further benchmarks under the key `benchmark`, which makes it a suite. Its
other keys then hold for each of those.
"""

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
"""The subfolder of `configs/` that holds the shipped benchmarks."""
BENCHMARK_KEYS = frozenset(field.name for field in dataclasses.fields(Benchmark))

_DATA_LAYOUT_KEYS = ("data_config", "data_split", "fields")
_MAX_NESTING = 8
"""Recipes that nest deeper than this are taken to name one another in a circle."""


def read_benchmarks(named: Any, overrides: Mapping[str, Any]) -> list[Benchmark]:
    """Returns the benchmarks that `named` stands for, with the keys in `overrides` set in each.

    A benchmark without a name is named after its data file. The names must all differ.
    """
    benchmarks = [make_recipe(Benchmark, _override(keys, overrides)) for keys in _expand(named, _MAX_NESTING)]
    if len(benchmarks) > 1 and "data" in overrides:
        raise InputError(f"One --data cannot serve {len(benchmarks)} benchmarks. Name one, or list them in a recipe.")
    benchmarks = [_with_name(benchmark) for benchmark in benchmarks]
    names = [benchmark.name for benchmark in benchmarks]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two benchmarks are called '{name}'. Give one another name.")
    return benchmarks


def _with_name(benchmark: Benchmark) -> Benchmark:
    """Returns the benchmark, named after its data if it has no name. It refuses one without data."""
    if not benchmark.data:
        raise InputError("A benchmark has no data. Pass --data, or set data in its recipe.")
    return benchmark if benchmark.name else dataclasses.replace(benchmark, name=Path(benchmark.data).stem)


def _override(keys: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `keys` with `overrides` applied.

    If the data is replaced, say by VLMEvalKit's file of the same benchmark, the old data's layout is dropped with it.
    """
    if "data" in keys and "data" in overrides:
        keys = {key: value for key, value in keys.items() if key not in _DATA_LAYOUT_KEYS}
    return {**keys, **overrides}


def _expand(named: Any, levels_left: int) -> list[dict[str, Any]]:
    """Returns the unchecked keys of each benchmark that `named` stands for."""
    if not levels_left:
        raise InputError("The benchmarks' recipes name one another in a circle. Break it.")
    if isinstance(named, list | tuple):
        return [keys for item in named for keys in _expand(item, levels_left)]
    if isinstance(named, Mapping):
        if "benchmark" not in named:
            return [dict(named)]
        suite_keys = {key: value for key, value in named.items() if key != "benchmark"}
        return [_override(keys, suite_keys) for keys in _expand(named["benchmark"], levels_left - 1)]
    name = os.fspath(named) if isinstance(named, os.PathLike) else str(named)
    if _names_data(name):
        return [{"data": name}]
    return _expand(read_recipe(name, BENCHMARK_FOLDER), levels_left - 1)


def _names_data(name: str) -> bool:
    """Returns whether `name` is a data file, a folder or a Hub id, and not a recipe."""
    path = Path(name)
    looks_like_path = "/" in name or path.suffix != "" or path.exists()
    return looks_like_path and path.suffix not in (".yaml", ".yml") and name not in shipped_recipes(BENCHMARK_FOLDER)
