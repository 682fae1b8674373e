"""How a training step turns images into the features of their image tokens.

The work has two halves. `run_tower` depends on the pixels alone, so its outputs can be cached while the tower is
frozen. `project` does the rest, and may also read each row's question. A "view" is one input of the vision tower: a
whole image, or one tile of it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from conversion.names import Tree
from conversion.source import Source
from frism_jax.data.example import Example
from frism_jax.models.family import LanguageModel
from frism_jax.models.model import Model
from frism_jax.processing.chat import ChatFormat
from frism_jax.recipes.training import TrainRecipe

if TYPE_CHECKING:
    from frism_jax.report.page import Section

Conditioner = Callable[[Sequence[str]], Any]
"""A function from each row's question to a tree of arrays, with rows on the first axis, or to None."""


class ImageBatch(NamedTuple):
    """The images of a batch. Exactly one of `pixels` and `tower_outputs` is set.

    Attributes:
        pixels: The tower's inputs, as a tree whose leaves are `[rows, views, ...]`, padded with zeros.
        tower_outputs: The cached results of `ImagePipeline.run_tower`, laid out in the same way.
        feature_indices: For each image token, its index among the features of its row's views.
        conditioning: What the pipeline's `Conditioner` made of the rows' questions.
        feature_weights: In a family that interpolates its image tokens, the weights of the several features that
            `feature_indices` then lists for each token.
    """

    pixels: Any
    tower_outputs: Any
    feature_indices: Int[Array | np.ndarray, "rows length *terms"]
    conditioning: Any
    feature_weights: Float[Array | np.ndarray, "rows length terms"] | None = None


class ImagePipeline:
    """The model's vision tower, followed by its projector.

    A method that adds trainable layers to those two, as iGVLM does, subclasses this. Here "adapter" means those layers,
    and not a LoRA.

    To the rest of the training code, the adapter is an opaque pytree, and its parameters a tree inside it. The plain
    pipeline has None for both. A pipeline itself holds no arrays.
    """

    # Setting up.

    def sources(self) -> dict[str, Source]:
        """Returns the further models that the pipeline reads, by recipe key."""
        return {}

    def check_architecture(self, module: LanguageModel) -> None:
        """Refuses a model that the adapter cannot be added to. This runs before any weights are downloaded."""

    def attach_adapter(self, unloaded: Model) -> Model:
        """Checks the headers of the adapter's files, and adds the adapter to a model that has only shapes."""
        return unloaded

    def fingerprints(self) -> tuple[str | None, str | None]:
        """Returns the fingerprints of a trained adapter that the run starts from, and of the adapter's frozen model."""
        return None, None

    def load(self, model: Model, examples: Sequence[Example], seed: int) -> tuple[Model, Tree | None]:
        """Returns `model` with the adapter, and the adapter's initial parameters in float32."""
        return model, None

    def adapter_of(self, model: Model) -> Any:
        """Returns the model's adapter, which the training step takes among its frozen arrays."""
        return None

    def with_adapter_params(self, model: Model, adapter_params: Tree | None) -> Model:
        """Returns `model` with these parameters in its adapter."""
        return model

    def keys_in_force(self) -> dict[str, Any]:
        """Returns the recipe keys that describe the adapter. A stored adapter decides them, and not the recipe."""
        return {}

    def learning_rates(self, stage: TrainRecipe) -> dict[str, float]:
        """Returns the peak learning rates that differ from the stage's, by top-level name in the adapter's tree."""
        return {}

    # Building batches.

    def tower_cache_key(self) -> Any:
        """Returns a JSON value with all the settings that change what `run_tower` returns."""
        return None

    def conditioner(self) -> Conditioner:
        """Returns the function that prepares the questions of a batch."""
        return lambda questions: None

    def cached_conditioner(self, model: Model, questions: Sequence[str]) -> Conditioner:
        """Returns a `conditioner` that has done its frozen work for these questions ahead of time."""
        return self.conditioner()

    def blank_conditioning(self, rows: int) -> Any:
        """Returns arrays with the shapes of the `conditioner`'s output. This needs no tokenizer."""
        return None

    # Inside the training step.

    def run_tower(self, module: LanguageModel, params: Tree, pixels: Any) -> Any:
        """Returns the tower's outputs, as a tree with views on the first axis of each leaf."""
        return _run_tower(module, params, pixels)

    def project(
        self,
        module: LanguageModel,
        params: Tree,
        tower_outputs: Any,
        conditioning: Any,
        adapter: Any,
        adapter_params: Tree | None,
    ) -> Float[Array, "views *tokens features"]:
        """Returns the features of each view's tokens. `adapter_params`, if given, replace those in `adapter`."""
        return module.apply({"params": params}, tower_outputs, method="project")  # type: ignore[return-value]

    def features(
        self, module: LanguageModel, params: Tree, images: ImageBatch, adapter: Any, adapter_params: Tree | None = None
    ) -> Float[Array, "rows length features"]:
        """Returns a feature at every position of every row. Only those at image tokens have a meaning."""
        if images.tower_outputs is None:
            tower_outputs = self.run_tower(module, params, _flatten_rows(images.pixels))
        else:
            tower_outputs = _flatten_rows(images.tower_outputs)
        by_view = self.project(module, params, tower_outputs, images.conditioning, adapter, adapter_params)
        by_row = by_view.reshape(len(images.feature_indices), -1, by_view.shape[-1])
        if images.feature_weights is None:
            return jnp.take_along_axis(by_row, images.feature_indices[..., None], axis=1)
        terms = jax.vmap(lambda features, indices: features[indices])(by_row, images.feature_indices)
        return (terms * images.feature_weights[..., None]).sum(axis=2).astype(by_row.dtype)

    # Reporting and planning.

    def private_report_sections(self, model: Model, chat: ChatFormat, examples: Sequence[Example]) -> "list[Section]":
        """Returns sections about the trained model. They may show training data, so they are not published."""
        return []

    def adapter_shapes(self, module: LanguageModel, dtype: np.dtype) -> tuple[Any, Tree | None]:
        """Returns the shapes of the adapter and of its parameters, for `frism plan`."""
        return None, None

    def differentiated_blocks(self, module: LanguageModel) -> int:
        """Returns how many of the tower's blocks the adapter's gradient passes through, for `frism plan`."""
        return 0


@functools.partial(jax.jit, static_argnums=0)
def _run_tower(module: LanguageModel, params: Tree, pixels: Any) -> Any:
    return module.apply({"params": params}, method=lambda bound: bound.tower_outputs(*bound.vision(pixels)))


def _flatten_rows(tree: Any) -> Any:
    """Reshapes each leaf from `[rows, views, ...]` to `[rows * views, ...]`."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)
