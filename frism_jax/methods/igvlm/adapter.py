"""iGVLM: a second branch of the frozen tower, steered by the question, and its fusion with the plain branch.

    y = y_static + Z(norm(y_dynamic))

The branches share their weights, and all that comes before the first steered block. docs/igvlm.md says which parts
are the paper's.
"""

import dataclasses
import functools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from conversion.errors import InputError
from conversion.names import Tree
from frism_jax import progress
from frism_jax.data.example import Example
from frism_jax.methods.igvlm.text_encoder import TextFeatures, TextModel, TokenizedText
from frism_jax.models.family import LanguageModel
from frism_jax.models.vit import ViT, ViTState, layer_norm
from frism_jax.nn.conditioning import AdaLN, Conditioning, CrossAttention, States
from frism_jax.recipes import IGVLMOptions

_EPSILON = 1e-6


class StaticBranch(NamedTuple):
    """The plain branch's pass over some views, which serves every question."""

    fork: ViTState | None
    """Where the steered branch starts."""
    outputs: list[States]


class AdapterLayers(nn.Module):
    """All that iGVLM trains."""

    options: IGVLMOptions
    width: int
    blocks: int

    def _stack(self, name: str, inputs: int, outputs: int, zeros: bool = False) -> Array:
        start = nn.initializers.zeros if zeros else nn.initializers.lecun_normal(batch_axis=0)
        return self.param(f"{name}_kernel", start, (self.blocks, inputs, outputs))

    @nn.compact
    def __call__(self, meaning: TextFeatures, static: list[States], branch: Any) -> list[list[States]]:
        """The one or two sets of tower outputs to project. `branch` runs the tower under a `Conditioning`."""
        own = self.options
        dynamic = static if own.conditioning == "none" else branch(self._guidance(meaning, len(static[0])))
        if own.fusion != "add":
            return [static, dynamic] if own.fusion == "interleave" else [dynamic]
        start = nn.initializers.zeros if own.zero_start else nn.initializers.lecun_normal()
        added = (
            nn.Dense(self.width, kernel_init=start, name=f"fusion_{n}")(layer_norm(_EPSILON, f"fusion_norm_{n}")(y))
            for n, y in enumerate(dynamic)
        )
        return [[plain + more for plain, more in zip(static, added, strict=True)]]

    def _guidance(self, meaning: TextFeatures, views: int) -> Conditioning:
        is_pooled, width = self.options.conditioning == "adaln", self.width
        x = layer_norm(_EPSILON, "text_norm")(meaning.pooled if is_pooled else meaning.states)
        x = nn.Dense(width, name="text_proj")(x).repeat(views // len(x), axis=0)
        if is_pooled:
            bias = self.param("adaln_bias", nn.initializers.zeros, (self.blocks, 1, 4 * width))
            values = (x @ self._stack("adaln", width, 4 * width, zeros=True) + bias).reshape(-1, views, 4, width)
            return AdaLN(values[:, :, :2], values[:, :, 2:])
        keys, values = (jnp.einsum("vtw,bwo->bvto", x, self._stack(name, width, width)) for name in ("key", "value"))
        visible = jnp.broadcast_to(meaning.visible.repeat(views // len(meaning.visible), axis=0), keys.shape[:3])
        query, output = self._stack("query", width, width), self._stack("output", width, width, zeros=True)
        return CrossAttention(query, keys, values, visible, output)


class IGVLMAdapter(struct.PyTreeNode):
    params: Tree
    """Of `AdapterLayers`."""
    text_params: Tree
    text: TextModel = struct.field(pytree_node=False)
    options: IGVLMOptions = struct.field(pytree_node=False)

    @property
    def copies(self) -> int:
        """How many tokens stand where the plain model has one."""
        return 2 if self.options.fusion == "interleave" else 1

    def instruction(self, question: str) -> str:
        """What of the question steers the tower. Earlier turns never do."""
        lines = re.sub(r"^Hint: .*?\nQuestion: ", "", question, flags=re.DOTALL).strip().splitlines() or [""]
        return {"question": question, "first_line": lines[0], "nothing": ""}[self.options.guided_by]

    def words(self, questions: Sequence[str]) -> TokenizedText:
        return self.text.words([self.instruction(question) for question in questions])

    def warn_of_long(self, examples: Sequence[Example]) -> None:
        pictured = [example for example in examples if example.images and self.options.conditioning != "none"]
        if long := [example for example in pictured if self.text.is_too_long(self.instruction(example.question))]:
            progress.warn(
                f"{long[0].origin}: the instruction has over {self.text.module.length} tokens, which is all that the "
                f"text encoder reads ({len(long)} of {len(pictured)} do). Only its start steers the tower; the "
                "language model reads it whole. Put what to look for first."
            )


def modulated_blocks(module: LanguageModel, options: IGVLMOptions) -> range:
    """The last `blocks` of those whose output is used."""
    if (options.blocks or 0) > module.tower_blocks_used:
        raise InputError(f"blocks is {options.blocks}, but the tower uses {module.tower_blocks_used}. Lower it.")
    return range(module.tower_blocks_used - (options.blocks or module.tower_blocks_used), module.tower_blocks_used)


def adapter_layers(module: LanguageModel, options: IGVLMOptions) -> AdapterLayers:
    assert module.config.vision
    return AdapterLayers(options, module.config.vision.width, len(modulated_blocks(module, options)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_static_branch(module: LanguageModel, options: IGVLMOptions | None, params: Tree, pixels: Any) -> StaticBranch:
    tower = module.config.vision
    assert tower
    forks = [modulated_blocks(module, options).start] if options and options.conditioning != "none" else []
    run: Any = ViT(dataclasses.replace(tower, taps=(*tower.taps, *forks)))
    last, tapped = run.apply({"params": params["vision"]}, pixels)
    own = tapped[: len(tower.taps)]
    geometry = (pixels.places, pixels.real) if tower.frames else (None, None)
    return StaticBranch(ViTState(tapped[-1], own, *geometry) if forks else None, module.tower_outputs(last, own))


@jax.jit
def encode_instructions(guide: IGVLMAdapter, words: TokenizedText) -> TextFeatures:
    return guide.text.module.apply({"params": guide.text_params}, words)  # type: ignore[return-value]


@functools.partial(jax.jit, static_argnums=0)
def run_dynamic_branch(
    module: LanguageModel, params: Tree, seen: StaticBranch, guide: IGVLMAdapter, meaning: TextFeatures
) -> list[list[States]]:
    """Each row of `meaning` steers an equal run of the views."""
    tower, blocks = module.config.vision, modulated_blocks(module, guide.options)
    assert tower

    def branch(guidance: Conditioning) -> list[States]:
        layers = jax.tree.map(operator.itemgetter(slice(blocks.start, blocks.stop)), params["vision"]["layers"])
        run: Any = ViT(tower, parent=None)
        ends = run.apply({"params": params["vision"] | {"layers": layers}}, seen.fork, blocks, guidance)
        return module.tower_outputs(*ends)

    own = adapter_layers(module, guide.options)
    return own.apply({"params": guide.params}, meaning, seen.outputs, branch)  # type: ignore[return-value]


@functools.partial(jax.jit, static_argnums=0)
def project_branches(
    module: LanguageModel, params: Tree, seen: StaticBranch, guide: IGVLMAdapter | None, meaning: TextFeatures | None
) -> Float[Array, "views tokens copies features"]:
    sets = run_dynamic_branch(module, params, seen, guide, meaning) if guide else [seen.outputs]
    return jnp.stack([module.apply({"params": params}, outputs, method="project") for outputs in sets], axis=2)  # type: ignore[misc]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def init_adapter_params(module: LanguageModel, options: IGVLMOptions, text_width: int, key: Array) -> Tree:
    """Parameters, in float32, with which the model is the plain one, unless an ablation says otherwise."""
    own, tower = adapter_layers(module, options), module.config.vision
    assert tower
    states, words = jnp.zeros((1, 1, own.width)), jnp.zeros((1, 1, text_width))
    outputs = module.tower_outputs(states, [states] * len(tower.taps))
    meaning = TextFeatures(words, jnp.ones((1, 1), bool), words[0])
    return own.init(key, meaning, outputs, lambda guidance: outputs)["params"]
