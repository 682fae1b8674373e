"""The keys of `frism train` that all training methods share. A key's docstring describes it in docs/recipes.md.

A method declares its further keys in its folder, and `methods.training_methods` joins them all into one flat recipe.
"""

import dataclasses
from typing import Any, Literal, TypeVar

from frism_jax.recipes.keys import DeviceOptions, EpisodeOptions, ImageOptions
from frism_jax.recipes.values import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Seed

Options = TypeVar("Options")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageOptions(EpisodeOptions):
    """The keys that may differ from stage to stage."""

    hide_choices: bool = False
    """Do not list a question's choices, and teach the text of the right one."""
    llm_tuning: Literal["frozen", "lora", "full"] = "frozen"
    """How the language model is trained: `frozen`, `lora` on the projections of each block, or `full`."""
    tower_tuning: Literal["frozen", "lora"] = "frozen"
    """How the vision tower is trained: `frozen`, or `lora` on its blocks' attention and MLP matrices."""
    train_projector: bool = False
    """Train everything between the vision tower and the language model."""
    lora_rank: PositiveInt = 16
    """The rank of a LoRA."""
    lora_alpha: PositiveFloat = 32.0
    """A LoRA's update is multiplied by this, divided by the rank."""
    steps: NonNegativeInt | None = None
    """The number of training steps, in place of `epochs`. With 0, no data is needed."""
    epochs: PositiveFloat = 1.0
    """The number of passes over the data."""
    batch_size: PositiveInt = 8
    """Examples per step, over all devices."""
    accumulate: PositiveInt = 1
    """The number of microbatches that each batch is split into, for gradient accumulation."""
    learning_rate: PositiveFloat = 2e-4
    """AdamW's peak learning rate, with cosine decay to 0. Gradients are clipped to norm 1."""
    warmup: Fraction = 0.03
    """The fraction of the steps over which the learning rate rises."""
    hold: Fraction = 0.0
    """The fraction of the steps for which it then stays at its peak."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay, on the matrices of linear layers."""

    @property
    def microbatch_size(self) -> int:
        """The number of examples in one forward and backward pass, over all devices."""
        return self.batch_size // self.accumulate


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainRecipe(ImageOptions, DeviceOptions, StageOptions):
    """The keys of one stage, together with those that hold for the whole run."""

    method: str = ""
    """`igvlm` (the default), `finetune` or `lsc`, as the registry of training methods lists them."""
    vlm: str | None = None
    """The model to start from. For `finetune` it may be a language model."""
    vision_tower: str | None = None
    """In place of `vlm`: the CLIP or SigLIP model of
    [a new VLM](vision.md#a-new-vlm-from-a-tower-and-a-language-model)."""
    llm: str | None = None
    """The language model of that new VLM."""
    prefix: NonNegativeInt = 0
    """The number of trained soft-prompt vectors before every prompt. They start as the embeddings of random tokens."""
    postfix: NonNegativeInt = 0
    """The number of such vectors between the prompt and the answer."""
    as_adapter: bool = False
    """Write the LoRA in PEFT's format, and no whole model. Nothing else may be trained."""
    max_length: PositiveInt | None = None
    """Examples of more tokens are counted, reported and left out. If unset, one that is too long for the model is
    refused."""
    out_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """The dtype of the output. If unset, each tensor keeps its dtype, unless rounding would erase most of the
    change."""
    cache_tower: bool = False
    """Run the frozen vision tower once for each image, and cache its states, and up to 2,048 encoded instructions. A
    SmolVLM tile takes 6 MB, so this is for small data."""
    pool_images: bool = False
    """For `lsc`: encode each image once, and show it as [one token](vision.md#pooled-images), the mean of its
    tokens."""
    batch_by_image: bool = True
    """Draw the examples on one image together, so that they [share its tokens](scaling.md#packed-rows)."""
    seed: Seed = 0
    """Chooses the order of the examples and the initial parameters."""
    profile: bool = False
    """[Trace](scaling.md#metrics-and-profiles) a few steps."""
    custom_functions: tuple[Literal["optimizer"], ...] = ()
    """In a saved recipe: whether the run was given an `optimizer` from Python. Repeating the run needs it again."""

    @property
    def caches_images(self) -> bool:
        """Whether the vision tower runs before the training, and not in each step."""
        return self.cache_tower or self.pool_images

    @property
    def changes_prompt_states(self) -> bool:
        """Whether the stage trains anything that the prompt's hidden states depend on. A postfix does not count."""
        tunes_blocks = self.llm_tuning != "frozen" or self.tower_tuning != "frozen"
        return tunes_blocks or self.train_projector or self.prefix > 0

    def options(self, options_class: type[Options]) -> Options:
        """Returns the keys that a method's options dataclass declares, as an instance of it."""
        declared = {field.name for field in dataclasses.fields(options_class)}  # type: ignore[arg-type]
        return options_class(**{key: value for key, value in vars(self).items() if key in declared})

    def changed_keys(self) -> dict[str, Any]:
        """Returns the keys whose values differ from their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {key: getattr(self, key) for key, default in defaults.items() if getattr(self, key) != default}
