"""Builds a small model from GatedSVDLinear and AdaLNBlock, and trains it in Flax Linen and then in Flax NNX."""

import flax.linen as nn
import jax
import optax
from flax import nnx

import frism_jax
from frism_jax.nn import AdaLNBlock, GatedSVDLinear

keys = jax.random.split(jax.random.key(0), 5)
weight, delta = jax.random.normal(keys[0], (2, 16, 4)) / 4  # These stand for a pretrained weight and a task vector.
basis = frism_jax.decompose(delta, rank=3)
tokens = jax.random.normal(keys[1], (8, 5, 16))  # [batch, length, width]
condition = jax.random.normal(keys[2], (8, 6))  # [batch, features]
targets = tokens @ (weight + delta)


class SmallModel(nn.Module):
    """A conditioned transformer block, and a frozen output layer of which only the gates are trained."""

    @nn.compact
    def __call__(self, tokens: jax.Array, condition: jax.Array) -> jax.Array:
        hidden = AdaLNBlock(heads=2, name="block")(tokens, condition)
        return GatedSVDLinear.from_weights(weight, basis, scale=1.0, name="output")(hidden)


# Linen: "params" holds the block's parameters and the gate logits, and "frozen" holds the weight and the basis.
model = SmallModel()
variables = jax.jit(model.init)(keys[3], tokens, condition)
optimizer = optax.adam(0.01)


@jax.jit
def linen_step(params: dict, state: optax.OptState, frozen: dict) -> tuple[dict, optax.OptState, jax.Array]:
    """Takes one optimizer step, and returns the loss before it."""

    def loss_of(params: dict) -> jax.Array:
        return optax.l2_loss(model.apply({"params": params, "frozen": frozen}, tokens, condition), targets).mean()

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


params, state = variables["params"], optimizer.init(variables["params"])
for step in range(5):
    params, state, loss = linen_step(params, state, variables["frozen"])
    print(f"Linen step {step}: loss {loss:.4f}")

# NNX: "params" become nnx.Param variables. The frozen arrays get another type, so the optimizer leaves them alone.
nnx_model = nnx.bridge.ToNNX(SmallModel(), rngs=nnx.Rngs(keys[4])).lazy_init(tokens, condition)
nnx_optimizer = nnx.Optimizer(nnx_model, optax.adam(0.01), wrt=nnx.Param)
loss_and_gradients = nnx.jit(nnx.value_and_grad(lambda model: optax.l2_loss(model(tokens, condition), targets).mean()))
for step in range(5):
    loss, gradients = loss_and_gradients(nnx_model)
    nnx_optimizer.update(nnx_model, gradients)
    print(f"NNX step {step}: loss {loss:.4f}")
