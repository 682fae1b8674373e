"""The further members of a fused model, in the folder `visionfuse` beside the first one's weights."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from conversion import storage, writer
from conversion.errors import InputError
from conversion.files import read_json, write_json
from conversion.layout import find_slots
from conversion.model_files import copy_model_files
from conversion.reader import SINGLE_FILE, Checkpoint, Tensors
from conversion.record import check_version
from conversion.source import FUSION_FOLDER, Source
from frism_jax.recipes import make_recipe
from frism_jax.recipes.fusion import FusionOptions

FUSION_VERSION = 1
_FILE = f"{FUSION_FOLDER}/fusion.json"


def read_fusion(source: Source) -> tuple[FusionOptions, list[Source]]:
    stored = read_json(path := source.folder / _FILE)
    check_version(path, stored.get("format_version"), FUSION_VERSION)
    if not isinstance(count := stored.get("members"), int) or not isinstance(stored.get("options"), dict):
        raise InputError(f"{path} lacks its members or its options. Restore the file.")
    options, names = make_recipe(FusionOptions, stored["options"]), map(member_folder, range(2, count + 1))
    if len(options.crops) < count and options.crops:
        raise InputError(f"{path} has {count} members, and crops for fewer. Restore the file.")
    return options, [Source(f"{source.name}/{name}", source.folder / name) for name in names]


def member_folder(number: int) -> str:
    return f"{FUSION_FOLDER}/member-{number}"


def without_decoder(checkpoint: Checkpoint) -> Tensors:
    names = [name for slot, name in find_slots(checkpoint.specs, checkpoint.name).items() if slot.kind == "rest"]
    return writer.LazyTensors({name: checkpoint.specs[name] for name in names}, checkpoint.read)


def write_fusion(folder: Path, options: FusionOptions | None, members: Sequence[tuple[Source, Tensors]]) -> None:
    """Each member after the first gets its tower and projector, its config and its processor."""
    storage.remove(folder / FUSION_FOLDER)
    if not options:
        return
    (folder / FUSION_FOLDER).mkdir()
    for number, (source, tensors) in enumerate(members, 2):
        target = folder / member_folder(number)
        target.mkdir()
        writer.write_tensor_file(
            target / SINGLE_FILE, writer.LazyTensors(tensors.specs, tensors.read), {"format": "pt"}
        )
        copy_model_files(source, target)
    stored = {"members": 1 + len(members), "options": dataclasses.asdict(options)}
    write_json(folder / _FILE, {"format_version": FUSION_VERSION, **stored})
