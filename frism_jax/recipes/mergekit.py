"""Translates a recipe in mergekit's format to our keys; docs/mergekit.md lists what is supported.

mergekit's `base_model` takes the place of the VLM, and of every donor's base. Its other models become the donors. The
method names here are mergekit's, and are passed on unchanged for the method registry to look up.
"""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from conversion.errors import InputError, suggestion
from conversion.source import same_model
from frism_jax import progress
from frism_jax.recipes.schedules import MATCH_ALL, Rule, Schedule, as_rules
from frism_jax.recipes.validation import convert
from frism_jax.recipes.values import NonNegativeInt, Scale

_Parameters = dict[str, Any]
"""The content of a `parameters` section."""


@dataclasses.dataclass(frozen=True)
class _MergekitMethod:
    """What a `merge_method` means in mergekit."""

    parameters: tuple[str, ...]
    """The parameters that it reads."""
    scale_parameter: str = "lambda"
    """The parameter that becomes our `scale`."""
    default_scale: float | None = 1.0
    """The value of that parameter if the recipe has none. None means that it is required."""
    is_relative_to_base: bool = True
    """Whether it needs a `base_model`. If not, one that is given is one more model, with a weight like the others."""


_SUM_PARAMETERS = ("weight", "lambda", "normalize", "int8_mask")
_SPARSE_PARAMETERS = (*_SUM_PARAMETERS, "density", "rescale")
_METHODS = {
    "linear": _MergekitMethod(("weight", "normalize"), is_relative_to_base=False),
    "slerp": _MergekitMethod(("t",), scale_parameter="t", default_scale=None),
    "model_stock": _MergekitMethod(()),
    "task_arithmetic": _MergekitMethod(_SUM_PARAMETERS),
    "ties": _MergekitMethod(_SPARSE_PARAMETERS),
    "dare_linear": _MergekitMethod(_SPARSE_PARAMETERS),
    "dare_ties": _MergekitMethod(_SPARSE_PARAMETERS),
    "della": _MergekitMethod((*_SPARSE_PARAMETERS, "epsilon")),
    "della_linear": _MergekitMethod((*_SPARSE_PARAMETERS, "epsilon")),
    "breadcrumbs": _MergekitMethod((*_SPARSE_PARAMETERS, "gamma")),
    "breadcrumbs_ties": _MergekitMethod((*_SPARSE_PARAMETERS, "gamma")),
}
_ALL_PARAMETERS = {name for method in _METHODS.values() for name in method.parameters}
_PER_MODEL_DEFAULTS = {"weight": None, "density": 1.0, "gamma": 0.01, "epsilon": 0.15}
"""The parameters that may be set per model, with mergekit's defaults. None means that it is required."""
_TOP_LEVEL_KEYS = ("merge_method", "base_model", "models", "slices", "parameters", "dtype", "out_dtype")
_TORCH_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


def is_mergekit(values: Mapping[str, Any]) -> bool:
    """Returns whether a recipe has a key that only mergekit's format has."""
    return any(key in values for key in ("merge_method", "models", "slices"))


def from_mergekit(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Returns our keys for a recipe in mergekit's format. `origin` names its file in error messages."""
    try:
        return _translate(values)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def _translate(values: Mapping[str, Any]) -> dict[str, Any]:
    recipe = _read_section(values, _TOP_LEVEL_KEYS, "the recipe")
    method_name = convert("merge_method", recipe.get("merge_method", ""), str).lower()
    if method_name not in _METHODS:
        raise InputError(f"The merge_method '{method_name}' is not supported. {suggestion(method_name, _METHODS)}")
    method = _METHODS[method_name]

    shared = _read_section(recipe.get("parameters", {}), _ALL_PARAMETERS, "parameters")
    models, depth = _read_models(recipe)
    unused = sorted(set(shared).union(*models.values()) - set(method.parameters))
    if unused:
        progress.warn(f"These parameters have no effect on {method_name}, in mergekit or here: {', '.join(unused)}.")
    shared = {name: value for name, value in shared.items() if name in method.parameters}

    if method.is_relative_to_base and "base_model" not in recipe:
        raise InputError(f"{method_name} needs a base_model.")
    base_model = _find_base_model(recipe, models)
    donors = _find_donors(models, base_model, method)

    keys: dict[str, Any] = {} if depth is None else {"depth": depth}
    keys |= {
        "method": method_name,
        "vlm": base_model,
        "donor": list(donors),
        "base": [base_model] * len(donors),
        "modules": ["all", "rest"],
    }
    for name, default in _PER_MODEL_DEFAULTS.items():
        if name in method.parameters:
            keys[name] = [
                _chain_schedules(name, donor, parameters.get(name), shared.get(name), default)
                for donor, parameters in donors.items()
            ]
    scale_name = method.scale_parameter
    keys["scale"] = _chain_schedules(scale_name, method_name, shared.get(scale_name), method.default_scale)
    return keys | _translate_switches(shared) | _translate_dtype(recipe)


def _read_section(section: Any, known_keys: Collection[str], place: str) -> dict[str, Any]:
    """Returns a mapping without its null entries, and refuses unknown keys. `place` names it in error messages."""
    if not isinstance(section, Mapping):
        raise InputError(f"{place} must hold lines of the form 'key: value'.")
    entries = {key: value for key, value in section.items() if value not in _YAML_NULLS}
    for key in entries:
        if key not in known_keys:
            raise InputError(f"The mergekit key '{key}' is not supported in {place}. {suggestion(key, known_keys)}")
    return entries


def _read_list(section: Mapping[str, Any], key: str) -> list[Any]:
    items = section.get(key)
    if not isinstance(items, list) or not items:
        raise InputError(f"'{key}' must be a list with at least one entry.")
    return items


def _read_models(recipe: Mapping[str, Any]) -> tuple[dict[str, _Parameters], int | None]:
    """Returns each model's parameters by its name, and the number of layers if the recipe has a slice that says it."""
    if ("models" in recipe) == ("slices" in recipe):
        raise InputError("Give 'models', or else one entry of 'slices'.")
    depth = None
    if "slices" in recipe:
        entries, depth = _read_slice(_read_list(recipe, "slices"))
    else:
        entries = [_read_section(entry, ("model", "parameters"), "models") for entry in _read_list(recipe, "models")]

    models: dict[str, _Parameters] = {}
    for entry in entries:
        name = convert("model", entry.get("model", ""), str)
        if not name or name in models:
            raise InputError("Each entry of 'models' needs a 'model', and another one than the others.")
        _refuse_model_plus_adapter(name)
        models[name] = _read_section(entry.get("parameters", {}), _PER_MODEL_DEFAULTS, f"the parameters of {name}")
    return models, depth


def _read_slice(slices: list[Any]) -> tuple[list[dict[str, Any]], int]:
    """Returns the sources of the only slice, and its number of layers. The merge checks that these are all layers."""
    sources = _read_list(_read_section(slices[0], ("sources",), "slices"), "sources")
    entries = [_read_section(source, ("model", "layer_range", "parameters"), "sources") for source in sources]
    ranges = [convert("layer_range", entry.get("layer_range", ()), tuple[NonNegativeInt, ...]) for entry in entries]
    layer_range = ranges[0]
    starts_at_first_layer = len(layer_range) == 2 and layer_range[0] == 0 and layer_range[1] > 0
    if len(slices) > 1 or len(set(ranges)) > 1 or not starts_at_first_layer:
        raise InputError("The mergekit key 'slices' is supported only as one slice of all the models' layers.")
    return entries, layer_range[1]


def _refuse_model_plus_adapter(name: str) -> None:
    if "+" in name and not Path(name).expanduser().is_dir():
        raise InputError(
            f"The form 'model+adapter' ({name}) is not supported. "
            "An adapter of the base_model may stand alone as a model."
        )


def _find_base_model(recipe: Mapping[str, Any], models: Collection[str]) -> str:
    """Returns the `base_model`, or else the first model. If it is among `models`, it is spelled as it is there."""
    base_model = convert("base_model", recipe.get("base_model", next(iter(models))), str)
    _refuse_model_plus_adapter(base_model)
    return next((name for name in models if same_model(name, base_model)), base_model)


def _find_donors(models: Mapping[str, _Parameters], base_model: str, method: _MergekitMethod) -> dict[str, _Parameters]:
    """Returns the models that contribute to the merge with a weight, and their parameters."""
    donors = dict(models)
    if not method.is_relative_to_base:
        donors.setdefault(base_model, {})
        return donors
    base_parameters = donors.pop(base_model, None)
    if base_parameters:
        progress.warn(f"The parameters of {base_model} have no effect, in mergekit or here: it is the base_model.")
    if not donors:
        raise InputError("There is no model but the base_model. Add one to 'models'.")
    return donors


def _chain_schedules(name: str, needed_by: str, *levels: Any) -> Schedule:
    """Returns one schedule for the parameter `name` from its raw values, most specific first. None is an unset one.

    As in mergekit, a tensor that no rule of one level matches takes its value from the next level.
    """
    rules: list[Rule] = []
    for level in levels:
        if level is not None:
            rules += as_rules(convert(name, level, Scale))
    if not rules:
        raise InputError(f"{needed_by} needs the parameter '{name}'.")
    return rules[0]["value"] if rules[0]["filter"] == MATCH_ALL else tuple(rules)


def _translate_switches(shared: _Parameters) -> dict[str, Any]:
    """Returns our `normalize` and `rescale`. None leaves each to the method, whose defaults are mergekit's."""
    keys: dict[str, Any] = {"normalize": None, "rescale": None}
    if "normalize" in shared:
        keys["normalize"] = convert("normalize", shared["normalize"], bool)
    if "rescale" in shared:
        keys["rescale"] = "l1" if convert("rescale", shared["rescale"], bool) else "off"
    if "int8_mask" in shared:
        convert("int8_mask", shared["int8_mask"], bool)  # It is only checked, since it changes no result.
    return keys


def _translate_dtype(recipe: Mapping[str, Any]) -> dict[str, str]:
    """Returns our `out_dtype`, from mergekit's `out_dtype` or else its `dtype`, or no key if it has neither."""
    dtype = convert("dtype", recipe.get("out_dtype", recipe.get("dtype")), str | None)
    if dtype is None:
        return {}
    dtype = dtype.removeprefix("torch.")
    return {"out_dtype": _TORCH_DTYPE_ALIASES.get(dtype, dtype)}
