"""`frism fuse`: turns several VLMs with one base into one language model that reads all their vision towers."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conversion import hosts, writer
from conversion.card import write_card
from conversion.checkpoint import Checkpoint
from conversion.output import Output
from conversion.record import REPORT_FILE
from conversion.shard_cache import digest_tensors
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.example import Example, image_paths
from frism_jax.jobs.finished_shards import open_finished_shards
from frism_jax.jobs.fuse.members import Members, open_members, read_check_examples
from frism_jax.jobs.fuse.settings import resolve_fusion
from frism_jax.jobs.merge import decide_merge
from frism_jax.jobs.merge.faults import size_faults
from frism_jax.jobs.merge.inputs import open_inputs
from frism_jax.jobs.merge.resuming import open_shard_cache
from frism_jax.jobs.preamble import PathLike, existing_paths, start_job
from frism_jax.merging.export import Export, stored_bytes
from frism_jax.merging.refusal import refuse
from frism_jax.methods.hooks import UserHooks
from frism_jax.methods.loading import load_model
from frism_jax.methods.recipe import MergeRecipe
from frism_jax.methods.visionfuse import compatibility
from frism_jax.methods.visionfuse.files import member_folder, without_decoder, write_fusion
from frism_jax.methods.visionfuse.options import FuseRecipe
from frism_jax.methods.visionfuse.report import fusion_page
from frism_jax.models.image_settings import store_image_options
from frism_jax.models.placement import place
from frism_jax.recipes import ImageOptions, read_recipe


def fuse(
    recipe: PathLike | None = None,
    *,
    out: PathLike,
    overwrite: bool = False,
    cache_dir: PathLike | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Writes the fused model and a report to `out`, and returns what `frism fuse --json` prints.

    `keys` override the recipe's; docs/recipes.md lists them. A member or the base may be a loaded `Model`.
    """
    with start_job() as job:
        keys = job.name_inputs(keys)
        settings, merge = job.resolve(lambda: resolve_fusion(read_recipe(recipe) | keys))
        cache = job.open_cache(cache_dir)
        output = job.open_output(out, overwrite, recipe=recipe)
        output.protect(existing_paths([settings.check_data]))
        examples = read_check_examples(settings)
        members = hosts.run_on_all(lambda: open_members(settings, merge, examples))
        output.protect([*image_paths(examples), *(source.weights_folder for _, source in members.parents)])
        # A member whose language model was frozen equals the base, so a delta of zero is no fault here.
        merge_inputs = open_inputs(merge, output, needs_deltas=False) if settings.merge_llm else None

        result = {
            **output.locations,
            "members": [checkpoint.source.name for checkpoint in members.checkpoints],
            "member_tokens": members.token_counts,
            "tokens": members.fused_token_count,
            "method": merge.method if merge_inputs else None,
            "scale": merge.scale if merge_inputs else None,
            **_check_family(members, examples, settings, merge, cache),
        }
        first_member = members.checkpoints[0]
        with output.writing(stored_bytes(first_member, merge.out_dtype)) as folder:
            if merge_inputs:
                decided = decide_merge(merge_inputs, merge, UserHooks(), cache, output.work)
                weights = decided.merged
                shard_cache = open_shard_cache(merge_inputs, decided.fitted, output.work)
            else:
                weights = _unchanged(first_member, merge.out_dtype)
                digest_inputs = functools.partial(digest_tensors, first_member)
                shard_cache = open_finished_shards([first_member.source], output.work, merge.out_dtype, digest_inputs)
            weights.write(folder, shard_cache)
            hosts.from_leader(lambda: _write_members(folder, members.checkpoints, settings, merge))
            if merge_inputs and len(members.checkpoints) > 1:  # The update's size is known once it has been written.
                refuse(size_faults(weights.total_norms, merge.scale), merge.force)
            result |= {"warnings": job.warnings, "seconds": job.seconds}
            if hosts.is_leader():
                _write_descriptions(output, members, settings, merge, result)
    return result


def _check_family(
    members: Members, examples: Sequence[Example], settings: FuseRecipe, merge: MergeRecipe, cache: Cache
) -> dict[str, Any]:
    """Runs as much of the compatibility check as `check` asks for, and returns the result's `from_base` and `pairs`."""
    if settings.check == "off":
        return {"from_base": [], "pairs": []}
    base = Checkpoint(members.base) if members.base else None
    findings = compatibility.weight_distances(members.checkpoints, base)
    refuse(list(compatibility.weight_faults(findings)), merge.force)
    if settings.check == "weights" or not findings["pairs"]:
        return findings

    def measure(index: int) -> compatibility.ImageAttention:
        """Only one member is in memory at a time: its weights are freed on return."""
        plan = members.plans[index]
        model = load_model(plan.checkpoint, *place(merge, plan.config))
        return compatibility.measure_image_attention(model, examples, settings.crop(index), merge.max_pixels, cache)

    cache.check_shared()
    attention = [measure(index) for index in range(len(members.plans))]
    for pair in findings["pairs"]:
        first, second = pair["members"]  # They count from 1.
        pair |= compatibility.token_similarity(attention[first - 1], attention[second - 1])
    for warning in compatibility.token_warnings(findings["pairs"]):
        progress.warn(warning)
    return findings


def _unchanged(checkpoint: Checkpoint, out_dtype: str | None) -> Export:
    """Returns an export that replaces no tensor."""
    return Export(checkpoint, (), lambda name, dtype: (), out_dtype, writer.MEMORY_BYTES)


def _write_members(
    folder: Path, members: Sequence[Checkpoint], settings: FuseRecipe, image_options: ImageOptions
) -> None:
    """Adds the later members' towers, the fusion's options and the image options to the first member's folder."""
    later_members = [] if settings.tokens == "first" else members[1:]
    # Without any of these the output is an ordinary model, which transformers can load.
    is_fused = bool(later_members or settings.max_tokens or settings.crop(0))
    towers = [(member.source, without_decoder(member)) for member in later_members]
    write_fusion(folder, settings.fusion_options if is_fused else None, towers)
    store_image_options(folder, members[0].source, image_options)
    for number, member in enumerate(later_members, 2):
        store_image_options(folder / member_folder(number), member.source, image_options)


def _write_descriptions(
    output: Output, members: Members, settings: FuseRecipe, merge: MergeRecipe, result: dict[str, Any]
) -> None:
    """Writes the card, and the record and the report: whole in the private folder, and redacted in the model's."""
    recipe = dataclasses.asdict(settings)
    output.write_records(
        "fuse",
        recipe=recipe,
        merge=merge.as_dict(),
        image_options=dataclasses.asdict(merge.image_options),
        inputs={"models": [source.pinned for _, source in members.parents]},
        result=result,
    )
    (output.private_partial / REPORT_FILE).write_text(fusion_page(result), encoding="utf-8")
    (output.partial / REPORT_FILE).write_text(fusion_page(output.redact(result)), encoding="utf-8")
    shown_keys = recipe | {"method": result["method"], "scale": result["scale"]}
    write_card(output.partial, "This model was fused with frism-jax.", members.parents, "merge", shown_keys)
