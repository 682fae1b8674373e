"""The record in an output folder of what made it, and the check of a stored format's version."""

from pathlib import Path
from typing import Any

from conversion import hosts
from conversion.errors import InputError
from conversion.files import read_json, write_json

RECORD_VERSION = 1
RECORD_FILE = "frism/record.json"
_MERGE_RECORD = {
    "recipe": {"method": str, "scale": object, "donor": str | list},
    "inputs": {"vlm": object},
    "result": {"scale": object},
}
"""What other commands read of it."""
_LIBRARIES = ("frism-jax", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")


def write_record(folder: Path, command: str, **contents: Any) -> None:
    """Records what made the folder, with the format's version and the libraries'."""
    versions = {name: hosts.version(name) for name in _LIBRARIES}
    (folder / RECORD_FILE).parent.mkdir(exist_ok=True)
    header = {"format_version": RECORD_VERSION, "command": command, "versions": versions}
    write_json(folder / RECORD_FILE, header | contents)


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD_FILE).is_file():
        raise InputError(f"{folder} has no {RECORD_FILE}. Name a folder that frism wrote.")
    record = read_json(folder / RECORD_FILE)
    check_version(folder / RECORD_FILE, record.get("format_version"), RECORD_VERSION)
    if record.get("command") != "merge":
        return record
    if _has_form(record, _MERGE_RECORD):
        # The earliest records name one donor, and no training images.
        donors = record["recipe"]["donor"]
        donors = record["recipe"]["donor"] = [donors] if isinstance(donors, str) else donors
        if _has_form([donors, record["inputs"].setdefault("trained_on", [])], [[str]]):
            return record
    raise InputError(f"{folder / RECORD_FILE} lacks a part of a merge's record. Restore the file.")


def _has_form(value: Any, form: Any) -> bool:
    if isinstance(form, dict):
        return isinstance(value, dict) and all(key in value and _has_form(value[key], own) for key, own in form.items())
    if isinstance(form, list):
        return isinstance(value, list) and all(_has_form(item, form[0]) for item in value)
    return isinstance(value, form)


def check_version(path: Path, found: object, known: int) -> None:
    if str(found) != str(known):
        raise InputError(f"{path} has format version {found}; this release reads {known}. Upgrade frism-jax.")
