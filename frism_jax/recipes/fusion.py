"""The keys of `frism fuse`; docs/visionfuse.md explains each."""

import dataclasses
from typing import Annotated, Any, Literal

from conversion.errors import InputError
from frism_jax.recipes.values import Fraction, PositiveInt, Seed, convert

Crop = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the image's width and height."""


def _crops(key: str, value: Any) -> tuple[Any, ...]:
    fault = InputError(f"{key} must have an entry for each member: null, or [left, top, right, bottom] from 0 to 1.")
    if not isinstance(value, list | tuple):
        raise fault
    crops = tuple(convert(key, item, tuple[Fraction, ...] | None) for item in value)
    if any(crop is not None and (len(crop) != 4 or crop[0] >= crop[2] or crop[1] >= crop[3]) for crop in crops):
        raise fault
    return crops


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusionOptions:
    """How the members' tokens for an image are joined. They are stored with the model."""

    tokens: Literal["concatenate", "duplicate", "add", "first"] = "concatenate"
    max_tokens: PositiveInt | None = None
    drop: Literal["redundant", "random"] = "redundant"
    crops: Annotated[tuple[Crop | None, ...], _crops] = ()
    seed: Seed = 0

    def crop(self, member: int) -> Crop | None:
        return self.crops[member] if self.crops else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FuseRecipe(FusionOptions):
    """Any other key is the streaming merge's."""

    member: tuple[str, ...] = ()
    base: str | None = None
    merge_llm: bool = True
    check: Literal["all", "weights", "off"] = "all"
    check_data: str | None = None

    @property
    def fusion_options(self) -> FusionOptions:
        return FusionOptions(**{field.name: getattr(self, field.name) for field in dataclasses.fields(FusionOptions)})
