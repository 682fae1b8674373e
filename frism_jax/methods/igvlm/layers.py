"""The layers that iGVLM trains. They condition the vision tower on an instruction, and fuse its two branches."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from conversion.errors import InputError
from conversion.names import Tree
from frism_jax.methods.igvlm.options import IGVLMOptions
from frism_jax.methods.igvlm.text_encoder import TextFeatures
from frism_jax.models.family import LanguageModel
from frism_jax.nn.adaln import layer_norm
from frism_jax.nn.conditioning import AdaLN, Conditioning, CrossAttention, States
from frism_jax.parallel.sharding import constrain_batch_sharding

CONDITIONING_LAYERS = (
    *("text_norm", "text_proj"),
    *("adaln_kernel", "adaln_bias"),
    *("query_kernel", "key_kernel", "value_kernel", "output_kernel"),
)
"""The names of the parameters that bring the instruction into the tower. The others join the two branches."""
_NORM_EPSILON = 1e-6


class AdapterLayers(nn.Module):
    """Holds every trainable parameter of the iGVLM adapter.

    Attributes:
        width: The width of the vision tower.
        blocks: How many of the tower's blocks are conditioned.
    """

    options: IGVLMOptions
    width: int
    blocks: int

    @nn.compact
    def __call__(
        self, text: TextFeatures, static: list[States], run_tower: Callable[[Conditioning], list[States]]
    ) -> list[list[States]]:
        """Runs the conditioned branch of the tower, and fuses it with the frozen branch.

        By default that is `static + Z(norm(dynamic))`, where the linear layer Z starts at zero.

        Args:
            text: The encoded instructions. The views are divided evenly among them, in order.
            static: The outputs of the frozen branch, each as [views, patches, width].
            run_tower: Runs the conditioned blocks, and returns outputs like `static`.

        Returns:
            The sets of tower outputs to project: two with `fusion: interleave`, and otherwise one.
        """
        if self.options.conditioning == "none":
            dynamic = static
        elif self.options.conditioning == "adaln":
            dynamic = run_tower(self._adaln(text, views=len(static[0])))
        else:
            dynamic = run_tower(self._cross_attention(text, views=len(static[0])))

        if self.options.fusion == "interleave":
            return [static, dynamic]
        if self.options.fusion == "dynamic_only":
            return [dynamic]
        kernel_init = nn.initializers.zeros if self.options.zero_start else nn.initializers.lecun_normal()
        fused = []
        for index, (static_output, dynamic_output) in enumerate(zip(static, dynamic, strict=True)):
            normed = constrain_batch_sharding(layer_norm(_NORM_EPSILON, f"fusion_norm_{index}")(dynamic_output))
            fused.append(static_output + nn.Dense(self.width, kernel_init=kernel_init, name=f"fusion_{index}")(normed))
        return [fused]

    def _adaln(self, text: TextFeatures, views: int) -> AdaLN:
        """Returns two scales and two shifts for each block and view, from the pooled instruction."""
        instruction = self._project_text(text.pooled, views)
        bias = self.param("adaln_bias", nn.initializers.zeros, (self.blocks, 1, 4 * self.width))
        kernel = self._kernel_per_block("adaln", 4 * self.width, zeros=True)
        return AdaLN.from_projection(instruction @ kernel + bias)

    def _cross_attention(self, text: TextFeatures, views: int) -> CrossAttention:
        """Returns the weights, keys and values with which each block's patches attend to the instruction's tokens."""
        tokens = self._project_text(text.states, views)
        keys = jnp.einsum("vtw,bwo->bvto", tokens, self._kernel_per_block("key", self.width))
        values = jnp.einsum("vtw,bwo->bvto", tokens, self._kernel_per_block("value", self.width))
        visible = jnp.broadcast_to(text.visible.repeat(views // len(text.visible), axis=0), keys.shape[:3])
        query = self._kernel_per_block("query", self.width)
        output = self._kernel_per_block("output", self.width, zeros=True)
        return CrossAttention(query, keys, values, visible, output)

    def _project_text(self, features: Array, views: int) -> Array:
        """Maps text features to the tower's width, and repeats each row for the views that it conditions."""
        normed = constrain_batch_sharding(layer_norm(_NORM_EPSILON, "text_norm")(features))
        projected = nn.Dense(self.width, name="text_proj")(normed)
        return constrain_batch_sharding(projected.repeat(views // len(features), axis=0))

    def _kernel_per_block(self, name: str, outputs: int, zeros: bool = False) -> Array:
        initializer = nn.initializers.zeros if zeros else nn.initializers.lecun_normal(batch_axis=0)
        return self.param(f"{name}_kernel", initializer, (self.blocks, self.width, outputs))


def modulated_blocks(module: LanguageModel, options: IGVLMOptions) -> range:
    """Returns the indices of the ViT blocks that the instruction modulates: the last ones that the projector reads."""
    used = module.tower_blocks_used
    count = options.blocks or used
    if count > used:
        raise InputError(f"blocks is {options.blocks}, but the tower uses {used}. Lower it.")
    return range(used - count, used)


def check_options_fit(module: LanguageModel, options: IGVLMOptions) -> None:
    """Raises an InputError if the model cannot have an adapter with these options."""
    modulated_blocks(module, options)
    config = module.config
    has_plain_tiles = not (config.tower.frames or config.tower.padded_tiles or config.projector.grids)
    if options.pool_tokens and not has_plain_tiles:
        raise InputError(
            "pool_tokens averages each square tile's tokens, and this model lays its tokens out by the image's shape. "
            "Use LLaVA-1.5, SmolVLM, InternVL or Gemma 3, or set pool_tokens=false and lower max_pixels."
        )


def adapter_layers(module: LanguageModel, options: IGVLMOptions) -> AdapterLayers:
    """Returns the adapter's Flax module for this model's vision tower."""
    check_options_fit(module, options)
    return AdapterLayers(options, module.config.tower.width, len(modulated_blocks(module, options)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def init_adapter_params(module: LanguageModel, options: IGVLMOptions, text_width: int, key: Array) -> Tree:
    """Returns new float32 parameters. With the default options they leave the model's outputs unchanged."""
    layers = adapter_layers(module, options)
    states = jnp.zeros((1, 1, layers.width))
    outputs = module.tower_outputs(states, [states] * len(module.config.tower.taps))
    text = TextFeatures(jnp.zeros((1, 1, text_width)), jnp.ones((1, 1), bool), jnp.zeros((1, text_width)))
    return layers.init(key, text, outputs, lambda conditioning: outputs)["params"]
