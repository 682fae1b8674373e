"""Next-token training of an adapter, a projector, a LoRA or a whole language model. Pure."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from conversion.names import Tree
from frism_jax.data.batching import Batch
from frism_jax.layers.gated_delta import DELTAS, GatedDelta
from frism_jax.merging.deltas import in_projections, projections
from frism_jax.models.decoder import Decoder
from frism_jax.models.family import LanguageModel
from frism_jax.models.guide import Guide, Seen, embed_seen, see, understand
from frism_jax.models.text_encoder import Words
from frism_jax.recipes import TrainRecipe
from frism_jax.training.course import Sights
from frism_jax.training.losses import answer_states, masked_mean, token_losses
from frism_jax.training.step import Metrics, Objective

Frozen = tuple[Tree, Guide | None]


def cast(tree: Tree, dtype: jax.typing.DTypeLike) -> Tree:
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def trained_parts(params: Tree, stage: TrainRecipe) -> list[str]:
    """The tower is never trained. All but it and the decoder is the projector."""
    wanted = {"vision": False, "decoder": stage.llm_tuning == "full"}
    return [name for name in params if wanted.get(name, stage.train_projector)]


def first_values(params: Tree, steering: Tree | None, stage: TrainRecipe, key: Array) -> Tree:
    """What the stage trains, in float32: `weights` of the model, and maybe `steering` and `lora`."""
    trained = {"weights": {name: params[name] for name in trained_parts(params, stage)}}
    if stage.method == "igvlm" and steering is not None:
        trained["steering"] = steering
    if stage.llm_tuning == "lora":
        start, rank = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", batch_axis=0), stage.lora_rank
        trained["lora"] = in_projections(
            {
                name: {
                    "left": start(jax.random.fold_in(key, number), (*kernel.shape[:2], rank)),
                    "right": jnp.zeros((len(kernel), rank, kernel.shape[2])),
                }
                for number, (name, kernel) in enumerate(sorted(projections(params).items()))
            }
        )
    return cast(trained, jnp.float32)


def lora_deltas(lora: Tree, stage: TrainRecipe) -> Tree:
    def delta(left: Array, right: Array) -> GatedDelta:
        return GatedDelta(left, jnp.full(right.shape[:2], stage.lora_alpha / stage.lora_rank), right)

    return in_projections({name: delta(**own) for name, own in projections(lora).items()})


def image_features(
    module: LanguageModel, params: Tree, guide: Guide | None, sights: Sights
) -> Float[Array, "rows length features"]:
    views = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), sights.views)
    seen = views if isinstance(views, Seen) else see(module, guide and guide.options, params, views)
    meaning = understand(guide, sights.words) if isinstance(sights.words, Words) else sights.words
    tokens = embed_seen(module, params, seen, guide, meaning)
    by_row = tokens.reshape(len(sights.sources), -1, tokens.shape[-1])
    return jnp.take_along_axis(by_row, sights.sources[..., None], axis=1)


def make_objective(module: LanguageModel, stage: TrainRecipe) -> Objective:
    """The mean cross-entropy of the answers' tokens."""
    config = module.config.decoder

    def objective(trained: Tree, frozen: Frozen, batch: Batch) -> tuple[Float[Array, ""], Metrics]:
        params, guide = frozen
        own = cast(trained, params["decoder"]["embed"]["embedding"].dtype)
        params = params | own["weights"]
        guide = guide and guide.replace(params=own.get("steering", guide.params))
        if batch.sights:
            features = image_features(module, params, guide, batch.sights)
        else:
            features = jnp.zeros((*batch.inputs.token_ids.shape, config.feature_width))
        batch = batch._replace(inputs=batch.inputs._replace(image_features=features))
        deltas = {DELTAS: lora_deltas(own["lora"], stage)["decoder"]} if "lora" in own else {}
        decoder = Decoder(config).bind({"params": params["decoder"], **deltas})
        _, cross_entropy = token_losses(decoder.unembed, answer_states(decoder, batch), batch.labels)
        return masked_mean(cross_entropy, batch.imitated, None if batch.tokens is None else batch.tokens[1]), {}

    return objective


def make_optimizer(stage: TrainRecipe, steps: int) -> optax.GradientTransformation:
    """AdamW with gradients clipped to norm 1, a linear warm-up and cosine decay. Only kernels decay."""
    warm, peak = min(round(stage.warmup * steps), steps - 1), stage.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(peak / (warm + 1), peak, warm, steps)

    def kernels(tree: Tree) -> Tree:
        return jax.tree.map_with_path(lambda path, _: "kernel" in jax.tree_util.keystr(path), tree)

    adam = optax.adamw(schedule, weight_decay=stage.weight_decay, mask=kernels)
    return optax.chain(optax.clip_by_global_norm(1.0), adam)
