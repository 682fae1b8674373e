"""The steps with which every command but `verify` begins.

A command starts a `Job` and takes the steps that it needs, cheapest check first:

    with start_job() as job:
        keys = job.name_inputs(keys)
        settings = job.resolve(lambda: make_recipe(MyRecipe, read_recipe(recipe) | keys))
        cache = job.open_cache(cache_dir)
        output = job.open_output(out, overwrite, recipe=recipe)
        with output.writing() as folder:
            ...
        return {"warnings": job.warnings, "seconds": job.seconds}

Single-host and multi-host runs use the same code. This module imports neither Flax nor transformers, because a merge
that runs no model does without them.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from conversion import hosts, storage
from conversion.output import Output
from frism_jax import progress
from frism_jax.cache import Cache
from frism_jax.jobs.in_memory import InMemoryInputs
from frism_jax.methods.recipe import MergeRecipe

PathLike = str | os.PathLike[str]
Settings = TypeVar("Settings")


class Job:
    """One run of a command. `start_job` creates it.

    Attributes:
        warnings: Every message that `progress.warn` has been given since the job began. The list keeps growing.
    """

    def __init__(self, warnings: list[str], in_memory: InMemoryInputs) -> None:
        self.warnings = warnings
        self._in_memory = in_memory
        self._start_time = time.monotonic()
        self._cache: Cache | None = None

    @property
    def seconds(self) -> float:
        """The time since the job began, rounded to a tenth of a second."""
        return round(time.monotonic() - self._start_time, 1)

    def name_inputs(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `keys` with a name in place of each loaded `Model`, list of rows and `datasets.Dataset`.

        Until the job ends, `locate`, `Checkpoint` and the data readers resolve these names as they resolve paths, so
        the rest of a job deals with text alone.
        """
        return self._in_memory.replace_with_names(keys)

    def resolve(self, read_settings: Callable[[], Settings]) -> Settings:
        """Calls `read_settings` on every host, checks that all hosts got the same, and returns the result.

        The result is a recipe dataclass, or a list or tuple of them. Bad input on one host raises on all hosts.
        """
        settings = hosts.run_on_all(read_settings)
        recipes: Any = settings if isinstance(settings, list | tuple) else [settings]
        hosts.check_same(stages=len(recipes))
        for recipe in recipes:
            # A merge's keys are compared flat, as the user wrote them, so that the error names the one that differs.
            keys = recipe.as_dict() if isinstance(recipe, MergeRecipe) else dataclasses.asdict(recipe)
            hosts.check_same(**keys)
        return settings

    def open_cache(self, cache_dir: PathLike | None) -> Cache:
        """Returns the cache. A job whose hosts read one another's entries must also call its `check_shared`."""
        self._cache = hosts.run_on_all(lambda: Cache(cache_dir))
        return self._cache

    def open_output(
        self, out: PathLike, overwrite: bool, *, recipe: PathLike | None = None, multi_host: bool = True
    ) -> Output:
        """Checks the destination, and returns it without writing anything.

        It is refused if writing it would replace the recipe's file, the cache, or the checkpoint of a `Model` that
        the job was given. So call this after `name_inputs` and `open_cache`. Inputs that the job finds later go to
        `Output.protect`.

        Args:
            recipe: The job's recipe, which may be a file or the name of a shipped recipe.
            multi_host: False for a job that must run in a single process.
        """
        if not multi_host:
            hosts.require_single_process("This job")
        recipe_files = [path for path in existing_paths([recipe]) if path.is_file()]
        inputs = [*recipe_files, *self._in_memory.checkpoint_folders]
        output = hosts.run_on_all(lambda: Output(out, inputs, overwrite, multi_host))
        if self._cache is not None:
            output.protect([self._cache.root], "the cache")
        return output


@contextlib.contextmanager
def start_job() -> Iterator[Job]:
    """Starts the clock and collects warnings. The names of in-memory inputs are valid until the block ends."""
    with progress.collect_warnings() as warnings, contextlib.ExitStack() as registrations:
        yield Job(warnings, InMemoryInputs(registrations))


def existing_paths(names: Iterable[PathLike | None]) -> list[Path]:
    """Returns the files and folders among `names`, for `Output.protect`. The others are Hub ids, built-in or unset."""
    paths = [storage.as_path(name) for name in names if name]
    return [path for path in paths if path.exists()]
