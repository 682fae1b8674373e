"""`frism train`: iGVLM, alignment on episodes, or plain fine-tuning, in one stage or several."""

import dataclasses
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conversion import hosts, storage
from conversion.card import write_card
from conversion.errors import InputError
from conversion.output import LOG_FOLDER, LOGS, Output
from conversion.reader import Checkpoint
from conversion.record import RECORD_FILE, REPORT_FILE
from conversion.source import source_at
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.conversations import read_training_examples
from frism_jax.data.example import Example, image_paths
from frism_jax.jobs.look import changes_figure
from frism_jax.jobs.train.adapter import write_lora
from frism_jax.jobs.train.initial_model import InitialModel
from frism_jax.jobs.train.staged_trainer import StagedTrainer
from frism_jax.merging.export import export_keeping_change, stored_bytes
from frism_jax.methods.igvlm.files import write_igvlm_adapter
from frism_jax.models.image_settings import store_image_options
from frism_jax.models.soft_prompt import write_soft_prompt
from frism_jax.processing.chat import Chat
from frism_jax.recipes import TrainRecipe, read_recipe
from frism_jax.recipes.training import as_recipe, read_stages
from frism_jax.report.page import Figure
from frism_jax.report.training import training_page
from frism_jax.training.stage_loader import StageLoader

_SHOWN_QUESTIONS = 4


def train(
    recipe: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Writes the trained model and a report to `out`, and returns what `frism train --json` prints.

    `keys` override the recipe's, in every stage; docs/training.md lists them.
    """
    began = time.monotonic()
    with progress.kept_warnings() as warnings:
        values = hosts.run_on_all(lambda: read_recipe(recipe))
        stages = read_stages(values, keys)
        hosts.check_same(stages=[dataclasses.asdict(stage) for stage in stages])
        own = [path for path in [storage.as_path(recipe or "")] if path.is_file()]
        cache, output = hosts.run_on_all(lambda: (Cache(cache_dir), Output(out, own, overwrite, together=True)))
        if stages[0].cache_tower:
            cache.check_shared()
        start = InitialModel(stages, {*values, *keys})
        output.protect([cache.root, *(source.home for source in start.sources.values())])
        lessons = [_lessons(stage, output) for stage in stages]
        plan, chat = start.plan(), start.chat
        courses = [
            StageLoader(plan, chat, examples, stage) if examples else None
            for stage, examples in zip(stages, lessons, strict=True)
        ]
        examples = [example for own in lessons for example in own]
        if plan.guide:
            plan.guide.warn_of_long(examples)
            if stages[0].method == "igvlm" and examples and not any(example.images for example in examples):
                raise InputError('No example has an image, so iGVLM has nothing to learn. Call the field "image".')

        with output.writing(
            0 if stages[0].as_adapter else stored_bytes(plan.checkpoint, stages[0].out_dtype)
        ) as folder:
            fingerprint = start.fingerprint()
            pupil = StagedTrainer(*start.load(examples), fingerprint)
            done = [
                pupil.learn(number, stage, course, cache, output.work)
                for number, (stage, course) in enumerate(zip(stages, courses, strict=True), 1)
            ]
            _write_model(folder, pupil, stages[0])
            figure = _picture(pupil, chat, examples)
            summaries = [{key: value for key, value in stage.items() if key != "history"} for stage in done]
            result: dict[str, Any] = {**output.locations, "method": stages[0].method, "stages": summaries}
            result |= {"warnings": warnings, "seconds": round(time.monotonic() - began, 1)}
            if hosts.is_leader():
                histories, recipes = [stage["history"] for stage in done], [*map(dataclasses.asdict, stages)]
                inputs = {name: source.pinned for name, source in start.sources.items()}
                inputs |= {"fingerprint": fingerprint}
                contents = {"stages": recipes, "image_options": dataclasses.asdict(stages[0].image_options)}
                output.write_records("train", **contents, inputs=inputs, result=result, history=histories)
                _write_reports(output, result, recipes, histories, figure)
                note = f"This was trained with frism-jax (method `{stages[0].method}`). `{RECORD_FILE}` has its stages."
                relation = "adapter" if stages[0].as_adapter else "finetune"
                write_card(folder, note, start.sources.items(), relation, as_recipe(stages))
    return result


def _write_reports(
    output: Output, result: dict[str, Any], recipes: list[dict[str, Any]], histories: list[Any], figure: Figure | None
) -> None:
    """The figure shows a training image and its questions, so only the private report has it."""
    storage.copy_folder(output.work / LOGS, output.private_partial / LOG_FOLDER)
    private_page = training_page(result, recipes, histories, figure)
    public_page = training_page(output.redact(result), output.redact(recipes), histories, None)
    (output.private_partial / REPORT_FILE).write_text(private_page, encoding="utf-8")
    (output.partial / REPORT_FILE).write_text(public_page, encoding="utf-8")


def _lessons(stage: TrainRecipe, output: Output) -> list[Example]:
    if stage.steps == 0:
        return []
    if not stage.data:
        raise InputError("There is no data to train on. Pass --data, or set data in each stage.")
    lessons = read_training_examples(stage)
    output.protect([*filter(Path.exists, [Path(stage.data).expanduser()]), *image_paths(lessons)])
    return lessons


def _write_model(folder: Path, pupil: StagedTrainer, settings: TrainRecipe) -> None:
    model = pupil.finished()
    if settings.as_adapter:
        write_lora(folder, model, pupil.loras)
    else:
        export_keeping_change(model, settings.out_dtype, pupil.changed).write(folder)
    hosts.from_leader(lambda: store_image_options(folder, model.checkpoint.source, settings))
    if settings.as_adapter:
        return
    hosts.from_leader(lambda: write_soft_prompt(folder, model.soft))
    if guide := model.guide:
        hosts.from_leader(lambda: write_igvlm_adapter(folder, guide, Checkpoint(source_at(folder)), model.table))


def _picture(pupil: StagedTrainer, chat: Chat, examples: Sequence[Example]) -> Figure | None:
    """Of the first training image that has several questions."""
    if not pupil.model.guide:
        return None
    asked: dict[str, dict[str, Example]] = {}
    for example in (example for example in examples if len(example.images) == 1):
        asked.setdefault(example.group, {})[example.question.partition("\n")[0]] = example
    if not (own := next((list(own.values()) for own in asked.values() if len(own) > 1), None)):
        return None
    return changes_figure(pupil.model, chat, own[0].images[0], [e.question for e in own[:_SHOWN_QUESTIONS]])[0]
