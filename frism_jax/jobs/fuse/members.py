"""Opens a fusion's members, and refuses those that cannot be fused. No weights are read."""

import itertools
from collections.abc import Sequence

from conversion.errors import InputError
from conversion.reader import Checkpoint
from conversion.source import Source, locate
from conversion.tokens import added_ids, token_clashes
from frism_jax import progress
from frism_jax.data import scenes
from frism_jax.data.example import Example, check_images
from frism_jax.data.readers import read_examples
from frism_jax.inference.image_features import prepare_image
from frism_jax.methods.visionfuse import tokens
from frism_jax.methods.visionfuse.options import FuseRecipe
from frism_jax.models.loading import identify, plan_model
from frism_jax.models.placement import place
from frism_jax.recipes import MergeRecipe

_PROBES = 8
_TEXT_ROOM = 128
"""The tokens that an image must leave for a question and its answer."""


def probes(settings: FuseRecipe) -> list[Example]:
    """The examples on which the members are compared and their tokens counted."""
    if not settings.check_data:
        return [scenes.scene("kinship", index)[0] for index in range(_PROBES)]
    found = [own for own in read_examples(settings.check_data, _PROBES) if len(own.images) == 1][:_PROBES]
    if not found:
        raise InputError(f"{settings.check_data} has no example with one image. Name other check_data, or none.")
    check_images(found)
    return found


class Members:
    def __init__(self, settings: FuseRecipe, merging: MergeRecipe, examples: Sequence[Example]) -> None:
        self.examples, self.sources = examples, [locate(name) for name in settings.member]
        self.base = locate(settings.base) if settings.base else None
        self.all_sources = [*self.sources, *filter(None, [self.base])]
        _check_configs(self.sources, merging)
        for pair in itertools.combinations(self.sources, 2):
            _check_tokenizers(*pair)
        self.checkpoints = [Checkpoint(source) for source in self.sources]
        self.plans = [plan_model(checkpoint) for checkpoint in self.checkpoints]
        self.token_counts = self._counted(settings, merging)

    def _counted(self, settings: FuseRecipe, merging: MergeRecipe) -> dict[str, int | list[int]]:
        """Of the image that gives the most tokens."""

        def counts(example: Example) -> list[int]:
            return [
                prepare_image(plan, plan.chat, example.images[0], merging, settings.crop(number))[0].token_ids.count(
                    plan.config.image_token_id
                )
                for number, plan in enumerate(self.plans)
            ]

        total, each = max((tokens.token_count(own, settings), own) for own in map(counts, self.examples))
        kept, most = min(total, settings.max_tokens or total), self.plans[0].config.decoder.max_length
        if kept + _TEXT_ROOM > most:
            raise InputError(
                f"An image gives {kept} tokens, which overflow the context: {self.sources[0].name} reads {most}, and "
                f"the text needs {_TEXT_ROOM}. Set max_tokens, or set split_images=false."
            )
        return {"member_tokens": each, "tokens": kept}


def _check_configs(sources: Sequence[Source], merging: MergeRecipe) -> None:
    configs = [identify(source)[1] for source in sources]
    first = configs[0].decoder
    for source, config in zip(sources, configs, strict=True):
        if not config.vision:
            raise InputError(f"{source.name} reads no images, so it cannot be a member. Is it the --base?")
        if source.attached:
            raise InputError(
                f"{source.name} has a part '{source.attached[0]}', which cannot be fused. Name plain VLMs."
            )
        if config.decoder.width != first.width:
            raise InputError(
                f"{sources[0].name} has width {first.width} and {source.name} {config.decoder.width}, so one language "
                "model cannot read the tokens of both. Members must share a base."
            )
        if config.decoder.feature_width > first.feature_width:
            raise InputError(f"{source.name} feeds features to deeper layers, as only the first can. Name it first.")
        place(merging, config)


def _check_tokenizers(first: Source, second: Source) -> None:
    """Added tokens may clash: only the first member's are used."""
    if (clashes := token_clashes(first, second)) is None:
        progress.warn(f"The tokenizers of {first.name} and {second.name} cannot be compared.")
    added = added_ids(first) & added_ids(second)
    if used := [own for own in clashes or () if None not in own and own.id not in added]:
        raise InputError(
            f"The tokenizers of {first.name} and {second.name} clash on {len(used)} ids, such as {used[0].id} "
            f"({used[0].first!r} against {used[0].second!r}). Members must share a base."
        )
