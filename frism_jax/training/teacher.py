"""A frozen model's greedy answers and final hidden states, computed once and cached.

Entries are keyed by the model's checkpoint, so its parameters must be as they were loaded.
"""

import functools
from collections.abc import Collection, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from conversion import hosts
from conversion.names import Tree
from frism_jax.cache import Cache, missing
from frism_jax.data.batching import Answered, Batch, Prompt
from frism_jax.models.decoder import Decoder
from frism_jax.models.generation import generate_tokens
from frism_jax.models.model import Model
from frism_jax.parallel.sharding import fetch
from frism_jax.training.batches import forward_batches
from frism_jax.training.losses import answer_states


def own_answers(
    model: Model,
    prompts: Sequence[Prompt],
    limit: int,
    stop_tokens: Collection[int],
    cache: Cache,
    label: str,
) -> list[list[int]]:
    entries = [cache.entry("answers", model.fingerprint, prompt.key, limit) for prompt in prompts]
    new = missing(entries)
    own = set(hosts.share(range(len(entries))))
    for place, tokens in generate_tokens(model, [prompts[index] for index in new], limit, stop_tokens, label):
        if new[place] in own:
            entries[new[place]].write(tokens=tokens)
    return hosts.share_out(lambda share: [entry.read("tokens").tolist() for entry in share], entries)


def teach(
    model: Model, prompts: Sequence[Prompt], limit: int, stop_tokens: Collection[int], cache: Cache
) -> list[Answered]:
    """Each prompt with the model's own answer, and its hidden states along that answer."""
    answers = own_answers(model, prompts, limit, stop_tokens, cache, "The VLM's answers")
    items = [Answered(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    entries = [cache.entry("states", model.fingerprint, item.prompt.key, item.answer) for item in items]
    new = missing(entries)
    for places, batch in forward_batches(model, [items[index] for index in new], "Teacher states"):
        states = fetch(final_states(model.decoder, model.params["decoder"], batch))
        for row, index in hosts.share(list(enumerate(new[place] for place in places))):
            entries[index].write(states=states[row, : len(answers[index])].astype(np.float32))
    hosts.gather(None)
    return [
        Answered(item.prompt, item.answer, functools.partial(entry.read, "states"))
        for item, entry in zip(items, entries, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def final_states(decoder: Decoder, params: Tree, batch: Batch) -> Float[Array, "batch answer width"]:
    return answer_states(decoder.bind({"params": params}), batch)
