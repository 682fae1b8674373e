"""`frism fuse`: several VLMs on one base in, one language model that reads all their towers out."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from conversion import hosts, storage, writer
from conversion.card import write_card
from conversion.output import Output
from conversion.reader import Checkpoint
from conversion.record import REPORT_FILE
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.example import image_paths
from frism_jax.jobs.fuse.members import Members, probes
from frism_jax.jobs.fuse.settings import resolve_fusion
from frism_jax.jobs.merge import decide_merge
from frism_jax.jobs.merge.faults import size_faults
from frism_jax.jobs.merge.inputs import open_inputs
from frism_jax.jobs.merge.user_hooks import UserHooks
from frism_jax.merging.export import Export, stored_bytes
from frism_jax.merging.refusal import refuse
from frism_jax.methods.loading import load_model
from frism_jax.methods.visionfuse import compatibility
from frism_jax.methods.visionfuse.files import member_folder, without_decoder, write_fusion
from frism_jax.methods.visionfuse.options import FuseRecipe
from frism_jax.methods.visionfuse.report import fusion_page
from frism_jax.models.image_settings import store_image_options
from frism_jax.models.placement import place
from frism_jax.recipes import ImageOptions, MergeRecipe, read_recipe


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
        settings, merging = hosts.run_on_all(lambda: resolve_fusion(read_recipe(recipe) | keys))
        hosts.check_same(**dataclasses.asdict(settings))
        own = [path for name in (recipe, settings.check_data) if name and (path := storage.as_path(name)).exists()]
        cache, output = hosts.run_on_all(lambda: (Cache(cache_dir), Output(out, own, overwrite, together=True)))
        examples = probes(settings)
        members = hosts.run_on_all(lambda: Members(settings, merging, examples))
        output.protect([cache.root, *image_paths(examples), *(source.home for source in members.all_sources)])
        inputs = open_inputs(merging, output, needs_deltas=False) if settings.merge_llm else None

        result: dict[str, Any] = dict(output.locations)
        result |= {"members": [source.name for source in members.sources], **members.token_counts}
        result |= {"method": merging.method if inputs else None, "scale": merging.scale if inputs else None}
        result |= _family_check(members, settings, merging, cache)
        with output.writing(stored_bytes(members.checkpoints[0], merging.out_dtype)) as folder:
            first = members.checkpoints[0]
            if inputs:
                merged = decide_merge(inputs, merging, UserHooks(None, None, None), cache, output.work).merged
            else:
                merged = Export(first, (), lambda name, dtype: (), merging.out_dtype, writer.MEMORY_BYTES)
            _write_model(folder, merged, members.checkpoints, settings, merging)
            if inputs and len(members.checkpoints) > 1:
                refuse(size_faults(merged.total, merging.scale), merging.force)
            result |= {"warnings": warnings, "seconds": round(time.monotonic() - began, 1)}
            if hosts.is_leader():
                recipes = {"recipe": dataclasses.asdict(settings), "merge": dataclasses.asdict(merging)}
                recipes["image_options"] = dataclasses.asdict(merging.image_options)
                pinned = {"models": [source.pinned for source in members.all_sources]}
                output.write_records("fuse", **recipes, inputs=pinned, result=result)
                (output.private_partial / REPORT_FILE).write_text(fusion_page(result), encoding="utf-8")
                (folder / REPORT_FILE).write_text(fusion_page(output.redact(result)), encoding="utf-8")
                roles = [("member" if source in members.sources else "base", source) for source in members.all_sources]
                shown = recipes["recipe"] | {key: result[key] for key in ("method", "scale")}
                write_card(folder, "This model was fused with frism-jax.", roles, "merge", shown)
    return result


def _family_check(members: Members, settings: FuseRecipe, merging: MergeRecipe, cache: Cache) -> dict[str, Any]:
    """The members are loaded one after the other."""
    found: dict[str, Any] = {"from_base": [], "pairs": []}
    if settings.check != "off":
        found = compatibility.weight_distances(members.checkpoints, Checkpoint(members.base) if members.base else None)
    refuse(list(compatibility.weight_faults(found)), merging.force)
    if settings.check == "all" and found["pairs"]:
        cache.check_shared()
        models = (load_model(plan.checkpoint, *place(merging, plan.config)) for plan in members.plans)
        gazes = [
            compatibility.measure_image_attention(
                next(models), members.examples, settings.crop(number), merging.max_pixels, cache
            )
            for number in range(len(members.plans))
        ]
        for pair in found["pairs"]:
            pair |= compatibility.token_similarity(*(gazes[number - 1] for number in pair["members"]))
    for doubt in compatibility.token_warnings([p for p in found["pairs"] if "token_cosine" in p]):
        progress.warn(doubt)
    return found


def _write_model(
    folder: Path, merged: Export, members: list[Checkpoint], settings: FuseRecipe, options: ImageOptions
) -> None:
    others = [] if settings.tokens == "first" else members[1:]
    is_plain = not (others or settings.max_tokens or settings.crop(0))
    merged.write(folder)

    def write_members() -> None:
        parts = [(member.source, without_decoder(member)) for member in others]
        write_fusion(folder, None if is_plain else settings.fusion_options, parts)
        store_image_options(folder, members[0].source, options)
        for number, member in enumerate(others, 2):
            store_image_options(folder / member_folder(number), member.source, options)

    hosts.from_leader(write_members)
