"""What a family of models has to supply, and the module that all families extend."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from conversion.errors import InputError
from conversion.names import Rule
from conversion.source import Source
from frism_jax.models.decoder import Decoder, DecoderConfig
from frism_jax.models.vit import States, ViT, ViTConfig
from frism_jax.nn.activations import activation
from frism_jax.processing.batching import DecoderInputs
from frism_jax.recipes import ImageOptions


@dataclasses.dataclass(frozen=True)
class ProjectorConfig:
    shuffle: int = 1
    """The side of the square of patches that makes one image token."""
    activation: str = "gelu"
    bias: bool = True
    drops_first: bool = False
    """Whether the tower's first token, usually its class token, is left out."""
    grids: tuple[tuple[int, int], ...] = ()
    """The heights and widths, in pixels, that LLaVA-NeXT may fit an image into."""


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    decoder: DecoderConfig
    vision: ViTConfig | None = None
    image_token_id: int | None = None
    projector: ProjectorConfig = ProjectorConfig()


class LanguageModel(nn.Module):
    """A decoder over embeddings. A VLM adds a tower, and `project`."""

    config: ModelConfig
    taps_replace_last: ClassVar[bool] = False
    """Whether the tower's taps, if it has any, are read in place of its last states, and not beside them."""

    def setup(self) -> None:
        self.decoder = Decoder(self.config.decoder)
        if self.config.vision:
            self.vision = ViT(self.config.vision)

    def embed_text(self, token_ids: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return self.decoder.embed_text(token_ids)

    def embed_images(self, pixels: Any) -> Float[Array, "count tokens features"]:
        if not self.config.vision:
            raise InputError("A language model reads no images.")
        return self.project(self.tower_outputs(*self.vision(pixels)))

    def project(self, outputs: list[States]) -> Float[Array, "count tokens features"]:
        """From `tower_outputs` to tokens."""
        raise NotImplementedError

    @nn.nowrap
    def tower_outputs(self, last: States, tapped: list[States]) -> list[States]:
        return tapped if tapped and self.taps_replace_last else [*tapped, last]

    @property
    def tower_blocks_used(self) -> int:
        """How many of the tower's blocks its outputs depend on."""
        tower = self.config.vision
        assert tower
        return max(tower.taps) if tower.taps and self.taps_replace_last else tower.depth

    def __call__(self, inputs: DecoderInputs) -> Float[Array, "batch length vocab"]:
        return self.decoder.unembed(self.decoder.read(inputs)[0])

    def touch_all(self) -> None:
        """Uses every parameter once: `module.init(key, method="touch_all")` makes the whole tree."""
        self.decoder.unembed(self.decoder(self.embed_text(jnp.zeros((1, 1), jnp.int32)))[0])
        if self.config.vision:
            self.embed_images(self.config.vision.blank())


class Projector(nn.Module):
    """Two linear layers around an activation."""

    config: ModelConfig
    hidden: int

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens features"]) -> Float[Array, "*tokens width"]:
        own = self.config.projector
        x = activation(own.activation)(nn.Dense(self.hidden, own.bias, name="fc1")(x))
        return nn.Dense(self.config.decoder.width, own.bias, name="fc2")(x)


class TowerInputs(NamedTuple):
    """What the tower is shown of one image, or of a run of tiles, and how its outputs become tokens."""

    pixels: Any
    """The argument of `embed_images`: an array or a tree, whose first axis counts separate views."""
    order: Int[np.ndarray, " tokens"] | None = None
    """Which rows of the output, with the views end to end, are the tokens. By default all."""
    grid: tuple[int, int] | None = None
    """The tokens' rows and columns, where the decoder's rope follows them."""


ImageInputs = dict[str, Any]


class StoredOptions(NamedTuple):
    """Image options as changes to a model's files, under transformers' keys."""

    image_processor: dict[str, Any]
    config: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ImageProcessing:
    """A family's image handling on the host."""

    prepare: Callable[[ModelConfig, Any, Image.Image, ImageOptions], tuple[Sequence[int], ImageInputs]]
    """From the processor and one image: the tokens that stand for it in a prompt, and its image inputs."""
    views: Callable[..., list[TowerInputs]]
    """From the config and the processor's image inputs for a batch, as keywords: the views, without padding."""
    processor: Callable[[Source, ModelConfig], Any] | None = None
    """Our own processor, where transformers' needs torchvision."""
    stored_options: Callable[[ModelConfig, Any, ImageOptions], StoredOptions] | None = None
    """From the image processor and some options: the settings that make those the model's defaults."""


@dataclasses.dataclass(frozen=True)
class Family:
    module: type[LanguageModel]
    config: Callable[[Any], ModelConfig]
    """From transformers' config object, which supplies the defaults that config.json omits."""
    rules: Sequence[Rule]
    """Under the names that transformers gives the loaded model's parameters."""
    vision: ImageProcessing | None = None
    older: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """For a prefix of those names, the others that files may have."""
    unused: tuple[str, ...] = ()
    """Parts of the names of tensors that the model never reads. They are carried along."""
    remote: bool = False
    """Whether transformers knows the family only by its checkpoints' code. `config` then takes the `Source`."""

    def __hash__(self) -> int:
        return id(self)


def whole_tiles(config: ModelConfig, pixels: Any) -> Float[np.ndarray, "tiles 3 size size"]:
    assert config.vision
    size, tiles = config.vision.image_size, np.asarray(pixels, np.float32)
    if tiles.shape[1:] != (3, size, size):
        raise InputError(f"Tiles must be whole, of {size} by {size} pixels. Use the model's own processor.")
    return tiles


def pixel_shuffle(x: Float[Array, "tiles patches width"], shuffle: int) -> Float[Array, "tiles tokens features"]:
    """Joins each square of `shuffle` by `shuffle` patches into one token."""
    count, patches, width = x.shape
    side = round(patches**0.5) // shuffle
    return x.reshape(count, side, shuffle, side, shuffle, width).swapaxes(2, 3).reshape(count, side * side, -1)
