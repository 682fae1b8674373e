"""Recipes as YAML text: files, shipped recipes and `--set`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from conversion.errors import InputError, suggestion
from conversion.files import check_nesting, read_text, too_deep
from conversion.private import restore_paths
from conversion.record import RECIPE_FILE
from conversion.storage import as_path
from frism_jax.recipes.mergekit import from_mergekit, is_mergekit

_LARGEST, _MOST_ENTRIES, _MOST_KEYS = 250_000, 100_000, 200
_VERSION_1_FUNCTION = re.compile(r"^# A custom (gate|loss|method) was used, which this file cannot hold", re.MULTILINE)
"""A recipe that was saved in format 1 has such comments in place of the key `custom_functions`."""


def read_recipe(recipe: str | os.PathLike[str] | None, shelf: str = "") -> dict[str, Any]:
    """The keys of a file or of a shipped recipe, not yet checked. mergekit's keys are translated to ours."""
    if recipe is None:
        return {}
    path = as_path(recipe)
    if not path.is_file():
        shipped = shipped_recipes(shelf)
        if (name := os.fspath(recipe).removesuffix(".yaml")) not in shipped:
            raise InputError(f"'{recipe}' is neither a file nor a shipped recipe. {suggestion(name, shipped)}")
        path = shipped[name]
    text = read_text(path, _LARGEST)
    values = _parse(text, str(path)) or {}
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form 'key: value'.")
    if is_mergekit(values):
        return from_mergekit(values, str(path))
    if used := _VERSION_1_FUNCTION.findall(text):
        values.setdefault("custom_functions", used)
    is_saved = path.resolve().as_posix().endswith(f"/{RECIPE_FILE}")
    return restore_paths(values, path.resolve().parent.parent) if is_saved else values


def shipped_recipes(shelf: str = "") -> dict[str, Path]:
    """Those for merges, or those in the folder `shelf` beside them."""
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in (folder / shelf).glob("*.yaml")}


def parse_setting(setting: str) -> tuple[str, Any]:
    """The key and value of `--set key=value`."""
    key, equals, value = (part.strip() for part in setting.partition("="))
    if not equals or not key:
        raise InputError(f"--set takes key=value, not '{setting}'.")
    return key, _parse(value, f"--set {key}") if value.startswith(("[", "{")) else value


def to_yaml(recipe: Mapping[str, Any]) -> str:
    plain = json.loads(json.dumps(recipe))  # Or values that are shared would become aliases.
    return yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)


class _Loader(yaml.BaseLoader):
    """Leaves every scalar as text for its key's type to convert, so that `1e-4` is a number and `007` a name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        own = super().construct_mapping(node, deep)
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise yaml.MarkedYAMLError(problem="'<<' takes a mapping, or its alias", problem_mark=node.start_mark)
            if (size := len(own) + len(other)) > _MOST_KEYS:
                raise yaml.MarkedYAMLError(problem=f"'<<' joins {size} keys", problem_mark=node.start_mark)
            own = other | own
        return own


def _parse(text: str, where: str) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}. Correct the YAML.") from error
    except RecursionError as error:
        raise too_deep(where) from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The last two come of escapes that name no character.
        raise InputError(f"{where} is not readable YAML. Save it as plain UTF-8 text.") from error
    check_nesting(value, where, _MOST_ENTRIES)
    return value
