"""The options that several commands share."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from conversion.errors import InputError
from frism_jax.recipes import parse_setting

Out = Annotated[str, Option(help="The folder to write.", metavar="DIR")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output of frism in that folder.")]
Force = Annotated[bool, Option("--force", help="Write a merge even if it is known to be bad.")]
Settings = Annotated[list[str] | None, Option("--set", help="Set any recipe key. May repeat.", metavar="KEY=VALUE")]
CacheDir = Annotated[str | None, Option(help="Default: $FRISM_CACHE, or ~/.cache/frism-jax.", metavar="DIR")]
Model = Annotated[str, Argument(help="A Hub id or a folder.")]
Images = Annotated[list[Path] | None, Option(help="An image to put before the question. May repeat.")]
VlmBase = Annotated[str | None, Option(help="The VLM's own ancestor. Default: the donor's base.")]
MeshShape = Annotated[str | None, Option(help="Devices along the data, FSDP and tensor axes, such as 1x8x2.")]
Distributed = Annotated[bool, Option("--distributed", help="Join the other hosts, which run this same command.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]

_ARGUMENTS: tuple[str, ...] = (
    "recipe",
    "out",
    "overwrite",
    "cache_dir",
    "gate",
    "loss",
    "model",
    "prompt",
    "images",
    "on_text",
)
_ARGUMENTS += ("topology", "estimate", "benchmark", "against", "predictions")


def recipe_keys(settings: list[str] | None, allowed: Collection[str] = (), **flags: Any) -> dict[str, Any]:
    keys = dict(map(parse_setting, settings or ()))
    for key in _ARGUMENTS:
        if key in keys and key not in allowed:
            raise InputError(f"'{key}' is not a recipe key, so --set cannot set it. See --help for the flags.")
    return {key: value for key, value in flags.items() if value not in (None, [])} | keys
