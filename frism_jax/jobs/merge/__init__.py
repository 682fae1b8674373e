"""`frism merge`: a VLM, a donor and the donor's base in, a Hugging Face folder out."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from conversion.output import REPORT_FILE, Output, write_record
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.jobs.merge.calibration import Calibration, calibrate
from frism_jax.jobs.merge.choosing import Choice, choose
from frism_jax.jobs.merge.inputs import Inputs, open_inputs, resolve_recipe
from frism_jax.jobs.merge.learning import Customs
from frism_jax.merging.export import export_merge
from frism_jax.methods.frism import Gate, Loss
from frism_jax.recipes import MergeRecipe, to_yaml
from frism_jax.report.merge import merge_page

RECIPE_FILE = "frism/recipe.yaml"


def merge(
    recipe: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    gate: Gate | None = None,
    loss: Loss | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Merges, writes the model and its report to `out`, and returns what `frism merge --json` prints.

    Args:
        recipe: A YAML file or the name of a shipped recipe.
        gate: Your own gate function, in place of the recipe's `gating`.
        loss: Your own function from `Terms` to a scalar, in place of FRISM's loss.
        **keys: Recipe keys, which override the recipe.

    Raises:
        InputError: The recipe, a model, the data or `out` cannot be used.
    """
    began = time.monotonic()
    customs = Customs(gate, loss)
    with progress.kept_warnings() as warnings:
        settings = resolve_recipe(recipe, keys, customs.names())
        cache = Cache(cache_dir)
        output = Output(out, [Path(recipe)] if recipe and Path(recipe).is_file() else [], overwrite)
        output.protect([cache.root], "the cache")
        inputs = open_inputs(settings, output)
        with output.writing() as folder:
            calibration = calibrate(inputs, settings, cache)
            choice = choose(inputs, settings, calibration, customs, cache, output.work)
            result: dict[str, Any] = {"out": str(output.path), "report": str(output.path / REPORT_FILE)}
            result |= _export(folder, inputs, settings, choice, calibration)
            result |= {"warnings": warnings, "seconds": round(time.monotonic() - began, 1)}
            pinned = inputs.pin(settings)
            samples = calibration.samples if calibration else []
            page = merge_page(pinned, result, choice.history, choice.gates, inputs.survey, samples)
            (folder / REPORT_FILE).write_text(page, encoding="utf-8")
            write_record(
                folder,
                "merge",
                recipe=dataclasses.asdict(pinned),
                custom=customs.names(),
                inputs=inputs.fingerprints(),
                result=result,
                history=choice.history,
            )
            custom = "".join(f"# A custom {name} was used, which this file cannot hold.\n" for name in customs.names())
            (folder / RECIPE_FILE).write_text(custom + to_yaml(pinned), encoding="utf-8")
    return result


def _export(
    folder: Path, inputs: Inputs, settings: MergeRecipe, choice: Choice, calibration: Calibration | None
) -> dict[str, Any]:
    """Checks the merged weights on the held-out examples, then writes them."""
    merged = export_merge(inputs.alignment, choice.gates, choice.scale, settings.out_dtype)
    checks = calibration.check(merged, settings.kl_budget) if calibration else {}
    note = (
        f"This model is a merge made with frism-jax (method `{settings.method}`, scale {choice.scale:.4g}). "
        f"`{RECIPE_FILE}` names its inputs, and `{REPORT_FILE}` shows what changed."
    )
    energy = merged.write(folder, note) / inputs.survey.energy
    if choice.gates:
        choice.gates.save(folder)
    return {
        "method": settings.method,
        "scale": choice.scale,
        "energy": energy,
        "kl_budget": settings.kl_budget,
        "whole_delta_fits": choice.whole_delta_fits,
        "gate_count": choice.gate_count,
        **checks,
    }
