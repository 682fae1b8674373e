"""The models that `eval`, `diagnose` and `search` put questions to, and the folder that a measurement leaves."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion import hosts
from conversion.adapter import locate_runnable
from conversion.output import REPORT_FILE, Output
from conversion.record import RECORD_FILE, read_record, write_record
from conversion.source import Source
from conversion.tokens import thinking_tokens
from frism_jax import progress
from frism_jax.cache import Cache, digest
from frism_jax.data.example import Example
from frism_jax.evaluate.runner import Evaluator
from frism_jax.inference.generation_config import decoding
from frism_jax.merging.thinking import tags_merged_into, tags_of_donors
from frism_jax.methods.loading import load_model
from frism_jax.models.loading import identify, open_checkpoint
from frism_jax.models.placement import place
from frism_jax.processing.chat import Chat, generation_settings
from frism_jax.recipes import EvalRecipe, GenerateRecipe, ImageOptions, make_recipe

Name = str | os.PathLike[str]
Result = dict[str, Any]


class Candidate:
    """A model that is known to run and to take every question. Its weights are not read yet."""

    def __init__(
        self, source: Source, settings: EvalRecipe, examples: Sequence[Example], donors: Iterable[str] = (), *batch: int
    ) -> None:
        """`donors` will be merged into it. `batch` is the size and the parts of a batch that the mesh must suit."""
        family, config = identify(source)
        self.source, self._settings, self._placement = source, settings, place(settings, config, *batch)
        self._chat = Chat(source, family, config, settings.system)
        for example in examples:
            self._chat.check(example)
        asked = digest([(example.question, example.group) for example in examples])
        hosts.check_same(**dataclasses.asdict(settings), model=source.pinned, questions=asked)
        greedy = GenerateRecipe(sample=False, repetition_penalty=settings.repetition_penalty)
        self._rules = decoding(generation_settings(source), greedy, source.name)
        self._thinking = {} if settings.think_end is not None else tags_merged_into(source) | tags_of_donors(donors)
        self._thinking |= thinking_tokens(source) | (thinking_tokens(source.adapter) if source.adapter else {})
        self._thinking |= {} if settings.think_end is None else {settings.think_end: "</think>"}

    def examiner(self, cache: Cache) -> Evaluator:
        model = load_model(open_checkpoint(self.source), *self._placement)
        return Evaluator(model, self._chat, self._rules, self._thinking, self._settings, cache)


def _with_stored_image_options(settings: EvalRecipe, sources: Sequence[Source]) -> EvalRecipe:
    """Two models are compared on the same pixels: by default with the image options that either was made with."""
    if settings.image_options != ImageOptions():
        return settings
    homes = [home for source in sources for home in reversed(source.homes) if (home / RECORD_FILE).is_file()]
    for record in map(read_record, homes):
        stored = record.get("image_options")
        if stored and any(value is not None for value in stored.values()):
            options = make_recipe(ImageOptions, stored)
            progress.log.info("Both models are shown images as one of them was made: %s.", options)
            return dataclasses.replace(settings, **dataclasses.asdict(options))
    return settings


class Measurement:
    """Of a model, and maybe of another to compare it with. It finds them, and checks `out`, before any work."""

    def __init__(
        self, model: Name | None, against: Name | None, out: Name | None, overwrite: bool, cache_dir: Name | None
    ) -> None:
        self._began, self.cache = time.monotonic(), Cache(cache_dir)
        self._output = None if out is None else Output(out, overwrite=overwrite, together=True)
        self.sources = hosts.run_on_all(
            lambda: [locate_runnable(name) for name in (model, against) if name is not None]
        )
        self.cache.check_shared()

    def candidates(self, settings: EvalRecipe, examples: Sequence[Example], files: Iterable[Path]) -> list[Candidate]:
        """`files` are those of the data, which the output must not replace."""
        self.protect(files)
        if len(self.sources) > 1:
            settings = _with_stored_image_options(settings, self.sources)
        return [Candidate(source, settings, examples) for source in self.sources]

    def protect(self, files: Iterable[Path]) -> None:
        """Refuses an output that would replace the cache, a model or one of `files`."""
        if self._output:
            self._output.protect([self.cache.root, *(home for source in self.sources for home in source.homes), *files])

    def finish(
        self, command: str, recipe: Mapping[str, Any], result: Result, write: Callable[[Path, Result], None]
    ) -> Result:
        """The whole result. With an `out`, `write` fills the folder, which also gets the record."""
        result = result | {"seconds": round(time.monotonic() - self._began, 1)}
        if output := self._output:
            result |= {"out": str(output.path), "report": str(output.path / REPORT_FILE)}
            with output.writing() as folder:
                if hosts.is_leader():
                    write(folder, result)
                    inputs = dict(zip(("model", "against"), (own.pinned for own in self.sources), strict=False))
                    write_record(folder, command, recipe=recipe, inputs=inputs, result=result)
        return result
