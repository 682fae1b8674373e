"""Writes what a training leaves: the model or its PEFT adapter, the records, the reports and the model card."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from conversion import hosts, storage
from conversion.card import write_card
from conversion.output import LOG_FOLDER, WORK_LOG_FOLDER, Output
from conversion.record import RECORD_FILE, REPORT_FILE
from conversion.source import Source
from frism_jax.jobs.train.peft_export import write_lora
from frism_jax.jobs.train.settings import as_recipe
from frism_jax.jobs.train.staged_trainer import StagedTrainer
from frism_jax.merging.export import export_keeping_change
from frism_jax.models.image_settings import store_image_options
from frism_jax.models.soft_prompt import write_soft_prompt
from frism_jax.recipes.training import TrainRecipe
from frism_jax.report.page import Section
from frism_jax.report.training import training_page
from frism_jax.training.state import History


def write_model(output: Output, trainer: StagedTrainer, settings: TrainRecipe) -> None:
    """Writes the trained weights, with any soft prompt and image adapter, or else the PEFT adapter. All hosts help."""
    folder = output.partial
    model = trainer.model_to_write()
    if settings.as_adapter:
        write_lora(folder, model, trainer.lora_deltas)
    else:
        export = export_keeping_change(model, settings.out_dtype, trainer.trained_weights)
        # It may have become float32, which needs more space than was checked before the training.
        output.check_disk_space(export.size)
        export.write(folder)
    hosts.from_leader(lambda: store_image_options(folder, model.checkpoint.source, settings))
    if not settings.as_adapter:
        hosts.from_leader(lambda: write_soft_prompt(folder, model.soft))
        hosts.from_leader(lambda: model.image_encoder.save(model, folder, settings.out_dtype))


def write_documents(
    output: Output,
    stages: Sequence[TrainRecipe],
    sources: Mapping[str, Source],
    fingerprint: str,
    result: dict[str, Any],
    histories: Sequence[History],
    private_sections: Sequence[Section],
) -> None:
    """Writes the records, the logs, the reports and the model card. Only the first host calls this.

    `private_sections` may show training data, so only the report in the private folder has them.
    """
    settings = stages[0]
    recipes = [dataclasses.asdict(stage) for stage in stages]
    output.write_records(
        "train",
        stages=recipes,
        image_options=dataclasses.asdict(settings.image_options),
        inputs={key: source.pinned for key, source in sources.items()} | {"fingerprint": fingerprint},
        result=result,
        history=histories,
    )
    storage.copy_folder(output.work / WORK_LOG_FOLDER, output.private_partial / LOG_FOLDER)

    private_page = training_page(result, recipes, histories, private_sections)
    public_page = training_page(output.redact(result), output.redact(recipes), histories)
    (output.private_partial / REPORT_FILE).write_text(private_page, encoding="utf-8")
    (output.partial / REPORT_FILE).write_text(public_page, encoding="utf-8")

    note = f"This was trained with frism-jax (method `{settings.method}`). `{RECORD_FILE}` has its stages."
    relation = "adapter" if settings.as_adapter else "finetune"
    write_card(output.partial, note, sources.items(), relation, as_recipe(stages))
