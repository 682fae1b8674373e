"""What `eval`, `diagnose` and `search` share: the models that are questioned, and the folder of results."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion import hosts
from conversion.record import RECORD_FILE, REPORT_FILE, read_record, write_record
from conversion.source import Source
from conversion.tokens import thinking_tokens
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.data.example import Example
from frism_jax.evaluate.runner import Evaluator
from frism_jax.inference.generation_config import resolve_decoding
from frism_jax.jobs.preamble import Job, PathLike
from frism_jax.jobs.runnable import ModelLike, RunnableModel
from frism_jax.merging.thinking_tags import tags_merged_into, tags_of_donors
from frism_jax.processing.chat import ChatFormat, generation_settings
from frism_jax.recipes import EvalRecipe, GenerateRecipe, ImageOptions, make_recipe

Result = dict[str, Any]


class Candidate:
    """A model that is known to run and to accept every question. Its weights are not read yet.

    Args:
        examples: All that it will be asked.
        donors: The names of models that will be merged into it. Their thinking tags are recognised in its replies.
        batch_size: If it will also be trained, the batch size that its mesh must suit.
        accumulate: The number of parts in which such a batch is taken.
    """

    def __init__(
        self,
        model: RunnableModel,
        settings: EvalRecipe,
        examples: Sequence[Example] = (),
        donors: Iterable[str] = (),
        batch_size: int | None = None,
        accumulate: int = 1,
    ) -> None:
        self.label = model.label
        self.short_label = model.short_label
        self._model = model
        self._settings = settings
        model.choose_devices(settings, batch_size, accumulate)
        self._chat = ChatFormat(model.source, *model.architecture, settings.system)
        for example in examples:
            self._chat.check(example)
        model.check_same_on_all_hosts(examples)
        greedy = GenerateRecipe(sample=False, repetition_penalty=settings.repetition_penalty)
        self._decoding = resolve_decoding(generation_settings(model.source), greedy, model.source.name)
        self._thinking_tags = _thinking_tags(model.source, donors, settings.think_end)

    def evaluator(self, cache: Cache) -> Evaluator:
        """Loads the weights, and returns the object that asks the model questions."""
        return Evaluator(self._model.load(), self._chat, self._decoding, self._thinking_tags, self._settings, cache)


def _thinking_tags(source: Source, donors: Iterable[str], think_end: int | None) -> dict[int, str]:
    """Returns the tags that open and close a model's thinking, by token id. The key `think_end` replaces a donor's."""
    tags: dict[int, str] = {}
    if think_end is None:
        tags |= tags_merged_into(source) | tags_of_donors(donors)
    tags |= thinking_tokens(source)
    if source.adapter:
        tags |= thinking_tokens(source.adapter)
    if think_end is not None:
        tags[think_end] = "</think>"
    return tags


class Measurement:
    """The scoring of one model, or of two for comparison. Creating it finds the models and checks `out`.

    Attributes:
        models: The model and the one that it is compared with, as far as they are given.
    """

    def __init__(
        self,
        job: Job,
        model: ModelLike | None,
        against: ModelLike | None,
        out: PathLike | None,
        overwrite: bool,
        cache_dir: PathLike | None,
    ) -> None:
        self._job = job
        self.cache = job.open_cache(cache_dir)
        self._output = None if out is None else job.open_output(out, overwrite)
        self.models = hosts.run_on_all(lambda: [RunnableModel(name) for name in (model, against) if name is not None])
        self.cache.check_shared()

    def candidates(self, settings: EvalRecipe, examples: Sequence[Example], files: Iterable[Path]) -> list[Candidate]:
        """Checks each model against the settings and examples. The output must not replace the data's `files`."""
        self.protect(files)
        if len(self.models) > 1:
            settings = _with_stored_image_options(settings, [model.source for model in self.models])
        return [Candidate(model, settings, examples) for model in self.models]

    def protect(self, files: Iterable[Path]) -> None:
        """Refuses an output that would replace a model or one of `files`."""
        if self._output:
            model_folders = [folder for model in self.models for folder in model.source.input_folders]
            self._output.protect([*model_folders, *files])

    def finish(
        self, command: str, recipe: Mapping[str, Any], result: Result, write: Callable[[Path, Result], None]
    ) -> Result:
        """Returns `result` with the job's warnings and time.

        If the job has an output, `write(folder, result)` fills it, and the record is added.
        """
        result = result | {"warnings": self._job.warnings, "seconds": self._job.seconds}
        if not self._output:
            return result
        result |= {"out": str(self._output.path), "report": str(self._output.path / REPORT_FILE)}
        inputs = {role: model.pinned for role, model in zip(("model", "against"), self.models, strict=False)}
        with self._output.writing() as folder:
            if hosts.is_leader():
                write(folder, result)
                write_record(folder, command, recipe=recipe, inputs=inputs, result=result)
        return result


def _with_stored_image_options(settings: EvalRecipe, sources: Sequence[Source]) -> EvalRecipe:
    """Returns settings under which two models see the same pixels.

    Unless the user has set image options, both get those that the first model with any was made with.
    """
    if settings.image_options != ImageOptions():
        return settings
    # An adapter's folder comes before its base's.
    folders = [folder for source in sources for folder in reversed(source.input_folders)]
    for folder in folders:
        if not (folder / RECORD_FILE).is_file():
            continue
        stored = read_record(folder).get("image_options")
        if stored and any(value is not None for value in stored.values()):
            options = make_recipe(ImageOptions, stored)
            progress.log.info("Both models are shown images as one of them was made: %s.", options)
            return dataclasses.replace(settings, **dataclasses.asdict(options))
    return settings
