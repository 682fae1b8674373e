"""FRISM (arXiv 2601.21187): learn a gate for each singular direction of the donor's delta.

    W = W_vlm + scale · U diag(sigmoid(g) · s) Vᵀ
    loss = KL(VLM ‖ merged) - alpha · energy + beta · donor cross-entropy

docs/frism.md says which parts are the paper's and which are ours.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from conversion.names import Tree
from frism_jax.merging.deltas import in_projections, projections
from frism_jax.merging.spectra import Basis, is_basis
from frism_jax.models.decoder import Decoder
from frism_jax.nn.gated_svd import DELTAS
from frism_jax.processing.batching import Batch
from frism_jax.training.losses import answer_states, masked_mean, token_losses
from frism_jax.training.step import Metrics, Objective

NOISE_FLOOR = 1e-3
"""Directions below this share of the largest singular value are arbitrary, so their gates are held still."""

Values = Float[Array, "layers rank"]
Scalar = Float[Array, ""]


class Gate(NamedTuple):
    """How gates are made from trained parameters. Both functions see one projection, all layers stacked.

    With several donors, each layer has a row for each of them.
    """

    apply: Callable[[Any, Values], Values]
    """From the parameters and the singular values to the gates: 0 is closed and 1 is open."""
    init: Callable[[Values], Any] = jnp.zeros_like
    """From the singular values to the first parameters, an array or a tree of arrays."""


class Terms(NamedTuple):
    """What a loss is made from, at one step."""

    kl: Scalar
    """KL(VLM ‖ merged) a token, on the VLM's own answers."""
    energy: Scalar
    """The share of the delta's squared norm that the gates let in, before `scale`."""
    donor: Scalar
    """Cross-entropy a token on the donor's answers; zero without donor prompts."""
    gates: Tree
    """Arrays of [layers, rank], each at its kernel's place in the parameters."""
    basis: Tree
    """A `Basis` at each of those places."""
    token_kl: Float[Array, "batch answer"]
    """The KL at each position. It counts where `batch.distilled` is true."""
    batch: Batch


Loss = Callable[[Terms], Scalar]


def _sigmoid_gates(logits: Values, values: Values) -> Values:
    gates = jax.nn.sigmoid(logits)
    return jnp.where(values > NOISE_FLOOR * values[..., :1], gates, jax.lax.stop_gradient(gates))


GATINGS = {
    "spectral": Gate(_sigmoid_gates),
    "matrix": Gate(lambda logits, _: jax.nn.sigmoid(logits), lambda values: jnp.zeros_like(values[..., :1])),
}


def frozen_shapes(params: Tree, rows: Mapping[str, int], rank: int | None) -> tuple[Tree, Tree]:
    """The shapes of the basis and of the scales, for so many `rows` of each projection.

    The basis's factors have the weights' dtype. Its singular values, and so the gates, are float32.
    """
    basis, scales = {}, {}
    for name, count in rows.items():
        kernel = projections(params)[name]
        inputs, outputs = kernel.shape[1:]
        kept = min(inputs, outputs, rank or inputs)
        factors = [jax.ShapeDtypeStruct((count, *shape), kernel.dtype) for shape in ((inputs, kept), (kept, outputs))]
        values, energy, scale = (jax.ShapeDtypeStruct((count, *shape), jnp.float32) for shape in ((kept,), (), (1,)))
        basis[name], scales[name] = Basis(*factors, values, energy), scale  # type: ignore[arg-type,call-arg]
    return in_projections(basis), in_projections(scales)


def init_gates(gate: Gate, basis: Tree) -> Tree:
    return jax.tree.map(lambda b: gate.init(b.values), basis, is_leaf=is_basis)


def gate_values(gate: Gate, params: Tree, basis: Tree) -> Tree:
    def one(b: Basis, own: Any) -> Values:
        return b.gated(gate.apply(own, b.values)).gates

    return jax.tree.map(one, basis, params, is_leaf=is_basis)


def energy_share(gates: Tree, basis: Tree) -> Scalar:
    """Σ‖gates · s‖² over Σ‖τ‖²: the paper's injection loss, negated and made independent of size."""
    bases = jax.tree.leaves(basis, is_leaf=is_basis)
    let_in = sum(jnp.square(z * b.values).sum() for z, b in zip(jax.tree.leaves(gates), bases, strict=True))
    return jnp.asarray(let_in) / sum(b.energy.sum() for b in bases)


def weighted_loss(alpha: float, beta: float) -> Loss:
    return lambda terms: terms.kl - alpha * terms.energy + beta * terms.donor


def budget_loss(budget: float, beta: float, batch_tokens: float) -> Loss:
    """A loss that settles near KL = `budget`, with no controller that could wind up.

    KL and energy both grow as the square of a common factor on the gates, so along that factor
    KL - budget · log(energy) is least where KL = budget. It acts as alpha = budget / energy.

    The KL is divided by `batch_tokens`, the answer tokens of an average batch, and not by the batch's own. So
    each token weighs as it does in the budget, also in a batch of one-word answers.
    """

    def loss(terms: Terms) -> Scalar:
        kl = jnp.sum(terms.token_kl, where=terms.batch.distilled) / batch_tokens
        return kl - budget * jnp.log(terms.energy + 1e-12) + beta * terms.donor

    return loss


def make_objective(decoder: Decoder, gate: Gate, loss: Loss) -> Objective:
    """The trainer's objective. Its frozen arrays are the decoder's parameters, the basis and each matrix's scale.

    With several donors, a basis stacks each layer's donors before the next layer's.
    """

    def objective(params: Tree, frozen: tuple[Tree, Tree, Tree], batch: Batch) -> tuple[Scalar, Metrics]:
        weights, basis, scales = frozen
        gates = gate_values(gate, params, basis)
        deltas = jax.tree.map(
            lambda b, z, scale: b.gated(scale * z).summed(decoder.config.depth), basis, gates, scales, is_leaf=is_basis
        )
        student = decoder.bind({"params": weights, DELTAS: deltas["decoder"]})
        kl, cross_entropy = token_losses(student.unembed, answer_states(student, batch), batch.labels, batch.teacher)
        distilled, imitated = (None, None) if batch.tokens is None else batch.tokens
        metrics = {
            "kl": masked_mean(kl, batch.distilled, distilled),
            "energy": energy_share(gates, basis),
            "donor": masked_mean(cross_entropy, batch.imitated, imitated),
        }
        return loss(Terms(**metrics, gates=gates, basis=basis, token_kl=kl, batch=batch)), metrics

    return objective


def make_optimizer(learning_rate: float) -> optax.GradientTransformation:
    # One gate's gradient is tiny: Adam's usual epsilon of 1e-8 would hold most gates still.
    return optax.adam(learning_rate, eps=1e-12)
