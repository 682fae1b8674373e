"""Translates a recipe in mergekit's format to our keys. Its base model takes the VLM's place."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from conversion.errors import InputError, suggestion
from conversion.source import same_model
from frism_jax import progress
from frism_jax.recipes.schedules import Schedule, as_rules
from frism_jax.recipes.values import NonNegativeInt, Scale, convert

_TOP = ("merge_method", "base_model", "models", "slices", "parameters", "dtype", "out_dtype")
_BY_MODEL = {"weight": None, "density": 1.0, "gamma": 0.01, "epsilon": 0.15}
"""The parameters that a model may set for itself, with mergekit's defaults."""
_SUMS = ("weight", "lambda", "normalize", "int8_mask")
_SPARSE = (*_SUMS, "density", "rescale")
_PARAMETERS = {
    "linear": ("weight", "normalize"),
    "slerp": ("t",),
    "model_stock": (),
    "task_arithmetic": _SUMS,
    **dict.fromkeys(("ties", "dare_linear", "dare_ties"), _SPARSE),
    **dict.fromkeys(("della", "della_linear"), (*_SPARSE, "epsilon")),
    **dict.fromkeys(("breadcrumbs", "breadcrumbs_ties"), (*_SPARSE, "gamma")),
}
_KNOWN = {name for names in _PARAMETERS.values() for name in names}
_DTYPES = {"half": "float16", "float": "float32"}
_NULLS = ("", "~", "null", "Null", "NULL")


def is_mergekit(values: Mapping[str, Any]) -> bool:
    return any(key in values for key in ("merge_method", "models", "slices"))


def from_mergekit(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    try:
        return _translate(values)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _section(value: Any, known: Collection[str], place: str) -> dict[str, Any]:
    """A mapping without its empty keys."""
    if not isinstance(value, Mapping):
        raise InputError(f"{place} must hold lines of the form 'key: value'.")
    filled = {key: item for key, item in value.items() if item not in _NULLS}
    for key in filled:
        if key not in known:
            raise InputError(f"The mergekit key '{key}' is not supported in {place}. {suggestion(key, known)}")
    return filled


def _items(section: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(items := section.get(key), list) or not items:
        raise InputError(f"'{key}' must be a list with at least one entry.")
    return items


def _translate(values: Mapping[str, Any]) -> dict[str, Any]:
    top = _section(values, _TOP, "the recipe")
    method = convert("merge_method", top.get("merge_method", ""), str).lower()
    if method not in _PARAMETERS:
        raise InputError(f"The merge_method '{method}' is not supported. {suggestion(method, _PARAMETERS)}")
    shared = _section(top.get("parameters", {}), _KNOWN, "parameters")
    models, keys = _models(top)
    if idle := sorted({*shared, *(name for own in models.values() for name in own)} - set(_PARAMETERS[method])):
        progress.warn(f"These parameters have no effect on {method}, in mergekit or here: {', '.join(idle)}.")
    shared = {name: value for name, value in shared.items() if name in _PARAMETERS[method]}

    if method != "linear" and "base_model" not in top:
        raise InputError(f"{method} needs a base_model.")
    anchor = convert("base_model", top.get("base_model", next(iter(models))), str)
    _refuse_attached(anchor)
    anchor = next((name for name in models if same_model(name, anchor)), anchor)
    if method == "linear":
        models.setdefault(anchor, {})
    elif models.pop(anchor, None):
        progress.warn(f"The parameters of {anchor} have no effect, in mergekit or here: it is the base_model.")
    if not models:
        raise InputError("There is no model but the base_model. Add one to 'models'.")

    keys |= {"method": method, "vlm": anchor, "donor": list(models), "base": [anchor] * len(models)}
    keys |= {"modules": ["all", "rest"]}
    for name, default in _BY_MODEL.items():
        if name in _PARAMETERS[method]:
            keys[name] = [
                _layered(name, model, own.get(name), shared.get(name), default) for model, own in models.items()
            ]
    keys["scale"] = (
        _layered("t", method, shared.get("t"))
        if method == "slerp"
        else _layered("lambda", method, shared.get("lambda"), 1.0)
    )
    switches = {
        name: convert(name, shared[name], bool) for name in ("normalize", "rescale", "int8_mask") if name in shared
    }
    keys["normalize"] = switches.get("normalize")
    keys["rescale"] = {None: None, True: "l1", False: "off"}[switches.get("rescale")]
    if dtype := convert("dtype", top.get("out_dtype", top.get("dtype")), str | None):
        keys["out_dtype"] = _DTYPES.get(dtype := dtype.removeprefix("torch."), dtype)
    return keys


def _models(top: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Each model's own parameters, and the keys that a slice implies."""
    if ("models" in top) == ("slices" in top):
        raise InputError("Give 'models', or else one entry of 'slices'.")
    keys: dict[str, Any] = {}
    if "slices" in top:
        first, *others = _items(top, "slices")
        sources = _items(_section(first, ("sources",), "slices"), "sources")
        entries = [_section(source, ("model", "layer_range", "parameters"), "sources") for source in sources]
        spans = {convert("layer_range", entry.get("layer_range", ()), tuple[NonNegativeInt, ...]) for entry in entries}
        if others or len(spans) > 1 or len(span := spans.pop()) != 2 or span[0] or not span[1]:
            raise InputError("The mergekit key 'slices' is supported only as one slice of all the models' layers.")
        keys["depth"] = span[1]
    else:
        entries = [_section(entry, ("model", "parameters"), "models") for entry in _items(top, "models")]
    models: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if not (name := convert("model", entry.get("model", ""), str)) or name in models:
            raise InputError("Each entry of 'models' needs a 'model', and another one than the others.")
        _refuse_attached(name)
        models[name] = _section(entry.get("parameters", {}), _BY_MODEL, f"the parameters of {name}")
    return models, keys


def _refuse_attached(name: str) -> None:
    if "+" in name and not Path(name).expanduser().is_dir():
        raise InputError(
            f"The form 'model+adapter' ({name}) is not supported. "
            "An adapter of the base_model may stand alone as a model."
        )


def _layered(name: str, owner: str, *levels: Any) -> Schedule:
    """One schedule in which a tensor that no rule of a level matches falls to the next level."""
    rules = [rule for level in levels if level is not None for rule in as_rules(convert(name, level, Scale))]
    if not rules:
        raise InputError(f"{owner} needs the parameter '{name}'.")
    return rules[0]["value"] if rules[0]["filter"] == "*" else tuple(rules)
