"""The keys of `frism train`; docs/training.md and docs/igvlm.md explain each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from conversion.errors import InputError
from frism_jax.recipes.keys import DeviceOptions, EpisodeOptions, ImageOptions, MergeRecipe
from frism_jax.recipes.values import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Seed,
    make_recipe,
)

TrainMethod = Literal["igvlm", "finetune", "lsc"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class IGVLMOptions:
    """The shape of iGVLM's second branch. They are stored with it."""

    conditioning: Literal["adaln", "cross_attention", "none"] = "adaln"
    fusion: Literal["add", "dynamic_only", "interleave"] = "add"
    zero_start: bool = True
    guided_by: Literal["question", "first_line", "nothing"] = "question"
    blocks: PositiveInt | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageOptions(EpisodeOptions):
    """The keys that may differ from stage to stage."""

    hide_choices: bool = False
    llm_tuning: Literal["frozen", "lora", "full"] = "frozen"
    tower_tuning: Literal["frozen", "lora"] = "frozen"
    train_projector: bool = False
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveFloat = 32.0
    steps: NonNegativeInt | None = None
    epochs: PositiveFloat = 1.0
    batch_size: PositiveInt = 8
    accumulate: PositiveInt = 1
    learning_rate: PositiveFloat = 2e-4
    warmup: Fraction = 0.03
    hold: Fraction = 0.0
    weight_decay: NonNegativeFloat = 0.0
    contrastive: NonNegativeFloat = 0.0
    copy_query: bool = False
    counterbalance: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainRecipe(ImageOptions, DeviceOptions, IGVLMOptions, StageOptions):
    """One stage, with all that the stages share."""

    method: TrainMethod = "igvlm"
    vlm: str | None = None
    vision_tower: str | None = None
    llm: str | None = None
    text_encoder: str = "google/siglip-base-patch16-224"
    adapter: str | None = None
    prefix: NonNegativeInt = 0
    postfix: NonNegativeInt = 0
    as_adapter: bool = False
    max_length: PositiveInt | None = None
    out_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    cache_tower: bool = False
    seed: Seed = 0
    profile: bool = False

    @property
    def guide_options(self) -> IGVLMOptions:
        return IGVLMOptions(**{name: getattr(self, name) for name in IGVLM_KEYS})


IGVLM_KEYS = tuple(field.name for field in dataclasses.fields(IGVLMOptions))
STAGE_KEYS = tuple(field.name for field in dataclasses.fields(StageOptions))
DRILL_KEYS = ("copy_query", "counterbalance")


def is_training(values: Mapping[str, Any]) -> bool:
    """Whether these are the keys of `train`, and not of `merge`."""
    training_keys, merges = ({field.name for field in dataclasses.fields(kind)} for kind in (TrainRecipe, MergeRecipe))
    is_own = not {"stages", *training_keys - merges}.isdisjoint(values)
    return (
        is_own
        or str(values.get("method")).lower() in get_args(TrainMethod)
        or ("vlm" in values and training_keys.issuperset(values))
    )


def read_stages(recipe: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[TrainRecipe]:
    """A stage's keys rule over the recipe's, and `overrides` over both."""
    stages = {**recipe, **overrides}.get("stages") or [{}]
    if not isinstance(stages, list | tuple) or not all(isinstance(stage, Mapping) for stage in stages):
        raise InputError("stages must be a list of keys, such as [{llm_tuning: frozen}, {llm_tuning: full}].")
    found = []
    for stage in stages:
        values: dict[str, Any] = {}
        for layer in (recipe, stage, overrides):
            values |= ({"steps": None} if "epochs" in layer else {}) | dict(layer)
        values.pop("stages", None)
        found.append(_checked(make_recipe(TrainRecipe, values)))
        if shared := [key for key in stage if key not in STAGE_KEYS]:
            raise InputError(f"All stages share {shared[0]}. Move it to the top level.")
    if found[0].as_adapter and all(stage.steps == 0 for stage in found):
        raise InputError("With steps: 0 there is no LoRA to write. Raise steps, or drop as_adapter.")
    return found


def as_recipe(stages: Sequence[TrainRecipe]) -> dict[str, Any]:
    """The inverse of `read_stages`. Only the keys that differ stand in `stages`."""
    first, *others = each = [dataclasses.asdict(stage) for stage in stages]
    differing = [key for key in first if any(own[key] != first[key] for own in others)]
    shared = {key: value for key, value in first.items() if key not in differing}
    return shared | ({"stages": [{key: own[key] for key in differing} for own in each]} if others else {})


def _checked(own: TrainRecipe) -> TrainRecipe:
    if bool(own.vlm) == bool(own.vision_tower or own.llm) or bool(own.vision_tower) != bool(own.llm):
        raise InputError("Name either a vlm, or both a vision_tower and an llm, or a recipe such as igvlm-smolvlm.")
    if own.batch_size % own.accumulate:
        raise InputError(f"batch_size {own.batch_size} cannot be taken in {own.accumulate} equal parts. Change one.")
    changes_states = own.llm_tuning != "frozen" or own.tower_tuning != "frozen" or own.train_projector or own.prefix
    if own.method != "igvlm" and not (changes_states or own.postfix):
        raise InputError("This would train nothing. Set llm_tuning, tower_tuning, train_projector, prefix or postfix.")
    if own.contrastive and own.method != "lsc":
        raise InputError("The contrastive loss needs episodes. Set method: lsc, or leave out contrastive.")
    if own.method != "lsc" and (key := next((key for key in DRILL_KEYS if getattr(own, key)), None)):
        raise InputError(f"{key} needs episodes. Set method: lsc, or leave it out.")
    if own.counterbalance and own.batch_size % 4:
        raise InputError(
            "A counterbalanced batch holds fours. Make batch_size a multiple of 4, or set counterbalance=false."
        )
    if own.contrastive and not changes_states:
        raise InputError("A postfix cannot change the images' states, so contrastive has no effect. Leave it out.")
    if own.cache_tower and own.tower_tuning != "frozen":
        raise InputError("The states of a tower that is tuned cannot be kept. Set cache_tower: false.")
    if own.as_adapter and (
        own.method == "igvlm" or own.llm or own.llm_tuning == "full" or own.train_projector or own.prefix or own.postfix
    ):
        raise InputError("A PEFT adapter holds only LoRA on a finished model. Train nothing else, or drop as_adapter.")
    if own.conditioning == "none" and own.fusion != "add":
        raise InputError(f"With conditioning: none and fusion: {own.fusion} the branch has nothing to train. Drop one.")
    return own
