"""Reads and writes the folder `visionfuse`, which holds a fused model's members after the first."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from conversion import storage, writer
from conversion.checkpoint import Checkpoint
from conversion.errors import InputError
from conversion.filenames import FUSION_FOLDER, SINGLE_FILE
from conversion.files import read_json, write_json
from conversion.layout import find_slots
from conversion.model_files import copy_model_files
from conversion.record import check_version
from conversion.source import Source
from conversion.tensors import Tensors
from frism_jax.methods.visionfuse.options import FusionOptions
from frism_jax.recipes import make_recipe

FUSION_VERSION = 1
_MANIFEST = f"{FUSION_FOLDER}/fusion.json"


def member_folder(number: int) -> str:
    """Returns the folder of a member, relative to the model's. The first member is number 1."""
    return f"{FUSION_FOLDER}/member-{number}"


def read_fusion(source: Source) -> tuple[FusionOptions, list[Source]]:
    """Returns a fused model's options, and its members after the first."""
    path = source.folder / _MANIFEST
    manifest = read_json(path)
    check_version(path, manifest.get("format_version"), FUSION_VERSION)
    count = manifest.get("members")
    if not isinstance(count, int) or not isinstance(manifest.get("options"), dict):
        raise InputError(f"{path} lacks its members or its options. Restore the file.")
    options = make_recipe(FusionOptions, manifest["options"])
    if 0 < len(options.crops) < count:
        raise InputError(f"{path} has {count} members, and crops for fewer. Restore the file.")
    folders = [member_folder(number) for number in range(2, count + 1)]
    return options, [Source(f"{source.name}/{folder}", source.folder / folder) for folder in folders]


def without_decoder(checkpoint: Checkpoint) -> Tensors:
    """Returns the tensors of a VLM's vision tower and projector."""
    names = [name for slot, name in find_slots(checkpoint.specs, checkpoint.name).items() if slot.kind == "rest"]
    return writer.LazyTensors({name: checkpoint.specs[name] for name in names}, checkpoint.read)


def write_fusion(folder: Path, options: FusionOptions | None, members: Sequence[tuple[Source, Tensors]]) -> None:
    """Writes the options and, for each member after the first, its tensors, its config and its processor.

    Without `options` the model has one vision tower, and any members that were copied into `folder` are removed.
    """
    storage.remove(folder / FUSION_FOLDER)
    if options is None:
        return
    (folder / FUSION_FOLDER).mkdir()
    for number, (source, tensors) in enumerate(members, 2):
        target = folder / member_folder(number)
        target.mkdir()
        writer.write_tensor_file(
            target / SINGLE_FILE, writer.LazyTensors(tensors.specs, tensors.read), {"format": "pt"}
        )
        copy_model_files(source, target)
    manifest = {"format_version": FUSION_VERSION, "members": 1 + len(members), "options": dataclasses.asdict(options)}
    write_json(folder / _MANIFEST, manifest)
