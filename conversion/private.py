"""Keeps users' data and local paths out of a model's folder, so that the folder can be uploaded as it is.

They go in a private folder beside it, `NAME.private`. The model's folder names a local input as `local:NAME`, and the
private folder's record says which path that stands for. Both records hold the same random `run` id.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from conversion import storage
from conversion.errors import InputError
from conversion.record import read_record
from conversion.source import is_in_memory_name, split_hub_id

MODEL_KEYS = frozenset(
    {"vlm", "donor", "base", "vlm_base", "member", "members", "model", "models", "gates"}
    | {"vision_tower", "llm", "adapter", "text_encoder"}
)
"""The keys of recipes and records whose values name a model. A local model is known by its folder's name."""
DATA_KEYS = frozenset({"data", "images", "donor_prompts", "check_data"})
"""The keys whose values name data. Local data is known by its key alone."""
_PRIVATE_KEYS = frozenset({"warnings", "out", "report", "private", "trained_on"})
"""Warnings quote paths and rows, and `trained_on` would tell whether an image was in the data."""
_GENERATED_DATA = re.compile(r"[a-z]+(:\w+)+")
_SUFFIX = ".private"


def local_name(path: Path) -> str:
    """Returns the name under which a model's folder refers to the local model at `path`."""
    return storage.LOCAL_PREFIX + path.name


class Redactor:
    """Makes the public copies of recipes and results, and remembers the path behind each name that it gave."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}

    def redact(self, value: Any, key: str = "") -> Any:
        """Returns a JSON value without its private keys, and with names in place of local paths."""
        if isinstance(value, Mapping):
            return {name: self.redact(item, name) for name, item in value.items() if name not in _PRIVATE_KEYS}
        if isinstance(value, list | tuple):
            return type(value)(self.redact(item, key) for item in value)
        if isinstance(value, str) and key in MODEL_KEYS | DATA_KEYS and not _is_public(value):
            return self._name(value, key)
        return value

    def _name(self, location: str, key: str) -> str:
        path = storage.address(location) if storage.is_remote(location) else Path(location).expanduser().resolve()
        first_choice = local_name(path) if key in MODEL_KEYS else storage.LOCAL_PREFIX + key
        name, count = first_choice, 1
        while self.paths.setdefault(name, str(path)) != str(path):
            count += 1
            name = f"{first_choice}-{count}"
        return name


def _is_public(name: str) -> bool:
    """Returns whether `name` is a Hub id, a digest or a kind of generated data, and not a path."""
    if not name or name.startswith(storage.LOCAL_PREFIX) or is_in_memory_name(name):
        return True
    return bool(split_hub_id(name) or _GENERATED_DATA.fullmatch(name)) and not os.path.exists(name)


def private_folder(model: Path) -> Path:
    """Returns where the private files of the output `model` go: beside it, or in the cache if nothing can be."""
    beside = model.parent / (model.name + _SUFFIX)
    if storage.is_remote(model) or beside.exists() or not model.exists() or os.access(model.parent, os.W_OK):
        return beside
    return storage.default_cache() / "private" / xxhash.xxh3_64_hexdigest(os.fsencode(model))


def run_of(folder: Path) -> str | None:
    """Returns the id that ties a model's folder to its private one, if the folder has a record with one."""
    with contextlib.suppress(InputError, PermissionError):
        return read_record(folder).get("run")
    return None


def private_record(model: Path) -> dict[str, Any] | None:
    """Returns the full record of the run that wrote `model`, if its private folder is at hand.

    It is also found after the model's folder has been renamed, as long as the two still stand side by side.
    """
    run = run_of(model)
    if run is None:
        return None
    model = model.resolve()
    if run_of(private_folder(model)) == run:
        return read_record(private_folder(model))
    siblings = [] if storage.is_remote(model) else sorted(model.parent.glob(f"*{_SUFFIX}*"))
    return next((read_record(folder) for folder in siblings if run_of(folder) == run), None)


def full_record(model: Path) -> dict[str, Any]:
    """Returns the private record of an output if it is at hand, and otherwise the one in the folder itself."""
    return private_record(model) or read_record(model)


def restore_paths(value: Any, model: Path) -> Any:
    """Returns a JSON value from the folder `model`, with paths in place of the local names that can be looked up."""
    paths = (private_record(model) or {}).get("paths", {})

    def restore(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: restore(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [restore(inner) for inner in item]
        return paths.get(item, item) if isinstance(item, str) else item

    return restore(value)
