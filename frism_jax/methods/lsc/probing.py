"""Puts episodes to a model. One pass over a prompt gives its members' states, layer by layer, and starts its reply."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from conversion import hosts
from frism_jax.cache import Entry
from frism_jax.data.episodes import Episode, label_in
from frism_jax.evaluate.runner import LONGEST_REPLY, Evaluator
from frism_jax.inference.prompts import encode_prompts
from frism_jax.methods.lsc import contrastive
from frism_jax.processing.batching import Prompt
from frism_jax.processing.chat import shared_start
from frism_jax.recipes import DiagnoseRecipe
from frism_jax.training.teacher import cached_answers

_DIRECT_TOKENS, _STEP_TOKENS = 16, 512
_STAND_IN = "¤"


@dataclasses.dataclass(frozen=True)
class Outcome:
    episode: Episode
    margins: Sequence[float]
    """`lsc.margin` at each block's input, the first of which is the projector's output, and at the final states."""
    reply: str
    stopped: bool
    answer: bool | None
    """Whether the reply calls the query positive."""
    entry: Entry
    sides: Sequence[int]

    def states(self) -> Float[np.ndarray, "layers members width"]:
        return self.entry.read("states")[:, : len(self.sides)]

    @property
    def right(self) -> dict[str, bool]:
        """A tie is wrong, and so is a reply without an answer."""
        is_right = self.answer == self.episode.is_positive
        return {"ceiling": self.margins[0] > 0, "final": self.margins[-1] > 0, "generative": is_right}


def probe(examiner: Evaluator, episodes: Sequence[Episode], settings: DiagnoseRecipe, label: str) -> list[Outcome]:
    """Each result is stored as it ends, so an interrupted run goes on."""
    model, chat, cache, how = examiner.model, examiner.chat, examiner.cache, examiner.rules.how
    examples = [episode.example(settings, settings.step_by_step) for episode in episodes]
    prompts = encode_prompts(model, chat, examples, settings, cache)
    prompts = [_with_captions(examiner, *pair, settings) for pair in zip(episodes, prompts, strict=True)]
    without_thinking = _STEP_TOKENS if settings.step_by_step else _DIRECT_TOKENS
    limit = settings.max_new_tokens or (LONGEST_REPLY if examiner.thinking else without_thinking)
    entries = [cache.entry("episodes", model.fingerprint, own.key, own.owners, limit, how) for own in prompts]
    replies = cached_answers(lambda: model, prompts, entries, limit, chat.stop_tokens, label, how, with_states=True)

    def read(index: int) -> list[float]:
        entry, sides = entries[index], np.array(examples[index].sides)
        return contrastive.margin(entry.read("states")[:, : len(sides)].astype(np.float64), sides).tolist()

    outcomes, each = [], hosts.map_over_hosts(lambda own: [*map(read, own)], range(len(entries)))
    for index, (tokens, margins) in enumerate(zip(replies, each, strict=True)):
        reply, stopped = examiner.decode(tokens), tokens[-1] in chat.stop_tokens
        answer = label_in(examiner.opening(prompts[index]) + reply, stopped, settings.step_by_step)
        outcomes.append(
            Outcome(episodes[index], margins, reply, stopped, answer, entries[index], examples[index].sides)
        )
    return outcomes


def _with_captions(examiner: Evaluator, episode: Episode, prompt: Prompt, settings: DiagnoseRecipe) -> Prompt:
    """A caption owns the tokens that change when it is replaced. Captions come last, so they count from the end."""

    def token_ids(own: Episode) -> list[int]:
        example = own.example(settings, settings.step_by_step)
        return examiner.chat.prompt_ids(example.question, len(example.images), leads=example.leads)

    owners, soft = np.array(prompt.owners), examiner.model.soft
    end = len(prompt) - (len(soft.postfix) if soft else 0)
    for place in range(len(episode.captions)):
        whole, other = token_ids(episode), token_ids(episode.reworded(place, _STAND_IN))
        before, after = (shared_start(whole[::way], other[::way]) for way in (1, -1))
        owners[end - len(whole) + before : end - after] = owners.max() + 1
    return dataclasses.replace(prompt, owners=owners)
