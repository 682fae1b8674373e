"""A frozen model's greedy answers and final hidden states, computed once and cached.

Entries are keyed by the model's checkpoint, so its parameters must be as they were loaded.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from conversion import hosts
from conversion.names import Tree
from frism_jax.cache import Cache, Entry, missing
from frism_jax.inference.generation import generate_tokens
from frism_jax.inference.sampling import Sampling
from frism_jax.models.decoder import Decoder
from frism_jax.models.model import Model
from frism_jax.parallel.sharding import to_host
from frism_jax.processing.batching import AnsweredPrompt, Batch, Prompt
from frism_jax.training.batches import forward_batches
from frism_jax.training.losses import answer_states


def greedy_answers(
    model: Model,
    prompts: Sequence[Prompt],
    limit: int,
    stop_tokens: Collection[int],
    cache: Cache,
    label: str,
) -> list[list[int]]:
    entries = answer_entries(model.fingerprint, prompts, limit, cache, None)
    return cached_answers(lambda: model, prompts, entries, limit, stop_tokens, label, None)


def answer_entries(
    fingerprint: str, prompts: Sequence[Prompt], limit: int, cache: Cache, how: Sampling | None
) -> list[Entry]:
    rules = [] if how in (None, Sampling()) else [how]
    return [cache.entry("answers", fingerprint, prompt.key, limit, *rules) for prompt in prompts]


def cached_answers(
    load: Callable[[], Model],
    prompts: Sequence[Prompt],
    entries: Sequence[Entry],
    limit: int,
    stop_tokens: Collection[int],
    label: str,
    how: Sampling | None,
    with_states: bool = False,
) -> list[list[int]]:
    """Each answer is stored as it ends, so an interrupted run goes on. `load` is called only if one is missing.

    `with_states` also stores the pooled `states` of each prompt's owners.
    """
    if new := missing(entries):
        own, asked, states = (
            set(hosts.local_share(range(len(entries)))),
            [prompts[n] for n in new],
            dict[int, np.ndarray](),
        )
        on_states = states.__setitem__ if with_states else None
        for place, tokens in generate_tokens(load(), asked, limit, stop_tokens, label, how, on_states=on_states):
            more = {"states": states.pop(place)} if with_states else {}
            if new[place] in own:
                entries[new[place]].write(tokens=tokens, **more)
    return hosts.map_over_hosts(lambda share: [entry.read("tokens").tolist() for entry in share], entries)


def run_teacher(
    model: Model, prompts: Sequence[Prompt], limit: int, stop_tokens: Collection[int], cache: Cache
) -> list[AnsweredPrompt]:
    """Each prompt with the model's own answer, and its hidden states along that answer."""
    answers = greedy_answers(model, prompts, limit, stop_tokens, cache, "The VLM's answers")
    items = [AnsweredPrompt(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    entries = [cache.entry("states", model.fingerprint, item.prompt.key, item.answer) for item in items]
    new = set(missing(entries))
    cache.check_disk_space(4 * model.config.decoder.width * sum(len(answers[index]) for index in new))
    for places, batch in forward_batches(model, items, "Teacher states", new):
        states = to_host(final_states(model.decoder, model.params["decoder"], batch))
        for row, index in hosts.local_share([(row, index) for row, index in enumerate(places) if index in new]):
            entries[index].write(states=states[row, : len(answers[index])].astype(np.float32))
    hosts.gather(None)
    return [
        AnsweredPrompt(item.prompt, item.answer, functools.partial(entry.read, "states"))
        for item, entry in zip(items, entries, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def final_states(decoder: Decoder, params: Tree, batch: Batch) -> Float[Array, "batch answer width"]:
    return answer_states(decoder.bind({"params": params}), batch)
