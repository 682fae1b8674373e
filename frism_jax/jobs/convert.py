"""`frism convert`: converts between a Hugging Face folder and Orbax, a layer at a time."""

import functools
from pathlib import Path
from typing import Any

from conversion import integrity, storage
from conversion.adapter import check_required_adapter
from conversion.card import write_card
from conversion.checkpoint import Checkpoint
from conversion.errors import InputError
from conversion.experts import expert_index
from conversion.filenames import ORBAX_MANIFEST
from conversion.orbax_folder import OrbaxFolder
from conversion.orbax_writer import OrbaxLocation, write_orbax
from conversion.record import CARD_FILE, RECORD_FILE, read_record, write_record
from conversion.shard_cache import digest_tensors
from conversion.source import Source, locate
from frism_jax import progress
from frism_jax.jobs.finished_shards import open_finished_shards
from frism_jax.jobs.in_memory import is_model
from frism_jax.jobs.preamble import PathLike, start_job
from frism_jax.merging.export import copy_side_files

_NOTE = "This model was converted with frism-jax. transformers loads it only while its weights are safetensors files."


def convert(model: PathLike, out: PathLike, *, to: str, overwrite: bool = False) -> dict[str, Any]:
    """Writes `model` to `out` in the format `to`, "orbax" or "hf", and returns what `frism convert --json` prints."""
    if to not in ("orbax", "hf"):
        raise InputError(f"Cannot convert to '{to}'. Choose orbax or hf.")
    if is_model(model):
        raise InputError("convert rewrites a model's files, and a loaded Model has none. Use frism_jax.save first.")
    to_orbax = to == "orbax"
    if to_orbax:
        storage.require_local(out, "A model in the Orbax format")

    with start_job() as job:
        output = job.open_output(out, overwrite, multi_host=False)
        source = locate(model)
        output.protect([source.weights_folder])
        is_orbax = (source.folder / ORBAX_MANIFEST).exists()
        if is_orbax == to_orbax:
            raise InputError(f"{source.name} is in the {to} format already. Pass the other one as --to.")
        if to_orbax:
            checkpoint, places = _plan_orbax_layout(source)
            largest_file = 0
        else:
            checkpoint = Checkpoint(source).as_stored()
            converted = OrbaxFolder(source.folder)
            largest_file = converted.largest_file

        size = sum(spec.nbytes for spec in checkpoint.specs.values())
        with output.writing(size, largest_file) as folder, progress.task("Converting", size) as advance:
            digest_inputs = functools.partial(digest_tensors, checkpoint) if to_orbax else converted.digest_arrays
            cache = open_finished_shards([source], output.work, to, digest_inputs)
            try:
                if to_orbax:
                    write_orbax(folder, checkpoint, places, cache, advance)
                else:
                    converted.restore_files(folder, cache, advance)
            except InputError:
                storage.remove(cache.folder)  # The model is damaged, and once it is mended no shard can be reused.
                raise
            copy_side_files(source, folder)
            _carry_card_over(source, folder)
            write_record(folder, "convert", inputs=output.redact({"model": source.pinned}), format=to)
    return {"out": str(output.path), "format": to, "tensors": len(checkpoint.specs), "bytes": size}


def _plan_orbax_layout(source: Source) -> tuple[Checkpoint, dict[str, OrbaxLocation]]:
    """Opens a Hugging Face checkpoint, and returns it with each tensor's place in the Orbax folder.

    Experts stay as the files have them, so that those can be restored: one array for each, or the fused tensors.
    """
    from frism_jax.models.loading import identify, model_without_weights  # The other direction needs no Flax.

    identify(source)  # Refuses an unknown family before its weights are downloaded.
    check_required_adapter(source)
    checkpoint = Checkpoint(source)
    name_table = model_without_weights(checkpoint).table
    if not checkpoint.safetensors_files:
        raise InputError(
            f"{source.name} is in .bin files, which could not be restored. Write it as safetensors first: "
            "frism_jax.save(frism_jax.load(MODEL), OUT)."
        )
    places = {}
    for name, (rule, layer) in name_table.rules_by_name.items():
        part, path_in_part = _split_into_part(rule.path, layer)
        stored_name = checkpoint.expert_layout.stored_name(name)
        if stored_name != name:
            places[stored_name] = OrbaxLocation(part, f"experts/{stored_name.rpartition('.')[2]}")
        else:
            path = f"{path_in_part}/{expert_index(name)}" if rule.has_experts else path_in_part
            places[name] = OrbaxLocation(part, path, rule.axes, rule.ones)
    return checkpoint.as_stored(), places


def _split_into_part(path: str, layer: int | None) -> tuple[str, str]:
    """Returns the Orbax checkpoint that holds the parameter at `path`, and the parameter's path inside it.

    Each layer is one checkpoint, such as `decoder.layers.3`. So are the embedding, the head, and what is left of each
    top-level module.
    """
    module, _, inner_path = path.partition("/")
    if layer is not None:
        return f"{module}.layers.{layer}", inner_path.removeprefix("layers/")
    if path.startswith(("decoder/embed/", "decoder/head/")):
        submodule, _, leaf = inner_path.partition("/")
        return f"{module}.{submodule}", leaf
    return module, inner_path or module


def _carry_card_over(source: Source, folder: Path) -> None:
    """Copies a public model card, which still holds for the same model. Any other card is replaced by a plain one."""
    if _has_public_card(source):
        storage.copy_file(source.folder / CARD_FILE, folder / CARD_FILE)
    elif (source.folder / CARD_FILE).is_file():
        write_card(folder, _NOTE, [("original", source)], "finetune", {})


def _has_public_card(source: Source) -> bool:
    """Returns whether the card is on the Hub, or is as frism wrote it. A trainer's card may name private data."""
    card = source.folder / CARD_FILE
    if source.revision:
        return card.is_file()
    if not (source.weights_folder / RECORD_FILE).is_file():
        return False
    recorded = integrity.recorded_files(
        read_record(source.weights_folder), source.weights_folder, "editable_files"
    ).get(CARD_FILE)
    return recorded is not None and integrity.difference(card, recorded) is None
