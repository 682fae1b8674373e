"""A model that a job only runs, given by its name or as a loaded `Model`."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from conversion import hosts
from conversion.adapter import locate_runnable
from conversion.errors import InputError
from conversion.source import Source
from frism_jax.cache import digest
from frism_jax.data.example import Example
from frism_jax.jobs.preamble import PathLike
from frism_jax.methods.loading import load_model
from frism_jax.models.family import Family, ModelConfig
from frism_jax.models.loading import identify, open_checkpoint
from frism_jax.models.model import Model
from frism_jax.models.placement import Placement, place
from frism_jax.recipes import DeviceOptions

ModelLike = PathLike | Model
_DIGEST_DIGITS = 16


class RunnableModel:
    """Finds a model without reading its weights, so that a job can check all its inputs first.

    A loaded `Model` is run as it is: with its present parameters, on its devices, and without a copy.

    Attributes:
        source: The folder with the model's config, tokenizer and chat template.
    """

    def __init__(self, model: ModelLike) -> None:
        self._in_memory: Model | None = None
        self._placement: Placement | None = None
        if isinstance(model, Model):
            self._in_memory = model
            self.source: Source = model.checkpoint.source
        elif isinstance(model, str | os.PathLike):
            self.source = locate_runnable(model)
        else:
            raise InputError(f"A model cannot be a {type(model).__name__}. Pass a folder, a Hub id or a loaded Model.")

    @functools.cached_property
    def label(self) -> str:
        """The model's name in results. Two loaded models from one checkpoint differ in it if their parameters do."""
        if self._in_memory is None:
            return self.source.label
        # This is the form of `conversion.source.in_memory`, so a command that is given the name says what it was.
        origin = re.sub(r"[^\w.-]", "-", Path(self.source.label).name) or "model"
        return f"memory:{origin}#{digest(self._in_memory.fingerprint)[:_DIGEST_DIGITS]}"

    @property
    def short_label(self) -> str:
        """The label without its folders, for progress bars."""
        return Path(self.label).name

    @property
    def pinned(self) -> str:
        """The model's name in records. It finds the same files again, or says that there were none."""
        return self.source.pinned if self._in_memory is None else self.label

    @functools.cached_property
    def architecture(self) -> tuple[Family, ModelConfig]:
        """The model's family and config. A family that cannot be run is refused."""
        if self._in_memory is None:
            return identify(self.source)
        return self._in_memory.family, self._in_memory.config

    def check_same_on_all_hosts(self, examples: Sequence[Example]) -> None:
        """Refuses hosts that have found different models, or that would ask them different questions."""
        questions = digest([(example.question, example.group) for example in examples])
        hosts.check_same(model=self.pinned, questions=questions)

    def choose_devices(self, options: DeviceOptions, batch_size: int | None = None, accumulate: int = 1) -> None:
        """Decides the mesh and the precision that `load` uses, and refuses options that cannot be met.

        If the model will be trained, the mesh must also suit a batch of `batch_size` in `accumulate` parts.
        """
        if self._in_memory is None:
            _, config = self.architecture
            self._placement = place(options, config, batch_size, accumulate)
            return
        for field in dataclasses.fields(DeviceOptions):
            if getattr(options, field.name) is not None:
                raise InputError(
                    f"{field.name} sets how a model is loaded, and {self.label} is loaded already. Leave it out. "
                    "frism_jax.load takes mesh= and dtype=."
                )

    def load(self) -> Model:
        """Returns the model. Without `choose_devices`, it is read in float32 and spread over all devices."""
        if self._in_memory is not None:
            return self._in_memory
        return load_model(open_checkpoint(self.source), *(self._placement or ()))
