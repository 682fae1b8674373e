"""What a recipe will run: the model's shapes and the longest example. No weights are read."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax

from conversion.files import read_json, write_json
from conversion.source import Source, locate, scratch_folder
from frism_jax import progress
from frism_jax.jobs.merge.examples import checked_chat, gather_examples
from frism_jax.models.family import Family, ModelConfig
from frism_jax.models.loading import identify
from frism_jax.recipes import ImageOptions, MergeRecipe

SHAPES = Path(__file__).with_name("shapes.json")
"""The sizes of the shipped recipes' models, so that they can be planned offline."""
ASSUMED_LENGTH = 1024
_WINDOW_PADDING = 1.5
"""An image of free size is padded to whole windows, and their number is rounded up."""


@dataclasses.dataclass(frozen=True)
class Workload:
    settings: MergeRecipe
    family: Family
    config: ModelConfig
    length: int
    length_from: str
    view: Any
    """The shapes of the largest thing that the tower is shown at once."""

    @property
    def rows(self) -> int:
        return self.settings.batch_size * (2 if self.settings.donor_prompts else 1)

    @property
    def answer_length(self) -> int:
        donors = self.settings.donor_max_new_tokens if self.settings.donor_prompts else 0
        return min(self.length, max(self.settings.max_new_tokens, donors))


def config_of(name: str) -> Source:
    """The model, or just its config if the package holds that."""
    if name not in (shipped := read_json(SHAPES)) or Path(name).exists():
        return locate(name)
    write_json((folder := scratch_folder()) / "config.json", shipped[name])
    return Source(name, folder)


def workload(settings: MergeRecipe) -> Workload:
    source = (locate if settings.data else config_of)(settings.vlm or "")
    family, config = identify(source)
    if settings.data or not config.vision:  # The template's check refuses a language model.
        length, view = _from_data(source, family, config, settings)
        length, origin = min(length, settings.max_length or length), "data"
    else:
        length = settings.max_length or min(ASSUMED_LENGTH, config.decoder.max_length)
        origin, view = "max_length" if settings.max_length else "assumed", largest_view(config, settings, length)
    return Workload(settings, family, config, -(-length // 8) * 8, origin, view)


def _from_data(source: Source, family: Family, config: ModelConfig, settings: MergeRecipe) -> tuple[int, Any]:
    examples = gather_examples(settings, True)
    chat = checked_chat(source, examples.all(), needs_vision=True)
    assert family.vision
    tokens, views = {}, []
    pictures = {picture.key: picture for example in examples.all() for picture in example.images}
    for key in progress.track(list(pictures), "Measuring images"):
        token_ids, inputs = family.vision.prepare(config, chat.processor, pictures[key].open(), settings)
        tokens[key] = len(token_ids) - 1
        views.append(_shapes(family.vision.views(config, **inputs)[0].pixels))
    lengths = [
        len(chat.prompt_ids(example.question, len(example.images)))
        + sum(tokens[picture.key] for picture in example.images)
        + settings.max_new_tokens
        for split in examples.splits
        for example in split
    ]
    beside = max(tokens.values()) + settings.donor_max_new_tokens  # A donor's prompt follows a calibration image.
    lengths += [len(chat.prompt_ids(example.question, 1)) + beside for example in examples.donor]
    return max(lengths), max(views, key=lambda view: jax.tree.leaves(view)[0].size)


def _shapes(pixels: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), pixels)


def largest_view(config: ModelConfig, settings: ImageOptions, length: int) -> Any:
    tower = config.vision
    assert tower
    if tower.frames:
        most = (
            settings.max_pixels / tower.patch_size**2 if settings.max_pixels else length * config.projector.shuffle**2
        )
        tower = dataclasses.replace(tower, group=math.ceil(_WINDOW_PADDING * most / tower.group) * tower.group)
    return jax.eval_shape(tower.blank)
