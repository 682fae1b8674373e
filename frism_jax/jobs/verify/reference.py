"""transformers' forward pass in float32. This is the one place where the product uses torch."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from conversion.errors import InputError, list_first
from frism_jax import progress
from frism_jax.models.model import Model


def their_stages(plan: Model, inputs: Mapping[str, np.ndarray], streamed: bool) -> dict[str, np.ndarray]:
    """What enters the first block and what leaves each, and the logits."""
    loader = transformers.AutoModelForImageTextToText if plan.family.vision else transformers.AutoModelForCausalLM
    model = (_streamed if streamed else _whole)(loader, plan).eval()
    blocks, stages = model.get_decoder().layers, {}

    def entering(block: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        stages["embeddings"] = (arguments[0] if arguments else keywords["hidden_states"]).numpy().copy()

    with torch.no_grad(), progress.task("transformers' blocks", len(blocks)) as advance:

        def leaving(layer: int, block: Any, arguments: Any, output: Any) -> None:
            stages[f"block {layer}"] = (output[0] if isinstance(output, tuple) else output).numpy().copy()
            advance(1)

        blocks[0].register_forward_pre_hook(entering, with_kwargs=True)
        for layer, block in enumerate(blocks):
            block.register_forward_hook(functools.partial(leaving, layer))
        logits = model(**{name: torch.tensor(value) for name, value in inputs.items()}, use_cache=False).logits
    return stages | {"logits": logits.numpy()}


def _whole(loader: Any, plan: Model) -> Any:
    source = plan.checkpoint.source
    model, info = loader.from_pretrained(
        source.folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"transformers finds no weights in {source.name} for {list_first(missing)}. Check the files.")
    return model


def _streamed(loader: Any, plan: Model) -> Any:
    """The model with each decoder block's weights read as it runs, and dropped afterwards."""
    config = transformers.AutoConfig.from_pretrained(plan.checkpoint.source.folder, trust_remote_code=False)
    # Parameters get no memory, while buffers such as rope's frequencies are computed as usual.
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, value: None if value is None or value.is_meta else torch.nn.Parameter(value.to("meta"))
    ):
        model = loader.from_config(config, dtype=torch.float32, trust_remote_code=False)
    loaded_names = {rule.path: rule.name for rule in plan.family.rules}
    stored = {loaded_names[rule.path].format(layer): name for name, (rule, layer) in plan.table.slots.items()}
    stored.setdefault("lm_head.weight", stored[loaded_names["decoder/embed/embedding"]])

    def fill(prefix: str, module: Any, *hook_arguments: Any, skipped: str | None = None) -> None:
        values = {}
        for name, blank in module.named_parameters(remove_duplicate=False):
            if not (skipped and name.startswith(skipped)):
                # What is not in our table is a part that the result does not depend on, such as a pooling head.
                own = stored.get(prefix + name)
                values[name] = (
                    torch.tensor(plan.checkpoint.read(own).astype(np.float32)) if own else torch.zeros(blank.shape)
                )
        module.load_state_dict(values, strict=False, assign=True)

    def drop(module: Any, *hook_arguments: Any) -> None:
        module.to("meta")

    blocks = model.get_decoder().layers
    prefix = next(f"{name}." for name, module in model.named_modules() if module is blocks)
    fill("", model, skipped=prefix)
    for layer, block in enumerate(blocks):
        block.register_forward_pre_hook(functools.partial(fill, f"{prefix}{layer}."))
        block.register_forward_hook(drop)
    return model
