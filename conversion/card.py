"""An output's model card: what was done, from which models under which licences, and how to load the result."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from conversion import storage
from conversion.errors import printable
from conversion.filenames import ADAPTER_CONFIG, LICENCE_FOLDER
from conversion.files import read_json
from conversion.model_files import licence_files, needs_frism_jax
from conversion.private import DATA_KEYS, MODEL_KEYS
from conversion.record import CARD_FILE
from conversion.source import Source

# huggingface_hub.ModelCard would read and write the front matter, but importing it loads the Hub's whole client, which
# a merge of local models does without.
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_INHERITED_KEYS = ("license", "license_name", "license_link", "pipeline_tag", "language")
"""The first parent's metadata that also holds for a model made from it. Its scores and examples do not."""
_MAX_FOLDER_NAME_LENGTH = 100


@dataclasses.dataclass(frozen=True)
class _Parent:
    """A row in the card's table of the models that the output was made from."""

    role: str
    source: Source
    was_in_memory: bool = False
    """Whether the input was not `source` as it is stored, but a model in memory that was loaded from it."""


def write_card(
    folder: Path,
    note: str,
    parents: Iterable[tuple[str, Source]],
    relation: str,
    recipe: Mapping[str, Any],
    is_distilled: bool = False,
) -> None:
    """Writes the card of the finished model in `folder`, and copies each parent's licence files there.

    Args:
        note: Markdown on how the model was made, which begins the card.
        parents: Each parent under its role. The first one's licence is given as the model's.
        relation: The Hub's word for how the model comes from its parents, such as "merge".
        recipe: The settings. Those that name a model or data are left out.
        is_distilled: Whether only the first parent gave weights. The others then are not named as its `base_model`.
    """
    rows = _parent_rows(parents)
    sources = list(dict.fromkeys(row.source for row in rows))
    _copy_licences(folder, sources)

    base_models = sources[:1] if is_distilled else sources
    front_matter = yaml.safe_dump(_new_metadata(base_models, relation), sort_keys=False)
    paragraphs = [
        f"---\n{front_matter}---\n{note}",
        _parent_table(rows),
        "Each parent's licence applies. Check that together they allow your use.",
        "To load it, give its folder or its Hub id as `MODEL`:",
        f"```python\n{_loading_example(folder)}\n```",
    ]
    settings = _public_settings(recipe)
    if settings:
        paragraphs += ["The recipe, less its models and data:", _indented_yaml(settings)]
    (folder / CARD_FILE).write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")


def read_metadata(source: Source) -> dict[str, Any]:
    """Returns the YAML at the top of a model's card, or an empty dictionary if it has none that can be read."""
    path = source.folder / CARD_FILE
    if not path.is_file():
        return {}
    front_matter = _FRONT_MATTER.match(path.read_text(encoding="utf-8-sig", errors="replace"))
    if front_matter is None:
        return {}
    try:
        metadata = yaml.safe_load(front_matter[1])
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def inline_code(text: str) -> str:
    """Returns someone else's text as Markdown code that cannot break out of its cell in a table."""
    return "`" + re.sub(r"[`|\s]", " ", printable(text)) + "`"


def _parent_rows(parents: Iterable[tuple[str, Source]]) -> list[_Parent]:
    """Returns the distinct parents. A model that was run with an adapter on it counts as two."""
    rows = []
    for role, source in parents:
        stored = source.in_memory.origin if source.in_memory else source
        rows.append(_Parent(role, dataclasses.replace(stored, adapter=None), was_in_memory=bool(source.in_memory)))
        for adapter in (source.adapter, stored.adapter):
            if adapter:
                rows.append(_Parent("adapter", adapter))
    return list(dict.fromkeys(rows))


def _new_metadata(sources: list[Source], relation: str) -> dict[str, Any]:
    """Returns the front matter of the new card. Only parents that are on the Hub can be its `base_model`."""
    first_metadata = read_metadata(sources[0])
    metadata = {key: first_metadata[key] for key in _INHERITED_KEYS if key in first_metadata}
    metadata["tags"] = ["frism-jax"]
    hub_ids = [source.name for source in sources if source.revision]
    if hub_ids:
        metadata["base_model"] = hub_ids
        metadata["base_model_relation"] = relation
    return metadata


def _parent_table(rows: list[_Parent]) -> str:
    lines = ["| Role | Model | Licence, as its card gives it |", "|---|---|---|"]
    for row in rows:
        model = inline_code(row.source.public_name)
        if row.was_in_memory:
            model = f"a model in memory, derived from {model}"
        lines.append(f"| {row.role} | {model} | {_stated_licence(row.source)} |")
    return "\n".join(lines)


def _stated_licence(source: Source) -> str:
    metadata = read_metadata(source)
    stated = metadata.get("license_name") or metadata.get("license")
    values = stated if isinstance(stated, list) else [stated]
    names = [inline_code(value) for value in values if isinstance(value, str)]
    return ", ".join(names) if names else "not stated"


def _copy_licences(folder: Path, sources: list[Source]) -> None:
    """Copies each parent's licence files to `licenses/NUMBER-NAME/`, unless the folder holds the same file already."""
    for number, source in enumerate(sources, 1):
        for path in licence_files(source):
            relative_path = path.relative_to(source.folder)
            existing = folder / str(relative_path)
            if existing.is_file() and existing.read_bytes() == path.read_bytes():
                continue
            if len(relative_path.parts) > 1:  # The parent is a merge, and this is the licence of one of its parents.
                model_name = relative_path.parts[1]
            else:
                model_name = PurePosixPath(source.public_name).name.partition("@")[0]
            folder_name = re.sub(r"[^A-Za-z0-9_.-]", "-", f"{number}-{model_name}")[:_MAX_FOLDER_NAME_LENGTH]
            storage.copy_file(path, folder / LICENCE_FOLDER / folder_name / path.name)


def _loading_example(folder: Path) -> str:
    """Returns the Python code that loads the model in `folder`."""
    if (folder / ADAPTER_CONFIG).is_file():
        code = "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, MODEL)"
        if any(folder.glob("*processor_config.json")):
            code += (
                "\n# The base model's processor needs the image options that the adapter was made with."
                "\nprocessor.image_processor = processor.image_processor.from_pretrained(MODEL)"
            )
        return code
    if needs_frism_jax(folder):
        return "import frism_jax  # transformers cannot run this model.\n\nmodel = frism_jax.load(MODEL)"
    config = read_json(folder / "config.json")
    loader = "AutoModelForImageTextToText" if "vision_config" in config else "AutoModelForCausalLM"
    if config.get("auto_map") and loader not in config["auto_map"]:
        loader = "AutoModel"
    return f"from transformers import {loader}\n\nmodel = {loader}.from_pretrained(MODEL)"


def _public_settings(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a recipe that are set, and name neither a model nor data."""
    hidden_keys = MODEL_KEYS | DATA_KEYS
    settings = {key: value for key, value in recipe.items() if key not in hidden_keys and value not in (None, ())}
    if "stages" in settings:
        settings["stages"] = [_public_settings(stage) for stage in settings["stages"]]
    return settings


def _indented_yaml(settings: Mapping[str, Any]) -> str:
    """Returns the settings as a Markdown code block."""
    plain = json.loads(json.dumps(settings))  # This turns tuples into lists, and repeats what YAML would alias.
    text = yaml.safe_dump(plain, sort_keys=False, default_flow_style=None)
    return "\n".join(f"    {line}" for line in text.splitlines())
