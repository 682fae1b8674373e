"""Chooses the examples that a merge trains on, sets its scale with, and is checked on."""

import dataclasses
import random
from collections.abc import Sequence, Set
from pathlib import Path

from conversion.errors import InputError
from conversion.source import Source
from frism_jax import progress
from frism_jax.cache import digest
from frism_jax.data.example import Example, check_images
from frism_jax.data.readers import read_examples
from frism_jax.data.scenes import DESCRIBE, calibration_scenes
from frism_jax.evaluate.splits import Splits, split_by_image
from frism_jax.jobs.merge.settings import fits_decay
from frism_jax.jobs.merge.settings import trains as is_trained
from frism_jax.merging.alignment import Alignment
from frism_jax.methods.frism.objective import frozen_shapes
from frism_jax.models.loading import identify, plan_model
from frism_jax.models.placement import Placement, place
from frism_jax.parallel.device_memory import bytes_per_device, check_devices
from frism_jax.parallel.mesh import padded_batch_size
from frism_jax.processing.chat import Chat
from frism_jax.recipes import MergeRecipe

BUILT_IN = "builtin"
_DECAY_EXAMPLES = 32


@dataclasses.dataclass(frozen=True)
class Examples:
    splits: Splits
    donor: list[Example]
    """Text prompts for the donor objective."""

    def all(self) -> list[Example]:
        return [example for part in (*self.splits, self.donor) for example in part]

    def files(self) -> list[Path]:
        return [i.content for example in self.all() for i in example.images if not isinstance(i.content, bytes)]

    def fingerprint(self) -> str:
        return digest([(example.question, example.group) for example in self.all()])


def gather_examples(settings: MergeRecipe, trains: bool, trained: Set[str] = frozenset()) -> Examples:
    """`trained` holds the keys of the examples that saved gates were trained on."""
    rng = random.Random(settings.seed)
    if settings.data in (None, BUILT_IN):
        if settings.data is None:
            progress.warn(
                "No --data was given, so built-in generated scenes are used. "
                "Images like the ones that the model will see will protect its perception better."
            )
        examples = calibration_scenes(settings.examples, settings.seed)
    else:
        read = read_examples(settings.data or "", settings.examples, settings.data_config, settings.data_split)
        examples = _with_descriptions(_sample(read, settings.examples, rng), settings.describe)
        if not any(example.images for example in examples):
            raise InputError(f'No example of {settings.data} has an image. Name each one in a field called "image".')
        if (blind := sum(not example.images for example in read)) > len(read) / 2:
            progress.warn(f'{blind} of the {len(read)} examples have no image. Check that the field is called "image".')
        check_images(examples)
    validates = settings.kl_budget is not None
    splits = split_by_image(examples, settings.held_out, validates, settings.seed, trained, settings.force)
    drawn = settings.steps * settings.batch_size if trains else _DECAY_EXAMPLES * fits_decay(settings)
    donor = _sample(_donor_prompts(settings), min(drawn, settings.examples), rng) if trains else []
    return Examples(splits._replace(train=splits.train[:drawn]), donor)


def placed(vlm: Source, settings: MergeRecipe, trains: bool) -> Placement:
    batch_size = settings.batch_size if trains else None
    placement = place(settings, identify(vlm)[1], batch_size, settings.accumulate)
    if batch_size and (rows := padded_batch_size(batch_size, placement.mesh, settings.accumulate)) > batch_size:
        progress.warn(f"batch_size {batch_size} leaves some devices with empty rows. {rows} would take no longer.")
    return placement


def check_fit(alignment: Alignment, settings: MergeRecipe, placement: Placement, is_loaded: bool) -> None:
    """Refuses devices that cannot hold the VLM and, to train, the basis."""
    plan = plan_model(alignment.vlm.checkpoint, *placement)
    rows = {slot.module: alignment.vlm.depth * len(alignment.pairs) for slot in alignment.slots if is_trained(settings)}
    held = 0 if is_loaded else bytes_per_device(plan.params, plan.mesh)
    held += bytes_per_device(frozen_shapes(plan.params, rows, settings.rank), plan.mesh)
    fix = "Use more devices, a lower rank, or a method that needs no data; frism plan tells what fits."
    check_devices(plan.mesh, held, "This merge", fix)


def checked_chat(source: Source, examples: Sequence[Example], needs_vision: bool) -> Chat:
    """The model's template, once it is known that the model runs and can be asked every example."""
    family, config = identify(source)
    if needs_vision and not family.vision:
        raise InputError(
            f"{source.name} is a language model, and this merge shows it images. Pass the vision-language model "
            "as --vlm, or use a method that needs no data."
        )
    chat = Chat(source, family, config)
    for example in examples:
        chat.check(example)
    return chat


def _sample(examples: list[Example], count: int, rng: random.Random) -> list[Example]:
    return examples if len(examples) <= count else rng.sample(examples, count)


def _with_descriptions(examples: Sequence[Example], share: float) -> list[Example]:
    """Asks for a description of `share` of the images: short answers alone leave long ones unprotected."""
    pictured = {example.images: example for example in examples if example.images}
    described = {example.images for example in examples if example.images and example.question in DESCRIBE}
    wanted = max(0, round(share * len(pictured)) - len(described))
    others = [example for images, example in pictured.items() if images not in described][:wanted]
    return [
        *examples,
        *(dataclasses.replace(e, question=DESCRIBE[n % len(DESCRIBE)]) for n, e in enumerate(others)),
    ]


def _donor_prompts(settings: MergeRecipe) -> list[Example]:
    if not settings.donor_prompts:
        return []
    prompts = read_examples(settings.donor_prompts, settings.examples)
    for example in prompts:
        if example.images:
            raise InputError(
                f"{example.origin}: donor_prompts are for the donor, which reads no images. Remove the image."
            )
    return prompts
