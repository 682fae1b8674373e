"""The record in an output folder of what made it, and the check of a stored format's version."""

from pathlib import Path
from typing import Any

from conversion import hosts
from conversion.errors import InputError
from conversion.files import read_json, write_json

RECORD_VERSION = 2
RECORD_FILE = "frism/record.json"
RECIPE_FILE = "frism/recipe.yaml"
GATES_FILE = "frism/gates.safetensors"
REPORT_FILE = "report.html"
CARD_FILE = "README.md"
_MERGE_RECORD = {
    "recipe": {"method": str, "scale": object, "donor": [str]},
    "inputs": {"vlm": object},
    "result": {"scale": object},
}
"""What other commands read of a merge's record."""
_LIBRARIES = ("frism-jax", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")


def write_record(folder: Path, command: str, **contents: Any) -> None:
    """Records what made the folder, with the format's version and the libraries'."""
    versions = {name: hosts.version(name) for name in _LIBRARIES}
    (folder / RECORD_FILE).parent.mkdir(parents=True, exist_ok=True)
    header = {"format_version": RECORD_VERSION, "command": command, "versions": versions}
    write_json(folder / RECORD_FILE, header | contents)


def read_record(folder: Path) -> dict[str, Any]:
    """Returns the folder's record in the current format, whichever release wrote it."""
    path = folder / RECORD_FILE
    if not path.is_file():
        raise InputError(f"{folder} has no {RECORD_FILE}. Name a folder that frism wrote.")
    record = read_json(path)
    if record.get("format_version") == 1:
        record = _from_version_1(record)
    check_version(path, record.get("format_version"), RECORD_VERSION)
    if record.get("command") != "merge":
        return record
    if not (_has_form(record, _MERGE_RECORD) and _has_form(record["inputs"].get("trained_on", []), [str])):
        raise InputError(f"{path} lacks a part of a merge's record. Restore the file.")
    return record


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no private folder, and kept no checksums of the card, the report and the logs."""
    return record | {"format_version": 2, "run": None, "editable_files": None}


def _has_form(value: Any, form: Any) -> bool:
    if isinstance(form, dict):
        return isinstance(value, dict) and all(key in value and _has_form(value[key], form[key]) for key in form)
    if isinstance(form, list):
        return isinstance(value, list) and all(_has_form(item, form[0]) for item in value)
    return isinstance(value, form)


def check_version(path: Path, found: object, known: int) -> None:
    if str(found) != str(known):
        raise InputError(f"{path} has format version {found}; this release reads {known}. Upgrade frism-jax.")
