"""`frism merge`: a VLM, donors and their bases in, a Hugging Face folder or a LoRA adapter out.

What runs a model or decomposes a matrix is imported when it is needed: Flax and transformers take longer to
import than a small merge takes to stream.
"""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conversion import hosts, storage, writer
from conversion.card import write_card
from conversion.files import hash_files
from conversion.model_files import model_files
from conversion.output import LOG_FOLDER, LOGS, Output
from conversion.record import RECIPE_FILE, REPORT_FILE
from conversion.shard_cache import ShardCache
from frism_jax import progress
from frism_jax.cache import Cache, code_version, digest
from frism_jax.jobs.merge.choosing import Choice, choose
from frism_jax.jobs.merge.faults import size_faults
from frism_jax.jobs.merge.inputs import MergeInputs, open_inputs
from frism_jax.jobs.merge.methods import prepare
from frism_jax.jobs.merge.resuming import digest_inputs
from frism_jax.jobs.merge.settings import idle_keys, resolve_recipe, runs_model, trains
from frism_jax.jobs.merge.user_hooks import UserHooks
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.export import Export, export_merge
from frism_jax.merging.left_out import whole_delta_report
from frism_jax.merging.refusal import refuse
from frism_jax.merging.streaming import StreamingMerger, TensorUpdate
from frism_jax.merging.thinking import tags_to_record
from frism_jax.parallel.mesh import all_devices, checked_shape
from frism_jax.recipes import ImageOptions, MergeRecipe, to_yaml
from frism_jax.recipes.schedules import format_schedule
from frism_jax.report.merge import measured_sections, merge_page

if TYPE_CHECKING:
    from frism_jax.jobs.merge.calibration import Calibration
    from frism_jax.methods.frism.objective import Gate, Loss
    from frism_jax.models.model import Model

_NEXT_TO_NONE = 1e-3


def merge(
    recipe: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    gate: "Gate | None" = None,
    loss: "Loss | None" = None,
    **keys: Any,
) -> dict[str, Any]:
    """Merges, writes the model and its report to `out`, and returns what `frism merge --json` prints.

    Args:
        recipe: A YAML file, ours or in mergekit's format, or the name of a shipped recipe.
        gate: Your own gate function, in place of the recipe's `gating`.
        loss: Your own function from `Terms` to a scalar, in place of FRISM's loss.
        **keys: Recipe keys, which override the recipe. `method` may also be your own function from a `Tensor`
            to what should be added to it at scale 1.

    Raises:
        InputError: The recipe, a model, the data or `out` cannot be used, or the merge is known to be bad.
            `force=True` writes such a merge anyway, and reuses the work that was finished.
    """
    began = time.monotonic()
    customs = UserHooks(gate, loss, keys["method"] if callable(keys.get("method")) else None)
    with progress.kept_warnings() as warnings:
        keys |= {"method": "custom"} if customs.method else {}
        settings = hosts.run_on_all(lambda: resolve_recipe(recipe, keys, customs.names()))
        hosts.check_same(**dataclasses.asdict(settings))
        devices = len(all_devices())
        if settings.mesh:
            checked_shape(
                settings.mesh, devices, settings.batch_size if trains(settings) else None, settings.accumulate
            )
        own = [path for path in [storage.as_path(recipe or "")] if path.is_file()]
        cache, output = hosts.run_on_all(lambda: (Cache(cache_dir), Output(out, own, overwrite, together=True)))
        output.protect([cache.root], "the cache")
        if runs_model(settings):
            cache.check_shared()
        inputs = open_inputs(settings, output)
        with output.writing(inputs.output_bytes(), inputs.gates_bytes()):
            made = decide_merge(inputs, settings, customs, cache, output.work)
            return export_and_report(made, output, warnings, began)


@dataclasses.dataclass(frozen=True)
class DecidedMerge:
    """A merge that is decided. Its tensors are computed when they are asked for."""

    inputs: MergeInputs
    customs: UserHooks
    calibration: "Calibration | None"
    choice: Choice
    merged: Export
    findings: Callable[[], dict[str, Any]]
    work: Path


def decide_merge(
    inputs: MergeInputs, settings: MergeRecipe, customs: UserHooks, cache: Cache, work: Path, vlm: "Model | None" = None
) -> DecidedMerge:
    """Calibrates, trains and finds the scale, as far as the method does. `vlm` saves loading it again."""
    calibration = prepared = None
    if inputs.examples:
        from frism_jax.jobs.merge.calibration import calibrate

        calibration = calibrate(inputs, settings, cache, vlm)
    if settings.method != "frism":
        prepared = prepare(settings, inputs.alignment, customs, calibration)
    export = functools.partial(_export, inputs.alignment, settings, prepared.method if prepared else None)
    choice = choose(inputs, settings, calibration, customs, export, cache, work)
    return DecidedMerge(
        inputs, customs, calibration, choice, export(choice), prepared.findings if prepared else dict, work
    )


def export_and_report(
    made: DecidedMerge, output: Output, warnings: list[str], began: float, was_scored: bool = False
) -> dict[str, Any]:
    """Checks the merge on held-out examples, and writes it to `output`, which must be open for writing.

    `was_scored` says that the merge was run with the recipe's image options even if it needed no calibration.
    """
    settings, calibration, folder = made.inputs.pinned, made.calibration, output.partial
    image_options = settings.image_options if was_scored or calibration or settings.gates else ImageOptions()
    checks = calibration.check(made.merged, settings, made.choice.scale) if calibration else {}
    written = made.merged.write(folder, _shelf(made))
    if not calibration:
        refuse(size_faults(made.merged.total, made.choice.scale), settings.force)
    if made.choice.gates:
        made.choice.gates.save(folder)
    result: dict[str, Any] = output.locations | _summary(made.merged, settings, made.choice)
    result |= written | checks | made.findings()
    result |= whole_delta_report(made.inputs.alignment, made.merged.totals)
    result |= {"warnings": warnings, "seconds": round(time.monotonic() - began, 1)}
    if hosts.is_leader():
        if image_options != ImageOptions():
            from frism_jax.models.image_settings import store_image_options

            store_image_options(folder, made.inputs.alignment.vlm.checkpoint.source, settings)
        if made.choice.history:
            storage.copy_folder(made.work / LOGS, output.private_partial / LOG_FOLDER)
        _describe(output, made, result, image_options)
    return result


def _describe(output: Output, made: DecidedMerge, result: dict[str, Any], image_options: ImageOptions) -> None:
    """Writes the card, and the record, the recipe and the report: whole in private, and redacted in the model."""
    inputs, choice, settings = made.inputs, made.choice, made.inputs.pinned
    recipe = dataclasses.asdict(settings)
    contents = {"recipe": recipe, "custom": made.customs.names(), "inputs": inputs.fingerprints()}
    contents["thinking_tokens"] = tags_to_record(source for role, source in inputs.parents if role in ("vlm", "donor"))
    contents["image_options"] = dataclasses.asdict(image_options)
    output.write_records("merge", **contents, result=result, history=choice.history)
    (output.private_partial / RECIPE_FILE).write_text(to_yaml(recipe), encoding="utf-8")
    (output.partial / RECIPE_FILE).write_text(to_yaml(output.redact(recipe)), encoding="utf-8")

    idle = idle_keys(settings)
    shown = {key: value for key, value in recipe.items() if key not in idle}
    changes = {slot: made.merged.totals[inputs.alignment.vlm.names[slot]] for slot in inputs.alignment.slots}
    measured = measured_sections(result, choice.history, choice.gates, settings.max_new_tokens)
    samples = made.calibration.samples if made.calibration else []
    private_page = merge_page(shown, result, measured, changes, samples)
    public_page = merge_page(output.redact(shown), output.redact(result), measured, changes)
    (output.private_partial / REPORT_FILE).write_text(private_page, encoding="utf-8")
    (output.partial / REPORT_FILE).write_text(public_page, encoding="utf-8")

    kind = "LoRA adapter" if settings.adapter_rank else "model"
    note = (
        f"This {kind} is a merge made with frism-jax (method `{settings.method}`, scale {format_schedule(choice.scale)}). "
        f"`{RECIPE_FILE}` has its settings, and `{REPORT_FILE}` shows what changed."
    )
    write_card(output.partial, note, inputs.parents, "adapter" if settings.adapter_rank else "merge", shown)


def _export(alignment: Alignment, settings: MergeRecipe, method: TensorUpdate | None, choice: Choice) -> Export:
    if choice.gates:
        method = choice.gates.method(functools.partial(alignment.by_donor, "weight", settings.weight))
    assert method
    if not settings.adapter_rank:
        return export_merge(StreamingMerger(alignment, method), choice.scale, settings.out_dtype)
    from frism_jax.merging.low_rank import AdapterExport

    return AdapterExport(StreamingMerger(alignment, method), choice.scale, settings.adapter_rank)


def _shelf(made: DecidedMerge) -> ShardCache | None:
    """None where a kept shard would not do: IP-Merging scores as it writes, and a user's method may have state."""
    inputs, choice = made.inputs, made.choice
    if inputs.pinned.method in ("ip_merging", "custom"):
        return None

    def digest_files() -> str:
        sources = [source for _, source in inputs.parents]
        return digest([(storage.stamps(source.home), hash_files(model_files(source))) for source in sources])

    gates = choice.gates and choice.gates.checksum()
    decided = choice.scale, gates, made.findings(), hosts.from_leader(digest_files), writer.SHARD_BYTES, code_version()
    key = digest(inputs.pinned.run_key(), decided)
    return ShardCache(made.work, key, functools.partial(digest_inputs, inputs.alignment))


def _summary(merged: Export, settings: MergeRecipe, choice: Choice) -> dict[str, Any]:
    total = merged.total
    energy = total.update / total.delta if total.delta else None
    if settings.method == "ip_merging" and (energy or 0) < _NEXT_TO_NONE:
        progress.warn(
            "IP-Merging let in next to none of the delta. Check --vlm-base; lower ip_threshold, or set ip_top, "
            "to choose more matrices; lower ip_power to let more through."
        )
    return {
        "method": settings.method,
        "scale": choice.scale,
        "selected_energy": energy,
        "tensors": len(merged.totals),
        "kl_budget": settings.kl_budget,
        "whole_delta_fits": choice.whole_delta_fits,
        "gate_count": choice.gate_count,
    }
