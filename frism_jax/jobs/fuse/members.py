"""Opens a fusion's members, and refuses those that cannot be fused. No weights are read."""

import dataclasses
import itertools
from collections.abc import Sequence

from conversion.checkpoint import Checkpoint
from conversion.errors import InputError
from conversion.source import Source, locate
from conversion.tokens import added_token_ids, token_clashes
from frism_jax import progress
from frism_jax.data.example import Example, check_images
from frism_jax.data.readers import read_examples
from frism_jax.data.synthetic import scenes
from frism_jax.methods.recipe import MergeRecipe
from frism_jax.methods.visionfuse import tokens
from frism_jax.methods.visionfuse.options import FuseRecipe
from frism_jax.models.image_features import prepare_image
from frism_jax.models.loading import identify, model_without_weights
from frism_jax.models.model import Model
from frism_jax.models.placement import place
from frism_jax.recipes import DeviceOptions, ImageOptions

_CHECK_EXAMPLES = 8
_SCENE_SEED = "kinship"
"""This text seeds the generated scenes, so changing it changes the compatibility check's figures."""
_MIN_TEXT_TOKENS = 128
"""An image must leave this many tokens of the context for a question and its answer."""


@dataclasses.dataclass(frozen=True)
class Members:
    """The checked models of a fusion.

    Attributes:
        plans: Each member as a `Model` whose parameters are only shapes.
        base: The language model that all members come from, if one is named.
        token_counts: How many tokens each member gives the check's largest image.
        fused_token_count: How many tokens the fused model reads for that image.
    """

    plans: list[Model]
    base: Source | None
    token_counts: list[int]
    fused_token_count: int

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Each member's weights."""
        return [plan.checkpoint for plan in self.plans]

    @property
    def parents(self) -> list[tuple[str, Source]]:
        """The members and the base, each under its role."""
        members = [("member", checkpoint.source) for checkpoint in self.checkpoints]
        return [*members, ("base", self.base)] if self.base else members


def read_check_examples(settings: FuseRecipe) -> list[Example]:
    """Returns the examples, with one image each, on which the members are compared and their tokens are counted."""
    if not settings.check_data:
        return [scenes.scene(_SCENE_SEED, index)[0] for index in range(_CHECK_EXAMPLES)]
    rows = read_examples(settings.check_data, _CHECK_EXAMPLES)
    examples = [example for example in rows if len(example.images) == 1][:_CHECK_EXAMPLES]
    if not examples:
        raise InputError(f"{settings.check_data} has no example with one image. Name other check_data, or none.")
    check_images(examples)
    return examples


def open_members(settings: FuseRecipe, merge: MergeRecipe, examples: Sequence[Example]) -> Members:
    """Finds the members, and checks their configs and tokenizers before any weights are downloaded."""
    sources = [locate(name) for name in settings.member]
    base = locate(settings.base) if settings.base else None
    _check_configs(sources, merge)
    for first, second in itertools.combinations(sources, 2):
        _check_tokenizers(first, second)
    plans = [model_without_weights(Checkpoint(source)) for source in sources]

    counts_by_example = [_count_tokens(plans, example, settings, merge) for example in examples]
    joined_count, token_counts = max((tokens.token_count(counts, settings), counts) for counts in counts_by_example)
    fused_token_count = min(joined_count, settings.max_tokens or joined_count)
    context_length = plans[0].config.decoder.max_length
    if fused_token_count + _MIN_TEXT_TOKENS > context_length:
        raise InputError(
            f"An image gives {fused_token_count} tokens, which overflow the context: {sources[0].name} reads "
            f"{context_length}, and the text needs {_MIN_TEXT_TOKENS}. Set max_tokens, or set split_images=false."
        )
    return Members(plans, base, token_counts, fused_token_count)


def _count_tokens(plans: Sequence[Model], example: Example, settings: FuseRecipe, options: ImageOptions) -> list[int]:
    """Returns how many tokens each member gives the example's image."""
    counts = []
    for index, plan in enumerate(plans):
        layout, _ = prepare_image(plan, plan.chat_format, example.images[0], options, settings.crop(index))
        counts.append(layout.token_ids.count(plan.config.image_token_id))
    return counts


def _check_configs(sources: Sequence[Source], devices: DeviceOptions) -> None:
    """Refuses a member whose tokens the first member's language model cannot read, or that the devices cannot run."""
    configs = [identify(source)[1] for source in sources]
    decoder = configs[0].decoder
    for source, config in zip(sources, configs, strict=True):
        if not config.vision:
            raise InputError(f"{source.name} reads no images, so it cannot be a member. Is it the --base?")
        if source.addon_folders:
            raise InputError(
                f"{source.name} has a part '{source.addon_folders[0]}', which cannot be fused. Name plain VLMs."
            )
        if config.decoder.width != decoder.width:
            raise InputError(
                f"{sources[0].name} has width {decoder.width} and {source.name} {config.decoder.width}, so one "
                "language model cannot read the tokens of both. Members must share a base."
            )
        if config.decoder.feature_width > decoder.feature_width:
            raise InputError(f"{source.name} feeds features to deeper layers, as only the first can. Name it first.")
        place(devices, config)


def _check_tokenizers(first: Source, second: Source) -> None:
    """Refuses an id that means different tokens to the two. Added tokens may differ: only the first's are used."""
    clashes = token_clashes(first, second)
    if clashes is None:
        progress.warn(f"The tokenizers of {first.name} and {second.name} cannot be compared.")
    added_in_both = added_token_ids(first) & added_token_ids(second)
    harmful = [
        clash
        for clash in clashes or ()
        if clash.first is not None and clash.second is not None and clash.id not in added_in_both
    ]
    if harmful:
        example = harmful[0]
        raise InputError(
            f"The tokenizers of {first.name} and {second.name} clash on {len(harmful)} ids, such as {example.id} "
            f"({example.first!r} against {example.second!r}). Members must share a base."
        )
