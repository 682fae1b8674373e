"""The trainable parameters, the objective and the optimiser of a stage of `frism train`, as pure functions.

The trainable parameters are a dictionary with up to four entries. Run state stores them in the order of their keys.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from conversion.names import Tree
from frism_jax.models.decoder import Decoder
from frism_jax.models.family import LanguageModel
from frism_jax.models.model import overlay
from frism_jax.models.soft_prompt import SoftPrompt
from frism_jax.processing.batching import Batch
from frism_jax.recipes.training import TrainRecipe
from frism_jax.training import lora
from frism_jax.training.image_pipeline import ImagePipeline
from frism_jax.training.losses import masked_mean, select_answer_positions, token_losses
from frism_jax.training.method import Loss
from frism_jax.training.step import Metrics, Objective

WEIGHTS = "weights"
"""The key of the model's fully tuned parts: the projector, the decoder, both or neither."""
ADAPTER = "steering"
"""The key of the parameters of the image pipeline's adapter."""
SOFT_PROMPT = "soft"
"""The key of the soft prompt's vectors, `[prefix + postfix, width]`."""
LORA = "lora"
"""The key of the LoRA factors."""

ADAMW_KEYS = ("learning_rate", "modulation_learning_rate", "warmup", "hold", "weight_decay")
"""The recipe keys that only `make_optimizer` uses."""
_MAX_GRADIENT_NORM = 1.0
_MAX_SUFFIX_LENGTH = 256
"""Attention is not fused when only a suffix is differentiated, so a long suffix's scores would take much memory."""


def cast(tree: Tree, dtype: jax.typing.DTypeLike) -> Tree:
    """Returns `tree` with every leaf in `dtype`."""
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def _is_fully_tuned(part: str, stage: TrainRecipe) -> bool:
    """Returns whether the stage trains every weight of a top-level part of the parameters.

    All parts but the tower and the decoder belong to the projector.
    """
    if part == "vision":
        return False
    if part == "decoder":
        return stage.llm_tuning == "full"
    return stage.train_projector


def init_trainable(
    params: Tree, adapter_params: Tree | None, soft: SoftPrompt | None, stage: TrainRecipe, rng: Array
) -> Tree:
    """Returns the stage's trainable parameters, in float32. An adapter that stays frozen is passed as None."""
    trainable: Tree = {WEIGHTS: {part: params[part] for part in params if _is_fully_tuned(part, stage)}}
    if adapter_params is not None:
        trainable[ADAPTER] = adapter_params
    if soft:
        trainable[SOFT_PROMPT] = jnp.concatenate(soft)
    factors = lora.init_factors(params, stage, rng)
    if factors:
        trainable[LORA] = factors
    return cast(trainable, jnp.float32)


def differentiated_suffix(trainable: Tree, stage: TrainRecipe, batch: Batch) -> int:
    """Returns how many tokens at the end of each row need a backward pass, or 0 if the whole row gets one.

    If nothing but a postfix is trained, the prompt before it needs no gradient. That saves most of the backward pass,
    as long as the postfix and the answer are short.
    """
    other_leaves = jax.tree.leaves({key: value for key, value in trainable.items() if key != SOFT_PROMPT})
    if other_leaves or stage.prefix or SOFT_PROMPT not in trainable:
        return 0
    suffix_length = trainable[SOFT_PROMPT].shape[0] + batch.positions.shape[1] - 1
    row_length = batch.inputs.token_ids.shape[1]
    return suffix_length if suffix_length <= min(_MAX_SUFFIX_LENGTH, row_length // 2) else 0


def make_objective(
    module: LanguageModel, stage: TrainRecipe, pipeline: ImagePipeline, loss: Loss | None = None
) -> Objective:
    """Returns `objective(trainable, (params, adapter), batch)`, which gives the loss and its metrics.

    `params` are the model's frozen parameters, and `adapter` is `pipeline.adapter_of(model)`. Without `loss`, the
    objective is the mean cross-entropy of the answers' tokens.
    """
    config = module.config.decoder

    def objective(trainable: Tree, frozen: tuple[Tree, object], batch: Batch) -> tuple[Float[Array, ""], Metrics]:
        params, adapter = frozen
        trainable = cast(trainable, params["decoder"]["embed"]["embedding"].dtype)
        deltas = lora.as_deltas(trainable.get(LORA, {}), stage)
        # Only the decoder's layers can apply a delta beside their weights, so the tower's LoRA is merged in.
        tuned_tower = lora.merged_kernels(params, deltas, deltas.keys() - {"decoder"})
        params = overlay(params | trainable[WEIGHTS], tuned_tower)

        if batch.images:
            features = pipeline.features(module, params, batch.images, adapter, trainable.get(ADAPTER))
        else:
            features = jnp.zeros((*batch.inputs.token_ids.shape, config.feature_width))
        if batch.episodes and SOFT_PROMPT in trainable:
            soft_prompt = SoftPrompt.from_vectors(trainable[SOFT_PROMPT], stage.prefix)
            features = soft_prompt.insert_into(features, batch.episodes.image_indices)
        inputs = batch.inputs._replace(image_features=features)

        decoder = Decoder(config).bind({"params": params["decoder"]})
        suffix_length = differentiated_suffix(trainable, stage, batch) if loss is None else 0
        if suffix_length:
            # The postfix's last vector is the one that predicts the answer's first token.
            suffix_start = jnp.maximum(batch.positions[:, 0] + 1 - len(trainable[SOFT_PROMPT]), 0)
            hidden = decoder.forward_suffix(inputs, suffix_start, suffix_length)
            batch = batch._replace(positions=jnp.maximum(batch.positions - suffix_start[:, None], 0))
        else:
            hidden = decoder.forward(inputs, deltas=deltas.get("decoder")).hidden

        _, token_cross_entropy = token_losses(decoder.unembed, select_answer_positions(hidden, batch), batch.labels)
        # A microbatch's loss is divided by the mean number of answer tokens per microbatch, so that every token weighs
        # the same. That number is the second of `token_counts`, and the first counts distilled tokens.
        answer_tokens = None if batch.token_counts is None else batch.token_counts[1]
        cross_entropy = masked_mean(token_cross_entropy, batch.imitated, answer_tokens)
        return (cross_entropy, {}) if loss is None else loss(cross_entropy, hidden, batch)

    return objective


def make_optimizer(
    stage: TrainRecipe, steps: int, adapter_rates: Mapping[str, float] | None = None
) -> optax.GradientTransformation:
    """Returns AdamW with clipped gradients, whose weight decay applies only to kernels.

    The learning rate rises linearly, is held at its peak, and then follows a cosine to zero. `adapter_rates` gives
    other peaks to parts of the adapter, as `ImagePipeline.learning_rates` returns them.
    """
    peak = stage.learning_rate
    warmup_steps = min(round(stage.warmup * steps), steps - 1)
    decay_start = min(warmup_steps + round(stage.hold * steps), steps - 1)
    warmup_and_hold = optax.linear_schedule(peak / (warmup_steps + 1), peak, warmup_steps)
    decay = optax.cosine_decay_schedule(peak, steps - decay_start)
    schedule = optax.join_schedules([warmup_and_hold, decay], [decay_start])

    def is_kernel(tree: Tree) -> Tree:
        return jax.tree.map_with_path(lambda path, _: "kernel" in jax.tree_util.keystr(path), tree)

    adamw = optax.adamw(schedule, weight_decay=stage.weight_decay, mask=is_kernel)
    clip = optax.clip_by_global_norm(_MAX_GRADIENT_NORM)
    if not adapter_rates:
        return optax.chain(clip, adamw)

    def rescale(path: jax.tree_util.KeyPath, update: Array) -> Array:
        is_rescaled = path[0].key == ADAPTER and path[1].key in adapter_rates
        return update * (adapter_rates[path[1].key] / peak) if is_rescaled else update

    # AdamW's update is proportional to its learning rate, so scaling the update changes the rate.
    return optax.chain(clip, adamw, optax.stateless(lambda updates, _: jax.tree.map_with_path(rescale, updates)))
