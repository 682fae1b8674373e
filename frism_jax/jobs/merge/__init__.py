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

from conversion import card, hosts, storage, writer
from conversion.output import LOG_FOLDER, LOGS, REPORT_FILE, Output
from conversion.record import write_record
from conversion.shelf import Shelf
from frism_jax import progress
from frism_jax.cache import Cache, digest
from frism_jax.jobs.merge.choosing import Choice, choose
from frism_jax.jobs.merge.customs import Customs
from frism_jax.jobs.merge.inputs import Inputs, open_inputs
from frism_jax.jobs.merge.methods import prepare
from frism_jax.jobs.merge.settings import idle_keys, resolve_recipe, runs_model, trains
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.export import Export, export_merge
from frism_jax.merging.left_out import whole_delta_report
from frism_jax.merging.streaming import Merger, Method
from frism_jax.parallel.mesh import all_devices, checked_shape
from frism_jax.recipes import MergeRecipe, to_yaml
from frism_jax.recipes.schedules import in_words
from frism_jax.report.merge import merge_page

if TYPE_CHECKING:
    from frism_jax.jobs.merge.calibration import Calibration
    from frism_jax.methods.frism import Gate, Loss
    from frism_jax.models.model import Model

RECIPE_FILE = "frism/recipe.yaml"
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
        InputError: The recipe, a model, the data or `out` cannot be used.
    """
    began = time.monotonic()
    customs = Customs(gate, loss, keys["method"] if callable(keys.get("method")) else None)
    with progress.kept_warnings() as warnings:
        keys |= {"method": "custom"} if customs.method else {}
        settings = hosts.in_step(lambda: resolve_recipe(recipe, keys, customs.names()))
        hosts.check_same(**dataclasses.asdict(settings))
        devices = len(all_devices())
        if settings.mesh:
            checked_shape(
                settings.mesh, devices, settings.batch_size if trains(settings) else None, settings.accumulate
            )
        own = [path for path in [storage.as_path(recipe or "")] if path.is_file()]
        cache, output = hosts.in_step(lambda: (Cache(cache_dir), Output(out, own, overwrite, together=True)))
        output.protect([cache.root], "the cache")
        if runs_model(settings):
            cache.check_shared()
        inputs = open_inputs(settings, output)
        with output.writing(inputs.output_bytes()) as folder:
            made = make(inputs, settings, customs, cache, output.work)
            return publish(made, folder, output, warnings, began)


@dataclasses.dataclass(frozen=True)
class Made:
    """A merge that is decided. Its tensors are computed when they are asked for."""

    inputs: Inputs
    customs: Customs
    calibration: "Calibration | None"
    choice: Choice
    merged: Export
    findings: Callable[[], dict[str, Any]]
    work: Path


def make(
    inputs: Inputs, settings: MergeRecipe, customs: Customs, cache: Cache, work: Path, vlm: "Model | None" = None
) -> Made:
    """Calibrates, trains and finds the scale, as far as the method does. `vlm` saves loading it again."""
    calibration = prepared = None
    if inputs.examples:
        from frism_jax.jobs.merge.calibration import calibrate

        calibration = calibrate(inputs, settings, cache, vlm)
    if settings.method != "frism":
        prepared = prepare(settings, inputs.alignment, customs, calibration)
    export = functools.partial(_export, inputs.alignment, settings, prepared.method if prepared else None)
    choice = choose(inputs, settings, calibration, customs, export, cache, work)
    return Made(inputs, customs, calibration, choice, export(choice), prepared.findings if prepared else dict, work)


def publish(made: Made, folder: Path, output: Output, warnings: list[str], began: float) -> dict[str, Any]:
    """Checks the merge on held-out examples, and writes it to `folder`, which will become `output`."""
    settings, calibration = made.inputs.pinned, made.calibration
    checks = calibration.check(made.merged, settings.kl_budget) if calibration else {}
    result: dict[str, Any] = {"out": str(output.path), "report": str(output.path / REPORT_FILE)}
    result |= _write(folder, made.merged, settings, made.choice, _shelf(made)) | checks | made.findings()
    result |= whole_delta_report(made.inputs.alignment, made.merged.totals)
    result |= {"warnings": warnings, "seconds": round(time.monotonic() - began, 1)}
    if hosts.is_leader():
        if made.choice.history:
            storage.copy_folder(made.work / LOGS, folder / LOG_FOLDER)
        _describe(folder, made, result)
    return result


def _describe(folder: Path, made: Made, result: dict[str, Any]) -> None:
    """Writes the report, the card's credits, the record and the recipe."""
    inputs, customs, choice, merged = made.inputs, made.customs, made.choice, made.merged
    samples = made.calibration.samples if made.calibration else []
    pinned, idle = dataclasses.asdict(inputs.pinned), idle_keys(inputs.pinned)
    shown = {key: value for key, value in pinned.items() if key not in idle}
    changes = {slot: merged.totals[inputs.alignment.vlm.names[slot]] for slot in inputs.alignment.slots}
    page = merge_page(shown, result, choice.history, choice.gates, changes, samples)
    (folder / REPORT_FILE).write_text(page, encoding="utf-8")
    card.credit(folder, inputs.parents, "adapter" if inputs.pinned.adapter_rank else "merge", shown)
    record = {"recipe": pinned, "custom": customs.names(), "inputs": inputs.fingerprints()}
    write_record(folder, "merge", **record, result=result, history=choice.history)
    custom = "".join(f"# A custom {name} was used, which this file cannot hold.\n" for name in customs.names())
    (folder / RECIPE_FILE).write_text(custom + to_yaml(inputs.pinned), encoding="utf-8")


def _export(alignment: Alignment, settings: MergeRecipe, method: Method | None, choice: Choice) -> Export:
    if choice.gates:
        method = choice.gates.method(functools.partial(alignment.by_donor, "weight", settings.weight))
    assert method
    if not settings.adapter_rank:
        return export_merge(Merger(alignment, method), choice.scale, settings.out_dtype)
    from frism_jax.merging.low_rank import AdapterExport

    return AdapterExport(Merger(alignment, method), choice.scale, settings.adapter_rank)


def _shelf(made: Made) -> Shelf | None:
    """None where a kept shard would not do: IP-Merging scores as it writes, and a user's method may have state."""
    inputs, choice = made.inputs, made.choice
    if inputs.pinned.method in ("ip_merging", "custom"):
        return None
    files = hosts.from_leader(lambda: digest([storage.stamps(source.home) for _, source in inputs.parents]))
    gates = choice.gates and choice.gates.checksum()
    decided = digest(choice.scale, gates, made.findings(), files, writer.SHARD_BYTES, hosts.version("frism-jax"))
    return Shelf(made.work, digest(inputs.pinned, decided))


def _write(folder: Path, merged: Export, settings: MergeRecipe, choice: Choice, shelf: Shelf | None) -> dict[str, Any]:
    note = (
        f"This model is a merge made with frism-jax (method `{settings.method}`, scale {in_words(choice.scale)}). "
        f"`{RECIPE_FILE}` names its inputs, and `{REPORT_FILE}` shows what changed."
    )
    written = merged.write(folder, note, shelf)
    if choice.gates:
        choice.gates.save(folder)
    total = merged.total
    energy = total.update / total.delta if total.delta else None
    if settings.method == "ip_merging" and (energy or 0) < _NEXT_TO_NONE:
        progress.warn(
            "IP-Merging let in next to none of the delta. Check --vlm-base; lower ip_threshold, or set ip_top, "
            "to choose more matrices; lower ip_power to let more through."
        )
    elif not total.update:
        progress.warn("The merge adds nothing to any tensor. Check scale, weight and the order of the bases.")
    return {
        "method": settings.method,
        "scale": choice.scale,
        "selected_energy": energy,
        "tensors": len(merged.totals),
        "kl_budget": settings.kl_budget,
        "whole_delta_fits": choice.whole_delta_fits,
        "gate_count": choice.gate_count,
        **written,
    }
