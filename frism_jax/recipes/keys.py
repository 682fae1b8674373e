"""Each command's keys, with their types and defaults."""

import dataclasses
from typing import Any, Literal

from conversion.errors import InputError
from frism_jax.recipes.values import (
    Band,
    Count,
    DonorShares,
    DonorWeights,
    Instruction,
    MeshShape,
    Names,
    Positive,
    Ranges,
    Scale,
    Seed,
    Share,
    SmallShare,
    Weight,
    Whole,
    Words,
)

MethodName = Literal[
    "frism",
    "task_arithmetic",
    "linear",
    "slerp",
    "model_stock",
    "ties",
    "dare",
    "dare_linear",
    "dare_ties",
    "della",
    "della_linear",
    "breadcrumbs",
    "breadcrumbs_ties",
    "ip_merging",
    "frank",
    "spectral_band",
    "custom",
]


@dataclasses.dataclass(frozen=True)
class ImageOptions:
    """How images are read. None leaves the choice to the model's processor."""

    max_pixels: Count | None = None
    min_pixels: Count | None = None
    split_images: bool | None = None

    def __post_init__(self) -> None:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise InputError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels}). Lower it.")

    @property
    def image_options(self) -> "ImageOptions":
        """These keys alone, from a recipe that has more."""
        return ImageOptions(self.max_pixels, self.min_pixels, self.split_images)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """How a model is run. None leaves the choice to us; docs/scaling.md explains each."""

    mesh: MeshShape | None = None
    compute_dtype: Literal["bfloat16", "float32", "mixed"] | None = None
    fused_attention: bool | None = None


@dataclasses.dataclass(frozen=True)
class GenerateRecipe(ImageOptions, DeviceOptions):
    """The keys of `frism generate`; docs/generation.md explains each. None leaves a value to the checkpoint."""

    system: str | None = None
    max_new_tokens: Count | None = None
    min_new_tokens: Whole | None = None
    repetition_penalty: Positive | None = None
    sample: bool | None = None
    temperature: Weight | None = None
    top_k: Whole | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    seed: Seed = 0
    keep_special: bool = False
    data_config: str | None = None
    data_split: str | None = None


Kind = Literal["choice", "math", "vqa", "yes_no", "text"]


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Where questions are, and how they are asked and scored; docs/evaluation.md explains each key."""

    data: str | None = None
    data_config: str | None = None
    data_split: str | None = None
    name: str | None = None
    images: str | None = None
    fields: Names = ()
    kind: Kind | None = None
    instruction: Instruction = None
    hide_choices: bool = False
    circular: bool = False
    group_size: Count | None = None
    limit: Count | None = None
    max_new_tokens: Count | None = None
    validation: str | None = None


@dataclasses.dataclass(frozen=True)
class EvalRecipe(ImageOptions, DeviceOptions):
    """The keys of `frism eval` that hold for all its benchmarks."""

    system: str | None = None
    repetition_penalty: Positive | None = None
    think_end: Whole | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodeOptions:
    """Where episodes are, and how they are laid out; docs/diagnose.md explains each key."""

    data: str | None = None
    data_config: str | None = None
    data_split: str | None = None
    images: str | None = None
    episodes: Count | None = None
    shots: Count | None = None
    layout: Literal["labelled", "interleaved"] = "labelled"
    query_first: bool = False


@dataclasses.dataclass(frozen=True)
class DiagnoseRecipe(EvalRecipe, EpisodeOptions):
    step_by_step: bool = False
    max_new_tokens: Count | None = None
    seed: Seed = 0


@dataclasses.dataclass(frozen=True)
class SearchRecipe:
    """The plain keys of `frism search`; docs/search.md explains them, and the others."""

    trials: Count | None = None
    validation_share: Share = 0.5
    max_perception_loss: Share = 0.01
    test_each: bool = False
    drift: str | None = None
    system: str | None = None
    think_end: Whole | None = None


@dataclasses.dataclass(frozen=True)
class VerifyRecipe(ImageOptions):
    """The keys of `frism verify`; docs/convert.md explains each."""

    prompt: str = "Describe what you see, then add 17 and 25."
    blockwise: bool | None = None
    tolerance: Positive = 1e-3
    files_only: bool = False


@dataclasses.dataclass(frozen=True)
class MergeRecipe(ImageOptions, DeviceOptions):
    """The keys of `frism merge`; docs/recipes.md explains each."""

    vlm: str | None = None
    donor: tuple[str, ...] = ()
    base: tuple[str, ...] = ()
    vlm_base: str | None = None
    method: MethodName = "frism"
    scale: Scale = 1.0
    weight: DonorWeights = (1.0,)
    layers: Ranges | None = None
    modules: Words = ("projections",)
    depth: Count | None = None
    kl_budget: Positive | None = None
    out_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    adapter_rank: Count | None = None
    seed: Whole = 0
    force: bool = False

    density: DonorShares = (0.5,)
    gamma: DonorShares = (0.01,)
    epsilon: DonorShares = (0.15,)
    normalize: bool | None = None
    rescale: Literal["l1", "density", "off"] | None = None
    vlm_role: Literal["anchor", "voter", "member"] | None = None
    band: Band | None = None
    frank_k: float | None = None
    ip_threshold: Share = 0.4
    ip_top: Share | None = None
    ip_rank: Count = 1024
    ip_temperature: Weight = 32.0
    ip_power: Weight = 2.0

    data: str | None = None
    data_config: str | None = None
    data_split: str | None = None
    examples: Count = 256
    held_out: SmallShare = 0.2
    describe: Share = 0.25
    max_new_tokens: Count = 64

    gates: str | None = None
    gating: Literal["spectral", "matrix"] = "spectral"
    rank: Count | None = None
    alpha: Weight | None = None
    donor_prompts: str | None = None
    beta: Weight = 2.0
    donor_max_new_tokens: Count = 256
    donor_pictured: Share = 0.0
    steps: Whole = 60
    batch_size: Count = 4
    learning_rate: Positive = 0.2
    accumulate: Count = 1
    max_length: Count | None = None
    profile: bool = False
    custom_functions: tuple[Literal["gate", "loss", "method"], ...] = ()

    def run_key(self) -> dict[str, Any]:
        """Returns the settings that decide the merged weights. Their digest names a run's saved state."""
        deciding = dataclasses.asdict(dataclasses.replace(self, mesh=None, accumulate=1, profile=False))
        return {key: value for key, value in deciding.items() if key not in ("force", "custom_functions")}


@dataclasses.dataclass(frozen=True)
class InspectRecipe:
    """The keys of `frism inspect`; docs/inspect.md explains each."""

    vlm: str | None = None
    donor: str | None = None
    base: tuple[str, ...] = ()
    vlm_base: str | None = None
    layers: Ranges | None = None
    directions: Count = 16


@dataclasses.dataclass(frozen=True)
class DemoRecipe:
    """The keys of `frism demo`; docs/demo.md explains each."""

    vlm: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    base: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    split: Literal["test", "validation"] = "test"
    items: Count = 100
    scales: tuple[float, ...] = (0.25, 0.5, 0.75, 1.0)
    donor_steps: Count = 140
    examples: Count = 192
    steps: Count = 40
    learning_rate: Positive = 0.3
    alpha: Weight = 2.0
    donor_alpha: Weight = 0.15
    beta: Weight = 1.5
    seed: Whole = 0
