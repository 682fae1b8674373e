"""Episodes made easier to learn from, for a model that cannot yet compare one image with another."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Hashable, Sequence

from frism_jax.data.episodes import Episode

COUNTERBALANCED_GROUP = 4
"""The lessons that `counterbalanced` makes of two partners."""


def with_copied_queries(episodes: Sequence[Episode], rng: random.Random) -> list[Episode]:
    """Each query is replaced by one of the examples on its own side."""
    return [dataclasses.replace(e, query=rng.choice(e.positives if e.is_positive else e.negatives)) for e in episodes]


def counterbalanced(episodes: Sequence[Episode], rng: random.Random) -> tuple[list[Episode], list[Episode]]:
    """The lessons, and those of the `episodes` that found no partner.

    A positive and a negative query with the same examples are partners. Each is followed by its mirror, in which the
    sides have changed places, and so neither an image nor the order of the examples says anything of the label in
    such a four. Episodes without a partner come last, where they shift no four.
    """
    pairs, waiting = [], collections.defaultdict[Hashable, list[Episode]](list)
    for own in episodes:
        shown = tuple(
            tuple(getattr(member, "key", member) for member in side) for side in (own.positives, own.negatives)
        )
        if partners := waiting[shown, not own.is_positive]:
            pairs.append((partners.pop(), own))
        else:
            waiting[shown, own.is_positive].append(own)
    alone = [own for same in waiting.values() for own in same]
    ordered = [*itertools.chain(*rng.sample(pairs, len(pairs))), *rng.sample(alone, len(alone))]
    return [lesson for own in ordered for lesson in (own, _mirror(own))], alone


def _mirror(own: Episode) -> Episode:
    return dataclasses.replace(own, positives=own.negatives, negatives=own.positives, is_positive=not own.is_positive)
