"""From logits to the next token, as transformers' `generate` chooses it."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

Logits = Float[Array, "batch vocab"]


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The defaults are plain greedy decoding."""

    sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """Falls on every token of the prompt and of the answer so far, in greedy decoding too."""
    min_new_tokens: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()


def adjusted(
    logits: Logits,
    seen: Bool[Array, "batch tracked"],
    count: Int[Array, " batch"],
    how: Sampling,
    stop: tuple[int, ...],
) -> Logits:
    """The logits that a token is chosen from, after `count` new tokens. Those ruled out are minus infinity."""

    def without(logits: Logits, tokens: tuple[int, ...], when: Array) -> Logits:
        if not tokens:
            return logits
        return jnp.where(when[:, None] & jnp.isin(jnp.arange(logits.shape[1]), jnp.array(tokens)), -jnp.inf, logits)

    if (penalty := how.repetition_penalty) != 1:
        logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    logits = without(logits, stop if how.min_new_tokens else (), count < how.min_new_tokens)
    logits = without(logits, how.suppress_tokens, count >= 0)
    logits = without(logits, how.begin_suppress_tokens, count == 0)
    if not how.sample:
        return logits

    logits = (logits - logits.max(axis=1, keepdims=True)) / how.temperature
    if 0 < how.top_k < logits.shape[1] or how.top_p < 1:
        best, _ = jax.lax.top_k(logits, min(how.top_k or logits.shape[1], logits.shape[1]))
        chances = jax.nn.softmax(best)
        # A token stays if the better ones do not yet make up top_p.
        stays = (jnp.cumsum(chances, axis=1) - chances < how.top_p) | (how.top_p >= 1)
        least = jnp.min(best, axis=1, keepdims=True, where=stays, initial=0)
        logits = jnp.where(logits < least, -jnp.inf, logits)
    return jnp.where(jnp.exp(logits) < how.min_p, -jnp.inf, logits) if how.min_p else logits


def choose(logits: Logits, keys: PRNGKeyArray, count: Int[Array, " batch"], how: Sampling) -> Int[Array, " batch"]:
    """A row's draw depends on its own key and count alone, not on the rows beside it."""
    if not how.sample:
        return logits.argmax(axis=1)
    return jax.vmap(lambda row, key, n: jax.random.categorical(jax.random.fold_in(key, n), row))(logits, keys, count)
