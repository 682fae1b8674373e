"""The record in an output folder, which says what made it, and the check of a stored format's version."""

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
ORBAX_VERSION = 1
"""The version of the manifest in a converted folder."""
_MERGE_SCHEMA = {
    "recipe": {"method": str, "scale": object, "donor": [str]},
    "inputs": {"vlm": object},
    "result": {"scale": object},
}
"""What other commands read from a merge's record, in the form that `_fits_schema` takes."""
_LIBRARIES = ("frism-jax", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")


def write_record(folder: Path, command: str, **contents: Any) -> None:
    """Writes the folder's record: the format's version, the command, the libraries' versions, and `contents`."""
    versions = {name: hosts.installed_version(name) for name in _LIBRARIES}
    header = {"format_version": RECORD_VERSION, "command": command, "versions": versions}
    (folder / RECORD_FILE).parent.mkdir(parents=True, exist_ok=True)
    write_json(folder / RECORD_FILE, header | contents)


def read_record(folder: Path) -> dict[str, Any]:
    """Returns the folder's record in the current format, whichever release wrote it."""
    path = folder / RECORD_FILE
    if not path.is_file():
        raise InputError(f"{folder} has no {RECORD_FILE}. Name a folder that frism wrote.")
    record = read_json(path)
    if record.get("format_version") == 1:
        record = _migrate_from_version_1(record)
    check_version(path, record.get("format_version"), RECORD_VERSION)
    if record.get("command") == "merge" and not _is_complete_merge_record(record):
        raise InputError(f"{path} lacks a part of a merge's record. Restore the file.")
    return record


def check_version(path: Path, stored: object, supported: int) -> None:
    """Refuses a file whose format has another version. In safetensors metadata the `stored` version is a string."""
    if str(stored) != str(supported):
        raise InputError(f"{path} has format version {stored}; this release reads {supported}. Upgrade frism-jax.")


def _migrate_from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no private folder, and had no checksums of the card, the report and the logs."""
    return record | {"format_version": 2, "run": None, "editable_files": None}


def _is_complete_merge_record(record: dict[str, Any]) -> bool:
    # Only the private record has `trained_on`.
    return _fits_schema(record, _MERGE_SCHEMA) and _fits_schema(record["inputs"].get("trained_on", []), [str])


def _fits_schema(value: Any, schema: Any) -> bool:
    """A schema is a type, a list with the schema of every item, or a dictionary with that of each required key."""
    if isinstance(schema, dict):
        return isinstance(value, dict) and all(key in value and _fits_schema(value[key], schema[key]) for key in schema)
    if isinstance(schema, list):
        return isinstance(value, list) and all(_fits_schema(item, schema[0]) for item in value)
    return isinstance(value, schema)
