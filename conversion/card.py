"""An output's model card: what was done, from which models under which licences, above the original's card."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from conversion.source import Source

CARD_FILE = "README.md"
_ORIGINAL = "\nThe card of the original model follows.\n\n---\n"
_PATHS = {"vlm", "donor", "base", "vlm_base", "member", "vision_tower", "llm", "adapter", "text_encoder", "gates"}
_PATHS |= {"data", "images", "donor_prompts", "check_data"}
"""Keys that may name a private folder. Cards get published."""


def _parts(path: Path) -> tuple[str, str]:
    """The metadata with its fences, and the text."""
    card = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    end = card.find("\n---\n") + 5 if card.startswith("---\n") and "\n---\n" in card else 0
    return card[:end], card[end:]


def _metadata(front: str) -> dict[str, Any]:
    try:
        values = yaml.safe_load(front[4:-4])
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return values if isinstance(values, dict) else {}


def add_to_card(path: Path, note: str) -> None:
    """Puts `note` above the original card, whose licence and credits still apply."""
    front, text = _parts(path)
    path.write_text(f"{front}{note}\n{_ORIGINAL + text if text.strip() else ''}", encoding="utf-8")


def credit(folder: Path, parents: Iterable[tuple[str, Source]], relation: str, recipe: Mapping[str, Any]) -> None:
    """Adds each parent, by its role, and the recipe below the note. `relation` is the Hub's word, such as merge."""
    parents = list(dict.fromkeys(parents))
    lines = ["", "| Role | Model | Licence, as its card gives it |", "|---|---|---|"]
    lines += [f"| {role} | {_code(_name(source))} | {_licence(source)} |" for role, source in parents]
    lines += ["", "Each parent's licence applies. Check that together they allow your use.", ""]
    keys = _public(recipe)
    shown = yaml.safe_dump(json.loads(json.dumps(keys)), sort_keys=False, default_flow_style=None)
    lines += ["The recipe, less its models and data:\n", *(f"    {line}" for line in shown.splitlines())] * bool(keys)
    front, text = _parts(folder / CARD_FILE)
    if on_hub := list(dict.fromkeys(source.name for _, source in parents if source.revision)):
        # The original's parents and scores are not this model's.
        kept = {key: value for key, value in _metadata(front).items() if key not in ("model-index", "new_version")}
        own = {"base_model": on_hub, "base_model_relation": relation}
        front = f"---\n{yaml.safe_dump(kept | own, sort_keys=False, allow_unicode=True)}---\n"
    note, mark, original = text.partition(_ORIGINAL)
    (folder / CARD_FILE).write_text(front + note + "\n".join(lines) + "\n" + mark + original, encoding="utf-8")


def _public(recipe: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: value for key, value in recipe.items() if key not in _PATHS and value not in (None, ())}
    return keys | ({"stages": [*map(_public, keys["stages"])]} if "stages" in keys else {})


def _name(source: Source) -> str:
    return source.pinned if source.revision else source.home.name


def _licence(source: Source) -> str:
    stated = _metadata(_parts(source.folder / CARD_FILE)[0])
    name = stated.get("license_name") or stated.get("license")
    names = [own for own in (name if isinstance(name, list) else [name]) if isinstance(own, str)]
    return ", ".join(map(_code, names)) or "not stated"


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"
