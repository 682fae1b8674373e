"""Our forward pass with one decoder block in memory at a time."""

import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from conversion.names import Tree
from frism_jax import progress
from frism_jax.models.decoder import Decoder
from frism_jax.models.loading import name_table, parameter_shapes
from frism_jax.models.model import Model
from frism_jax.parallel.sharding import shardings
from frism_jax.processing.batching import DecoderInputs


def our_stages(plan: Model, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """What enters the first block and what leaves each, and the logits. `plan` holds shapes only."""
    decoder, checkpoint = dataclasses.replace(plan.config.decoder, depth=1), plan.checkpoint
    module = plan.family.module(dataclasses.replace(plan.config, decoder=decoder))
    table, shapes = name_table(plan.family, module, checkpoint), parameter_shapes(module)
    params = table.to_tree(checkpoint, shardings(shapes, plan.mesh))
    model = plan.replace(params=params, module=module, table=table)
    rules = {name: rule for name, (rule, _) in table.slots.items() if rule.path.startswith("decoder/layers/")}

    def read(layer: int, name: str) -> np.ndarray:
        return checkpoint.read(rules[name].name.format(layer))

    prompt = model.inputs(**inputs)
    bound = model.decoder.bind({"params": params["decoder"]})
    x, additions = bound.embed_inputs(prompt)
    stages = {"embeddings": np.asarray(x)}
    for layer in progress.track(range(plan.config.decoder.depth), "Our blocks"):
        tensors: Any = types.SimpleNamespace(read=functools.partial(read, layer))
        x = _block(model.decoder, model.with_tensors(tensors, rules).params["decoder"], x, prompt)
        stages[f"block {layer}"] = np.asarray(x)
        x = x + additions[layer] if layer < len(additions) else x
    return stages | {"logits": np.asarray(bound.unembed(bound.final_norm(x)))}


@functools.partial(jax.jit, static_argnums=0)
def _block(decoder: Decoder, params: Tree, x: Array, prompt: DecoderInputs) -> Array:
    return decoder.bind({"params": params}).run_layers(x, prompt.positions, prompt.visible).hidden
