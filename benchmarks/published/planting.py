"""Makes a donor whose delta has planted directions: some that blind the VLM, and as a control some random ones."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import frism_jax
from benchmarks.published.study import Study
from conversion.checkpoint import Checkpoint
from conversion.names import Tree
from conversion.source import locate
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.deltas import as_param_tree, projections
from frism_jax.methods.calibration import AnsweredSplit
from frism_jax.models.decoder import Decoder
from frism_jax.models.model import Model, overlay
from frism_jax.processing.batching import AnsweredPrompt, Batch
from frism_jax.training.batches import packed_forward_batches
from frism_jax.training.losses import answer_states, token_losses, training_head

PROJECTION = "v_proj"
BLINDING_LAYERS = slice(0, None, 2)
RANDOM_LAYERS = slice(1, None, 2)
_ANSWER_TOKENS = 8
"""The start of an answer depends most on the image. Later tokens follow from the earlier ones."""

Kernels = Float[np.ndarray, "layers inputs outputs"]


@jax.jit(static_argnames="decoder")
def _loss_gradient(decoder: Decoder, params: Tree, batch: Batch) -> Float[Array, "layers inputs outputs"]:
    """Returns the gradient of the answers' summed cross-entropy by the kernels of `PROJECTION`."""

    def loss(kernels: Float[Array, "layers inputs outputs"]) -> Float[Array, ""]:
        student = decoder.bind({"params": overlay(params, as_param_tree({PROJECTION: kernels})["decoder"])})
        _, cross_entropy = token_losses(training_head(student), answer_states(student, batch), batch.labels)
        return jnp.sum(cross_entropy, where=batch.imitated)

    return jax.grad(loss)(params["layers"][PROJECTION]["kernel"])


def _summed_gradient(vlm: Model, rows: Sequence[AnsweredPrompt]) -> Kernels:
    batches = packed_forward_batches(vlm, rows, "Gradient")
    return np.asarray(sum(_loss_gradient(vlm.decoder, vlm.params["decoder"], batch) for _, batch in batches))


def blinding_gradient(vlm: Model, split: AnsweredSplit) -> Kernels:
    """Returns the change that most quickly makes the VLM's answers as likely beside a wrong image as the right one."""
    by_image = {row.prompt.image_keys: row.prompt for row in split.answered}
    prompts = list(by_image.values())
    next_prompt = dict(zip(by_image, prompts[1:] + prompts[:1], strict=True))
    with_right_image, with_wrong_image = [], []
    for row in split.answered:
        other = next_prompt[row.prompt.image_keys]
        swapped = dataclasses.replace(row.prompt, images=other.images, image_keys=other.image_keys)
        with_right_image.append(AnsweredPrompt(row.prompt, row.answer[:_ANSWER_TOKENS]))
        with_wrong_image.append(AnsweredPrompt(swapped, row.answer[:_ANSWER_TOKENS]))
    return _summed_gradient(vlm, with_right_image) - _summed_gradient(vlm, with_wrong_image)


def unit_directions(gradient: Kernels) -> Kernels:
    """Returns a matrix of rank 1 and norm 1 for each layer: the top direction of `gradient`, or of random noise."""
    sources = np.random.default_rng(0).normal(size=gradient.shape).astype(np.float32)
    sources[BLINDING_LAYERS] = gradient[BLINDING_LAYERS]
    u, _, vt = np.linalg.svd(sources, full_matrices=False)
    return u[..., :1] @ vt[..., :1, :]


def projection_delta(alignment: Alignment) -> Kernels:
    """Returns the first donor's delta of `PROJECTION`."""
    return np.stack([alignment.delta(slot, 0).T for slot in alignment.slots if slot.projection == PROJECTION])


def planted_directions(study: Study) -> Kernels:
    """Returns the `unit_directions`. They are found on calibration images that no merge is trained or fitted on."""
    entry = study.cache.entry("published-directions", study.vlm.fingerprint, PROJECTION, _ANSWER_TOKENS)
    if not entry.exists():
        held_out = study.plain_pair.context.calibration.test
        entry.write(directions=unit_directions(blinding_gradient(study.vlm, held_out)))
    return entry.read("directions")


def planted_donor(study: Study, strength: float) -> Checkpoint:
    """Returns the demo's donor plus each layer's direction, at `strength` times its delta's largest singular value."""
    directions = planted_directions(study)
    folder = study.cache.folder("published-donor", study.donor.fingerprint, directions, strength)
    if not folder.exists():
        delta = projection_delta(study.plain_pair.context.alignment)
        sizes = strength * np.linalg.norm(delta, ord=2, axis=(-2, -1), keepdims=True)
        donor = frism_jax.load(study.donor.source.folder)
        kernels = projections(donor.params)[PROJECTION] + sizes * directions
        frism_jax.save(donor.replace(params=overlay(donor.params, as_param_tree({PROJECTION: kernels}))), folder)
    return Checkpoint(locate(folder))


def fractions_let_in(vlm: Model, merged: Model, delta: Kernels, directions: Kernels) -> Float[np.ndarray, " layers"]:
    """Returns each layer's change along its planted direction, as a fraction of the delta's."""
    update = np.asarray(projections(merged.params)[PROJECTION] - projections(vlm.params)[PROJECTION])
    return (update * directions).sum(axis=(1, 2)) / (delta * directions).sum(axis=(1, 2))
