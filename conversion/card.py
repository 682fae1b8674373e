"""An output's model card: what was done, from which models under which licences, and how to load the result."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from conversion import storage
from conversion.errors import printable
from conversion.files import read_json
from conversion.model_files import LICENCE_FOLDER, licence_files, needs_frism_jax
from conversion.private import DATA_KEYS, MODEL_KEYS
from conversion.record import CARD_FILE
from conversion.source import ADAPTER_CONFIG, Source

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_INHERITED = ("license", "license_name", "license_link", "pipeline_tag", "language")
"""The first parent's metadata that also holds for a model made from it. Its scores and examples do not."""


def write_card(
    folder: Path, note: str, parents: Iterable[tuple[str, Source]], relation: str, recipe: Mapping[str, Any]
) -> None:
    """Writes the card of the finished model in `folder`, and copies each parent's licence files there.

    Args:
        note: A few sentences on how the model was made.
        parents: Each parent under its role. The first one's licence is given as the model's.
        relation: The Hub's word for how the model comes from its parents, such as "merge".
        recipe: The settings. Those that name a model or data are left out.
    """
    parents = list(dict.fromkeys(_with_adapters_apart(parents)))
    sources = list(dict.fromkeys(source for _, source in parents))
    _copy_licences(folder, sources)

    stated = read_metadata(sources[0])
    metadata = {key: stated[key] for key in _INHERITED if key in stated} | {"tags": ["frism-jax"]}
    if on_hub := [source.name for source in sources if source.revision]:
        metadata |= {"base_model": on_hub, "base_model_relation": relation}

    lines = ["---", yaml.safe_dump(metadata, sort_keys=False).rstrip(), "---", note, ""]
    lines += ["| Role | Model | Licence, as its card gives it |", "|---|---|---|"]
    lines += [f"| {role} | {_code(_name(source))} | {_licence(source)} |" for role, source in parents]
    lines += ["", "Each parent's licence applies. Check that together they allow your use.", ""]
    lines += ["To load it, give its folder or its Hub id as `MODEL`:", "", "```python", _example(folder), "```", ""]
    if settings := _settings(recipe):
        shown = yaml.safe_dump(json.loads(json.dumps(settings)), sort_keys=False, default_flow_style=None)
        lines += ["The recipe, less its models and data:", "", *(f"    {line}" for line in shown.splitlines()), ""]
    (folder / CARD_FILE).write_text("\n".join(lines), encoding="utf-8")


def _with_adapters_apart(parents: Iterable[tuple[str, Source]]) -> Iterator[tuple[str, Source]]:
    """A model that was run with an adapter on it is two parents."""
    for role, source in parents:
        yield role, dataclasses.replace(source, adapter=None)
        if source.adapter:
            yield "adapter", source.adapter


def _copy_licences(folder: Path, sources: list[Source]) -> None:
    """A file that the folder holds already, under the same name, is not copied again."""
    for number, source in enumerate(sources, 1):
        for path in licence_files(source):
            name = path.relative_to(source.folder)
            if (folder / str(name)).is_file() and (folder / str(name)).read_bytes() == path.read_bytes():
                continue
            parent = name.parts[1] if len(name.parts) > 1 else PurePosixPath(_name(source)).name.partition("@")[0]
            label = re.sub(r"[^A-Za-z0-9_.-]", "-", f"{number}-{parent}")[:100]
            storage.copy_file(path, folder / LICENCE_FOLDER / label / path.name)


def _example(folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).is_file():
        return "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, MODEL)"
    if needs_frism_jax(folder):
        return "import frism_jax  # transformers cannot run this model.\n\nmodel = frism_jax.load(MODEL)"
    config = read_json(folder / "config.json")
    loader = "AutoModelForImageTextToText" if "vision_config" in config else "AutoModelForCausalLM"
    if config.get("auto_map"):
        loader = loader if loader in config["auto_map"] else "AutoModel"
    return f"from transformers import {loader}\n\nmodel = {loader}.from_pretrained(MODEL)"


def read_metadata(source: Source) -> dict[str, Any]:
    """Returns the YAML at the top of a model's card, or nothing if it has none that can be read."""
    path = source.folder / CARD_FILE
    card = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    header = _FRONT_MATTER.match(card)
    try:
        values = yaml.safe_load(header[1]) if header else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return values if isinstance(values, dict) else {}


def _settings(recipe: Mapping[str, Any]) -> dict[str, Any]:
    hidden = MODEL_KEYS | DATA_KEYS
    settings = {key: value for key, value in recipe.items() if key not in hidden and value not in (None, ())}
    if "stages" in settings:
        settings["stages"] = [_settings(stage) for stage in settings["stages"]]
    return settings


def _name(source: Source) -> str:
    return source.pinned if source.revision else source.home.name


def _licence(source: Source) -> str:
    stated = read_metadata(source)
    value = stated.get("license_name") or stated.get("license")
    names = [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]
    return ", ".join(map(_code, names)) or "not stated"


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\s]", " ", printable(text)) + "`"
