"""`frism fuse`: several VLMs on one base in, one language model that reads all their towers out."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from conversion import card, hosts, storage, writer
from conversion.output import REPORT_FILE, Output
from conversion.reader import Checkpoint
from conversion.record import write_record
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.example import image_paths
from frism_jax.evaluate import kinship
from frism_jax.jobs.fuse.members import Members, probes
from frism_jax.jobs.fuse.settings import resolve_fusion
from frism_jax.jobs.merge import make
from frism_jax.jobs.merge.customs import Customs
from frism_jax.jobs.merge.inputs import open_inputs
from frism_jax.merging.export import Export, stored_bytes
from frism_jax.models.fusion_files import without_decoder, write_fusion
from frism_jax.models.placement import place
from frism_jax.recipes import MergeRecipe, read_recipe
from frism_jax.recipes.fusion import FuseRecipe
from frism_jax.report.fusion import fusion_page


def fuse(
    recipe: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Writes the fused model and a report to `out`, and returns what `frism fuse --json` prints.

    `keys` override the recipe's; docs/visionfuse.md lists them.
    """
    began = time.monotonic()
    with progress.kept_warnings() as warnings:
        settings, merging = hosts.in_step(lambda: resolve_fusion(read_recipe(recipe) | keys))
        hosts.check_same(**dataclasses.asdict(settings))
        own = [path for name in (recipe, settings.check_data) if name and (path := storage.as_path(name)).exists()]
        cache, output = hosts.in_step(lambda: (Cache(cache_dir), Output(out, own, overwrite, together=True)))
        examples = probes(settings)
        members = hosts.in_step(lambda: Members(settings, merging, examples))
        output.protect([cache.root, *image_paths(examples), *(source.home for source in members.all_sources)])
        inputs = open_inputs(merging, output, needs_deltas=False) if settings.merge_llm else None

        result: dict[str, Any] = {"out": str(output.path), "report": str(output.path / REPORT_FILE)}
        result |= {"members": [source.name for source in members.sources], **members.token_counts}
        result |= {"method": merging.method if inputs else None, "scale": merging.scale if inputs else None}
        result |= _family_check(members, settings, merging, cache)
        with output.writing(stored_bytes(members.checkpoints[0], merging.out_dtype)) as folder:
            first, *others = members.checkpoints
            if inputs:
                merged = make(inputs, merging, Customs(None, None, None), cache, output.work).merged
            else:
                merged = Export(first, (), lambda name, dtype: (), merging.out_dtype, writer.MEMORY_BYTES)
            _write_model(folder, merged, others, settings)
            result |= {"warnings": warnings, "seconds": round(time.monotonic() - began, 1)}
            if hosts.is_leader():
                (folder / REPORT_FILE).write_text(fusion_page(result), encoding="utf-8")
                recipes = {"recipe": dataclasses.asdict(settings), "merge": dataclasses.asdict(merging)}
                roles = [("member" if own in members.sources else "base", own) for own in members.all_sources]
                card.credit(
                    folder, roles, "merge", recipes["recipe"] | {key: result[key] for key in ("method", "scale")}
                )
                pinned = {"models": [source.pinned for source in members.all_sources]}
                write_record(folder, "fuse", **recipes, inputs=pinned, result=result)
    return result


def _family_check(members: Members, settings: FuseRecipe, merging: MergeRecipe, cache: Cache) -> dict[str, Any]:
    """The members are loaded one after the other."""
    found: dict[str, Any] = {"from_base": [], "pairs": []}
    if settings.check != "off":
        found = kinship.distances(members.checkpoints, Checkpoint(members.base) if members.base else None)
    if settings.check == "all" and found["pairs"]:
        cache.check_shared()
        models = (place(merging, plan.config).load(plan.checkpoint) for plan in members.plans)
        gazes = [
            kinship.gaze(next(models), members.examples, settings.crop(number), merging.max_pixels, cache)
            for number in range(len(members.plans))
        ]
        for pair in found["pairs"]:
            pair |= kinship.likeness(*(gazes[number - 1] for number in pair["members"]))
    for doubt in kinship.doubts(found):
        progress.warn(doubt)
    return found


def _write_model(folder: Path, merged: Export, others: list[Checkpoint], settings: FuseRecipe) -> None:
    others = [] if settings.tokens == "first" else others
    is_plain = not (others or settings.max_tokens or settings.crop(0))
    note = "This model was fused with frism-jax."
    note += "" if is_plain else " Only frism-jax runs it: transformers would load the first tower alone."
    merged.write(folder, note)
    parts = [(own.source, without_decoder(own)) for own in others]
    hosts.from_leader(lambda: write_fusion(folder, None if is_plain else settings.fusion_options, parts))
