"""Changes episodes so that they are easier to learn from, for a model that cannot yet compare two images."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Hashable, Sequence

from frism_jax.data.episodes import Episode, Member

COUNTERBALANCED_GROUP_SIZE = 4
"""The number of consecutive episodes that `counterbalanced` makes from one pair."""


def with_copied_queries(episodes: Sequence[Episode], rng: random.Random) -> list[Episode]:
    """Returns the episodes with each query replaced by a random example of the query's class."""
    copies = []
    for episode in episodes:
        same_class = episode.positives if episode.is_positive else episode.negatives
        copies.append(dataclasses.replace(episode, query=rng.choice(same_class)))
    return copies


def counterbalanced(episodes: Sequence[Episode], rng: random.Random) -> tuple[list[Episode], list[Episode]]:
    """Returns the episodes shuffled in groups of four that allow no shortcut, and the episodes that have no pair.

    A pair is a positive and a negative query with the same examples. Each episode is followed by its mirror, in which
    the positives and negatives are exchanged. So within a group neither an image nor the order of the examples
    predicts the label. Episodes without a pair are mirrored too, and come last, where they shift no group.
    """
    pairs, unpaired = _find_pairs(episodes)
    shuffled_pairs = rng.sample(pairs, len(pairs))
    shuffled_unpaired = rng.sample(unpaired, len(unpaired))
    with_mirrors = []
    for episode in itertools.chain(*shuffled_pairs, shuffled_unpaired):
        with_mirrors += [episode, _mirror(episode)]
    return with_mirrors, unpaired


def _find_pairs(episodes: Sequence[Episode]) -> tuple[list[tuple[Episode, Episode]], list[Episode]]:
    """Returns the pairs of episodes that have the same examples and opposite labels, and the episodes left over."""
    pairs = []
    waiting: dict[Hashable, list[Episode]] = collections.defaultdict(list)
    for episode in episodes:
        examples = (_content_keys(episode.positives), _content_keys(episode.negatives))
        partners = waiting[examples, not episode.is_positive]
        if partners:
            pairs.append((partners.pop(), episode))
        else:
            waiting[examples, episode.is_positive].append(episode)
    return pairs, list(itertools.chain.from_iterable(waiting.values()))


def _content_keys(members: Sequence[Member]) -> tuple[str, ...]:
    return tuple(member if isinstance(member, str) else member.key for member in members)


def _mirror(episode: Episode) -> Episode:
    return dataclasses.replace(
        episode, positives=episode.negatives, negatives=episode.positives, is_positive=not episode.is_positive
    )
