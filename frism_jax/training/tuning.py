"""Next-token training of an adapter, a projector, a soft prompt, a LoRA or a whole language model. Pure."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from conversion.names import Tree
from frism_jax.methods.igvlm.adapter import (
    IGVLMAdapter,
    StaticBranch,
    encode_instructions,
    project_branches,
    run_static_branch,
)
from frism_jax.methods.igvlm.text_encoder import TokenizedText
from frism_jax.models.decoder import Decoder, read_ends
from frism_jax.models.family import LanguageModel
from frism_jax.models.model import overlay
from frism_jax.models.soft_prompt import SoftPrompt
from frism_jax.nn.gated_svd import DELTAS
from frism_jax.processing.batching import Batch
from frism_jax.recipes import TrainRecipe
from frism_jax.training import lora
from frism_jax.training.losses import at_answers, masked_mean, token_losses
from frism_jax.training.stage_loader import ImageBatch
from frism_jax.training.step import Metrics, Objective

_MOST_ENDS = 256
"""Their attention is not fused, so its scores take memory."""
Frozen = tuple[Tree, IGVLMAdapter | None]
Loss = Callable[[Float[Array, ""], Float[Array, "batch length width"], Batch], tuple[Float[Array, ""], Metrics]]
"""From the answers' cross-entropy and the final states to the loss, and what to log."""


def cast(tree: Tree, dtype: jax.typing.DTypeLike) -> Tree:
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def trained_parts(params: Tree, stage: TrainRecipe) -> list[str]:
    """All but the tower and the decoder is the projector."""
    wanted = {"vision": False, "decoder": stage.llm_tuning == "full"}
    return [name for name in params if wanted.get(name, stage.train_projector)]


def init_trainable(
    params: Tree, steering: Tree | None, soft: SoftPrompt | None, stage: TrainRecipe, key: Array
) -> Tree:
    """What the stage trains, in float32: `weights` of the model, and maybe `steering`, `soft` and `lora`."""
    trained: Tree = {"weights": {name: params[name] for name in trained_parts(params, stage)}}
    if stage.method == "igvlm" and steering is not None:
        trained["steering"] = steering
    if soft:
        trained["soft"] = jnp.concatenate(soft)
    if factors := lora.init_factors(params, stage, key):
        trained["lora"] = factors
    return cast(trained, jnp.float32)


def image_features(
    module: LanguageModel, params: Tree, guide: IGVLMAdapter | None, sights: ImageBatch
) -> Float[Array, "rows length features"]:
    views = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), sights.views)
    seen = (
        views if isinstance(views, StaticBranch) else run_static_branch(module, guide and guide.options, params, views)
    )
    meaning = encode_instructions(guide, sights.words) if isinstance(sights.words, TokenizedText) else sights.words
    tokens = project_branches(module, params, seen, guide, meaning)
    by_row = tokens.reshape(len(sights.sources), -1, tokens.shape[-1])
    return jnp.take_along_axis(by_row, sights.sources[..., None], axis=1)


def ends_alone(trained: Tree, stage: TrainRecipe, batch: Batch) -> int:
    """Where only a postfix is trained, how many tokens of a row need a backward pass. Else, or if they are many, 0."""
    others = jax.tree.leaves({name: own for name, own in trained.items() if name != "soft"})
    if others or stage.prefix or "soft" not in trained:
        return 0
    count = trained["soft"].shape[0] + batch.positions.shape[1] - 1
    return count if count <= min(_MOST_ENDS, batch.inputs.token_ids.shape[1] // 2) else 0


def make_objective(module: LanguageModel, stage: TrainRecipe, loss: Loss | None = None) -> Objective:
    """By default the mean cross-entropy of the answers' tokens."""
    config = module.config.decoder

    def objective(trained: Tree, frozen: Frozen, batch: Batch) -> tuple[Float[Array, ""], Metrics]:
        params, guide = frozen
        own = cast(trained, params["decoder"]["embed"]["embedding"].dtype)
        deltas = lora.deltas(own.get("lora", {}), stage)
        # The tower's layers take no delta beside their weights, so theirs is folded in.
        params = overlay(params | own["weights"], lora.folded(params, deltas.keys() - {"decoder"}, deltas))
        guide = guide and guide.replace(params=own.get("steering", guide.params))
        if batch.sights:
            features = image_features(module, params, guide, batch.sights)
        else:
            features = jnp.zeros((*batch.inputs.token_ids.shape, config.feature_width))
        if batch.marks and "soft" in own:
            features = SoftPrompt.of(own["soft"], stage.prefix).among(features, batch.marks.owners)
        decoder = Decoder(config).bind({"params": params["decoder"], DELTAS: deltas.get("decoder", {})})
        inputs = batch.inputs._replace(image_features=features)
        if not loss and (count := ends_alone(own, stage, batch)):
            start = jnp.maximum(batch.positions[:, 0] + 1 - len(own["soft"]), 0)
            hidden = read_ends(Decoder(config), params["decoder"], inputs, start, count)
            batch = batch._replace(positions=jnp.maximum(batch.positions - start[:, None], 0))
        else:
            hidden, _ = decoder.read(inputs)
        _, each = token_losses(decoder.unembed, at_answers(hidden, batch), batch.labels)
        cross_entropy = masked_mean(each, batch.imitated, None if batch.tokens is None else batch.tokens[1])
        return loss(cross_entropy, hidden, batch) if loss else (cross_entropy, {})

    return objective


def make_optimizer(stage: TrainRecipe, steps: int) -> optax.GradientTransformation:
    """AdamW with gradients clipped to norm 1, a linear warm-up, a hold, and cosine decay. Only kernels decay."""
    warm, peak = min(round(stage.warmup * steps), steps - 1), stage.learning_rate
    turn = min(warm + round(stage.hold * steps), steps - 1)
    rising = optax.linear_schedule(peak / (warm + 1), peak, warm)
    schedule = optax.join_schedules([rising, optax.cosine_decay_schedule(peak, steps - turn)], [turn])

    def kernels(tree: Tree) -> Tree:
        return jax.tree.map_with_path(lambda path, _: "kernel" in jax.tree_util.keystr(path), tree)

    adam = optax.adamw(schedule, weight_decay=stage.weight_decay, mask=kernels)
    return optax.chain(optax.clip_by_global_norm(1.0), adam)
