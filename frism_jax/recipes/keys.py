"""Each command's keys, with their types and defaults. Those of `frism merge` are in `recipes.merging`.

The docstring under a key is its description in docs/recipes.md.
"""

import dataclasses
import json
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from conversion.errors import InputError
from frism_jax.recipes.values import (
    ColumnNames,
    Fraction,
    Instruction,
    MeshShape,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Ranges,
    Seed,
)


@dataclasses.dataclass(frozen=True)
class ImageOptions:
    """How images are read. None leaves the choice to the model's processor."""

    max_pixels: PositiveInt | None = None
    """The largest area that an image is scaled to before it is tiled."""
    min_pixels: PositiveInt | None = None
    """The smallest area that an image is scaled to."""
    split_images: bool | None = None
    """Whether an image becomes several tiles or one."""

    def __post_init__(self) -> None:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise InputError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels}). Lower it.")

    @property
    def image_options(self) -> "ImageOptions":
        """The three image keys alone, for a subclass that has further keys."""
        return ImageOptions(self.max_pixels, self.min_pixels, self.split_images)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Where and in which precision a model runs. None gives the default for the devices, as in docs/scaling.md."""

    mesh: MeshShape | None = None
    """The sizes of the data, FSDP and tensor axes, such as `1x8x2`."""
    compute_dtype: Literal["bfloat16", "float32", "mixed"] | None = None
    """`bfloat16`, `float32` or `mixed`. If unset, it is [chosen by device](scaling.md#precision-and-memory)."""
    fused_attention: bool | None = None
    """Use a Splash or cuDNN kernel, which never forms the matrix of attention scores."""


@dataclasses.dataclass(frozen=True)
class GenerateRecipe(ImageOptions, DeviceOptions):
    """The keys of `frism generate` and of a `Sampler`."""

    system: str | None = None
    """A system prompt. It replaces any in the data, and is refused if the chat template would drop it."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in an answer. If unset, the model's value, or 256. An answer also ends at
    `max_position_embeddings`."""
    min_new_tokens: NonNegativeInt | None = None
    """The fewest tokens before a stop token may come. If unset, the model's value, or 0."""
    repetition_penalty: PositiveFloat | None = None
    """The penalty on every token of the prompt and the answer, in greedy decoding too. If unset, the model's value, or
    1."""
    sample: bool | None = None
    """Sample, where the default is greedy decoding. Setting `temperature`, `top_k`, `top_p` or `min_p` turns it on."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature, of which 0 is greedy. If unset, the model's value, or 1."""
    top_k: NonNegativeInt | None = None
    """Sample from this many of the likeliest tokens, or with 0 from all. If unset, the model's value, or 50."""
    top_p: Fraction | None = None
    """Sample from the likeliest tokens that add up to this probability. If unset, the model's value, or 1."""
    min_p: Fraction | None = None
    """Leave out tokens below this fraction of the likeliest token's probability. If unset, the model's value, or 0."""
    seed: Seed = 0
    """A row's sample depends only on this seed and the row's number. The random numbers are not torch's."""
    keep_special: bool = False
    """Keep special tokens in the text, except the stop token. Bounding boxes need this, and so does seeing where a
    merged model ends its thinking."""
    data_config: str | None = None
    """The configuration of a Hub data set."""
    data_split: str | None = None
    """The split of a data set, or the rows to keep of a file that has a `split` field. If unset, `train` or the only
    split."""


Kind = Literal["choice", "math", "vqa", "yes_no", "text"]
"""How the answers to a benchmark's questions are scored."""


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Where a benchmark's questions are, and how they are asked and scored."""

    data: str | None = None
    """The [questions](evaluation.md#your-questions): a file, a folder or a Hub data set."""
    data_config: str | None = None
    """The configuration of a Hub data set."""
    data_split: str | None = None
    """The split of a data set, or the rows to keep of a file that has a `split` field. If unset, `train` or the only
    split."""
    name: str | None = None
    """The benchmark's name in the results. If unset, the file's name."""
    images: str | None = None
    """The folder that image paths are relative to. If unset, the folder of the data file."""
    fields: ColumnNames = ()
    """Your data's names for the standard fields, as in `{question: query}`."""
    kind: Kind | None = None
    """[How answers are scored](evaluation.md#how-replies-are-scored): `choice`, `math`, `vqa`, `yes_no` or `text`. If
    unset, it is inferred for each row."""
    instruction: Instruction = None
    """Text to put after each question, or `""` for none. If unset, a question that lists choices asks for a letter."""
    hide_choices: bool = False
    """Do not show the choices. The first one that the reply names counts, unless it hedges between several."""
    circular: bool = False
    """Count a question as right only if it is right in every rotation of its choices. Rotations are made if the data
    has none."""
    group_size: PositiveInt | None = None
    """Put rows without a `group` into [groups](evaluation.md#groups-of-questions) of this size, by image."""
    limit: PositiveInt | None = None
    """Ask only this many questions. They are drawn at random, and are the same in every run."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a reply. If unset, the model's value, or 2048."""
    validation: str | None = None
    """For `frism search`: a separate file of questions on which to choose the winner."""


@dataclasses.dataclass(frozen=True)
class EvalRecipe(ImageOptions, DeviceOptions):
    """The keys of `frism eval` that hold for all its benchmarks."""

    system: str | None = None
    """A system prompt. It replaces any in the data."""
    repetition_penalty: PositiveFloat | None = None
    """The penalty on every token of the prompt and the reply. If unset, the model's value, or 1."""
    think_end: NonNegativeInt | None = None
    """The id of the token that ends the model's thinking. If unset, it is that of the merge's donor."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodeOptions:
    """Where episodes or training examples are, and how an episode is laid out."""

    data: str | None = None
    """A file, a folder or a Hub data set with [episodes](vision.md#episodes) or, for `train`,
    [conversations](formats.md#conversations)."""
    data_config: str | None = None
    """The configuration of a Hub data set."""
    data_split: str | None = None
    """The split of a data set, or the rows to keep of a file that has a `split` field. If unset, `train` or the only
    split."""
    images: str | None = None
    """The folder that image paths are relative to. If unset, the folder of the data file."""
    episodes: PositiveInt | None = None
    """The number of episodes to draw. If unset, all of a file, or 500."""
    shots: PositiveInt | None = None
    """The example images on each side of an episode. If unset, all that a file has, or 6."""
    layout: Literal["labelled", "interleaved"] = "labelled"
    """`labelled` shows all positives and then all negatives, each group after its label, as the LSC paper's authors do.
    In `interleaved` the two sides take turns."""
    query_first: bool = False
    """Show an episode's query before its examples."""
    bare_prompt: bool = False
    """Show [only the images and one-digit labels](vision.md#pooled-images), with no question and no chat template. A
    model must be trained to answer that."""
    centroid: Literal["images", "tokens"] = "images"
    """What a side's mean is taken over, in the linear classifier and the contrastive loss: its `images`, each scaled to
    length 1, or all their `tokens`, as in the code of the LSC paper's authors."""


@dataclasses.dataclass(frozen=True)
class DiagnoseRecipe(EvalRecipe, EpisodeOptions):
    """The keys of `frism diagnose`."""

    pool_images: bool = False
    """Show each image as [one token](vision.md#pooled-images). If it is not given, this key and `bare_prompt` are as in
    the training of a model that `method: lsc` made."""
    step_by_step: bool = False
    """Ask for reasons, and then for a conclusion."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a reply. If unset, 16, or 512 with `step_by_step`, or 2048 if the model or its donor has
    thinking tags."""
    seed: Seed = 0
    """Chooses the episodes."""


@dataclasses.dataclass(frozen=True)
class SearchRecipe:
    """The keys of `frism search`, except for its space, its benchmarks and its merge."""

    trials: PositiveInt | None = None
    """The most candidates for each part of the space. If unset, its whole grid. If that is larger, or the part has a
    range, Optuna's TPE proposes them."""
    validation_share: Fraction = 0.5
    """The fraction of the images on which the winner is chosen."""
    max_perception_loss: Fraction = 0.01
    """How far below the VLM's perception accuracy the winner's may be, on the validation split."""
    test_each: bool = False
    """Score the best candidate of every part on the test split, to compare methods. The winner stays the same."""
    drift: str | None = None
    """[Unlabelled images](formats.md#data) on which to measure each tested merge's KL divergence from the VLM."""
    system: str | None = None
    """A system prompt for the questions."""
    think_end: NonNegativeInt | None = None
    """The id of the token that ends the model's thinking. If unset, it is the donor's."""


@dataclasses.dataclass(frozen=True)
class VerifyRecipe(ImageOptions):
    """The keys of `frism verify`."""

    prompt: str = "Describe what you see, then add 17 and 25."
    """The prompt on which the two forward passes are compared. Without `--image`, a VLM is shown a generated
    picture."""
    blockwise: bool | None = None
    """Load and compare one decoder block at a time. If unset, true for a model of over 6 GB in float32."""
    tolerance: PositiveFloat = 1e-3
    """The most that a token's vector may differ at any stage, relative to its norm."""
    files_only: bool = False
    """Check only the files' checksums, and run no model."""


@dataclasses.dataclass(frozen=True)
class InspectRecipe:
    """The keys of `frism inspect`."""

    vlm: str | None = None
    """The vision-language model."""
    donor: str | None = None
    """The reasoning LLM, or a LoRA adapter."""
    base: tuple[str, ...] = ()
    """Candidates for the donor's base. Without any, only the fit, the tokens and the costs are reported."""
    vlm_base: str | None = None
    """The language model that the VLM was trained from. If unset, the likeliest `base`."""
    layers: Ranges | None = None
    """The layers whose singular values are computed. If unset, all, or four of a model that is wider than 1,024."""
    directions: PositiveInt = 16
    """The number of leading singular directions that `overlap` compares."""


DemoSkill = Literal["expressions", "sequences", "long sums"]
"""The kinds of built-in problem that the demo can teach a donor."""
DemoRow = Literal["vlm", "donor", "default", "control", "task_arithmetic", "gates", "correction", "paper", "prompted"]
"""The models that the demo scores, in the order in which it runs them."""


def _parse_merge_keys(key: str, value: Any) -> dict[str, Any]:
    """Returns the keys as JSON values, so that they can be recorded. `frism merge` converts and checks them."""
    if not isinstance(value, Mapping):
        raise InputError(f"{key} must map keys of frism merge to their values, as in {{steps: 20}}.")
    return json.loads(json.dumps(dict(value), default=str))


@dataclasses.dataclass(frozen=True)
class DemoRecipe:
    """The keys of `frism demo`; docs/demo.md explains each."""

    vlm: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    base: str = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
    skills: tuple[DemoSkill, ...] = ("expressions",)
    rows: tuple[DemoRow, ...] = typing.get_args(DemoRow)
    split: Literal["test", "validation"] = "test"
    items: PositiveInt = 300
    perception_questions: PositiveInt = 300
    scales: tuple[float, ...] = (0.1, 0.2, 0.3, 0.5, 0.75, 1.0)
    validation_items: PositiveInt = 100
    donor_steps: PositiveInt = 80
    merge: Annotated[Mapping[str, Any], _parse_merge_keys] = dataclasses.field(default_factory=dict)
    examples: PositiveInt | None = None
    steps: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    alpha: NonNegativeFloat | None = None
    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        for key in ("skills", "rows"):
            if not getattr(self, key):
                raise InputError(f"{key} is empty. Name at least one, or leave the key out.")
