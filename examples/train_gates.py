"""Trains FRISM's gates in a plain Optax loop: python examples/train_gates.py VLM DONOR BASE"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import frism_jax

model, donor, base = (frism_jax.load(name) for name in sys.argv[1:])
basis = frism_jax.decompose(frism_jax.delta(donor.params, base.params), rank=8)
singular_values = jax.tree.map(lambda matrix: matrix.s, basis, is_leaf=lambda node: isinstance(node, frism_jax.Basis))
optimizer = optax.adam(0.2, eps=1e-12)


def make_batch(seed: int) -> dict:
    """Returns two questions about plain-coloured images, as a pytree that can be passed to a jitted function."""
    colours = np.random.default_rng(seed).integers(256, size=(2, 3)).tolist()
    images = [[Image.new("RGB", (64, 64), tuple(colour))] for colour in colours]
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What colour is this?"}]}
    texts = [model.processor.apply_chat_template([turn], add_generation_prompt=True)] * len(images)
    return model.batch(**model.processor(text=texts, images=images, do_image_splitting=False, return_tensors="np"))


def loss_of(gate_logits: dict, model: frism_jax.Model, basis: dict, batch: dict) -> tuple[jax.Array, jax.Array]:
    """Returns FRISM's loss, which opens the gates as far as the VLM's predictions allow, and the KL in it."""
    gates = jax.tree.map(jax.nn.sigmoid, gate_logits)
    merged = model.replace(params=frism_jax.inject(model.params, basis, gates))
    before, after = (jax.nn.log_softmax(version.logits(**batch)) for version in (model, merged))
    kl = optax.losses.kl_divergence_with_log_targets(after, before).mean(where=batch["attention_mask"] == 1)
    injected = optax.tree.norm(jax.tree.map(jnp.multiply, gates, singular_values), squared=True)
    return kl - 0.01 * injected / optax.tree.norm(singular_values, squared=True), kl


@jax.jit
def train_step(gate_logits: dict, state: optax.OptState, model: frism_jax.Model, basis: dict, batch: dict) -> tuple:
    """Takes one step. The model and the basis are arguments, so that they are not compiled in as constants."""
    (loss, kl), gradients = jax.value_and_grad(loss_of, has_aux=True)(gate_logits, model, basis, batch)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(gate_logits, updates), state, loss, kl


gate_logits = jax.tree.map(jnp.zeros_like, singular_values)
state = optimizer.init(gate_logits)
for step in range(10):
    gate_logits, state, loss, kl = train_step(gate_logits, state, model, basis, make_batch(step))
    print(f"step {step}: loss {loss:.5f} KL {kl:.5f}")
