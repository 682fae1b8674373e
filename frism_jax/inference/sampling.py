"""Chooses the next token from logits, by the same rules and in the same order as transformers' `generate`."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

Logits = Float[Array, "batch vocab"]


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. The fields mean what they do in transformers' `GenerationConfig`.

    The defaults are plain greedy decoding. The fields' names are part of the cache key of generated answers.
    """

    sample: bool = False
    """transformers' `do_sample`. Without it, `temperature`, `top_k`, `top_p` and `min_p` have no effect."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """It applies to every token of the prompt and of the answer so far, in greedy decoding too."""
    min_new_tokens: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()


def process_logits(
    logits: Logits,
    seen: Bool[Array, "batch vocab_or_1"],
    generated: Int[Array, " batch"],
    sampling: Sampling,
    stop_tokens: tuple[int, ...],
) -> Logits:
    """Returns the logits from which the next token is chosen. A token that is ruled out gets minus infinity.

    `seen` marks the tokens that have occurred in each sequence, and is read only under a repetition penalty.
    `generated` counts the tokens of each answer so far.
    """
    penalty = sampling.repetition_penalty
    if penalty != 1:
        penalised = jnp.where(logits < 0, logits * penalty, logits / penalty)
        logits = jnp.where(seen, penalised, logits)
    if sampling.min_new_tokens:
        logits = _suppress(logits, stop_tokens, where=generated < sampling.min_new_tokens)
    logits = _suppress(logits, sampling.suppress_tokens, where=jnp.ones(len(logits), bool))
    logits = _suppress(logits, sampling.begin_suppress_tokens, where=generated == 0)
    if not sampling.sample:
        return logits

    # From here on the best logit is 0, so exp(logit) is a token's probability relative to the best token's.
    logits = (logits - logits.max(axis=1, keepdims=True)) / sampling.temperature
    if 0 < sampling.top_k < logits.shape[1] or sampling.top_p < 1:
        logits = _keep_top(logits, sampling.top_k, sampling.top_p)
    if sampling.min_p:
        logits = jnp.where(jnp.exp(logits) < sampling.min_p, -jnp.inf, logits)
    return logits


def choose_tokens(
    logits: Logits, random_keys: Key[Array, " batch"], generated: Int[Array, " batch"], sampling: Sampling
) -> Int[Array, " batch"]:
    """Returns the best token of each row, or under sampling a draw from the softmax of its logits.

    A draw depends only on the row's key and on how many tokens it has `generated`, and not on the rest of the batch.
    """
    if not sampling.sample:
        return logits.argmax(axis=1)

    def draw(row_logits: Array, key: PRNGKeyArray, step: Array) -> Array:
        return jax.random.categorical(jax.random.fold_in(key, step), row_logits)

    return jax.vmap(draw)(logits, random_keys, generated)


def _suppress(logits: Logits, tokens: tuple[int, ...], where: Bool[Array, " batch"]) -> Logits:
    """Rules out `tokens` in the rows that `where` selects."""
    if not tokens:
        return logits
    is_listed = jnp.isin(jnp.arange(logits.shape[1]), jnp.array(tokens))
    return jnp.where(where[:, None] & is_listed, -jnp.inf, logits)


def _keep_top(logits: Logits, top_k: int, top_p: float) -> Logits:
    """Applies top-k and then nucleus (top-p) filtering to logits whose maximum is 0. A `top_k` of 0 keeps all."""
    vocab = logits.shape[1]
    best_logits, _ = jax.lax.top_k(logits, min(top_k or vocab, vocab))
    probabilities = jax.nn.softmax(best_logits)
    mass_of_better_tokens = jnp.cumsum(probabilities, axis=1) - probabilities
    # Rounding can take the sum to 1, so a top_p of 1 needs its separate test.
    in_nucleus = (mass_of_better_tokens < top_p) | (top_p >= 1)
    # This is the lowest logit in the nucleus. `where` needs an `initial`, and the best logit is 0.
    threshold = jnp.min(best_logits, axis=1, keepdims=True, where=in_nucleus, initial=0)
    return jnp.where(logits < threshold, -jnp.inf, logits)
