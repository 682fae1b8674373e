"""`frism convert`: between a Hugging Face folder and Orbax, a layer at a time."""

import os
from typing import Any

from conversion import integrity, storage
from conversion.card import write_card
from conversion.errors import InputError
from conversion.orbax import OrbaxFolder, Place, write_orbax
from conversion.output import Output
from conversion.reader import ORBAX_MANIFEST, Checkpoint, TensorFile
from conversion.record import CARD_FILE, RECORD_FILE, read_record, write_record
from conversion.source import Source, locate
from frism_jax import progress
from frism_jax.merging.export import copy_side_files

_NOTE = "This model was converted with frism-jax. transformers loads it only while its weights are safetensors files."


def convert(
    model: str | os.PathLike[str], out: str | os.PathLike[str], *, to: str, overwrite: bool = False
) -> dict[str, Any]:
    """Writes `model` to `out` in the format `to`, "orbax" or "hf", and returns what `frism convert --json` prints."""
    if to not in ("orbax", "hf"):
        raise InputError(f"Cannot convert to '{to}'. Choose orbax or hf.")
    if to == "orbax":
        storage.require_local(out, "A model in the Orbax format")
    output, source = Output(out, overwrite=overwrite), locate(model)
    output.protect([source.home])
    if (source.folder / ORBAX_MANIFEST).exists() == (to == "orbax"):
        raise InputError(f"{source.name} is in the {to} format already. Pass the other one as --to.")
    if to == "orbax":
        from frism_jax.models.loading import identify, plan_model

        identify(source)  # Refuses an unknown family before its weights are downloaded.
        plan = plan_model(checkpoint := Checkpoint(source))
        if not all(isinstance(file, TensorFile) for file in checkpoint.files.values()):
            raise InputError(
                f"{source.name} is in .bin files, which could not be restored. Write it as safetensors first: "
                "frism_jax.save(frism_jax.load(MODEL), OUT)."
            )
        places = {
            name: _place(rule.path, layer, rule.axes, rule.ones) for name, (rule, layer) in plan.table.slots.items()
        }
    else:
        checkpoint = Checkpoint(source)
    size = sum(spec.nbytes for spec in checkpoint.specs.values())
    largest_file = OrbaxFolder(source.folder).largest_file if to == "hf" else 0
    with output.writing(size, largest_file) as folder, progress.task("Converting", size) as advance:
        if to == "orbax":
            write_orbax(folder, checkpoint, places, advance)
        else:
            OrbaxFolder(source.folder).restore_files(folder, advance)
        copy_side_files(source, folder)
        if _has_public_card(source):  # It is the same model, so that card still holds.
            storage.copy_file(source.folder / CARD_FILE, folder / CARD_FILE)
        elif (source.folder / CARD_FILE).is_file():
            write_card(folder, _NOTE, [("original", source)], "finetune", {})
        write_record(folder, "convert", inputs=output.redact({"model": source.pinned}), format=to)
    return {"out": str(output.path), "format": to, "tensors": len(checkpoint.specs), "bytes": size}


def _has_public_card(source: Source) -> bool:
    """Returns whether the card is on the Hub, or is as frism wrote it. A trainer's card may name private data."""
    card = source.folder / CARD_FILE
    if source.revision or not (source.home / RECORD_FILE).is_file():
        return bool(source.revision) and card.is_file()
    entry = integrity.recorded_files(read_record(source.home), source.home, "editable_files").get(CARD_FILE)
    return entry is not None and integrity.difference(card, entry) is None


def _place(path: str, layer: int | None, axes: tuple[int, ...] | None, ones: int) -> Place:
    """A layer is a part, such as `decoder.layers.3`. So are the embedding, the head and what each module has left."""
    top, _, rest = path.partition("/")
    if layer is not None:
        return Place(f"{top}.layers.{layer}", rest.removeprefix("layers/"), axes, ones)
    if path.startswith(("decoder/embed/", "decoder/head/")):
        return Place(".".join(path.split("/")[:2]), path.split("/", 2)[2], axes, ones)
    return Place(top, rest or top, axes, ones)
