"""VisionFuse (arXiv 2412.01289): several members' tokens for one image, as one run of tokens. Pure."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from conversion.errors import InputError
from frism_jax.recipes.fusion import FusionOptions

Tokens = Float[np.ndarray, "tokens features"]
_SAME = 1 - 1e-5
"""Cosines above this tie. Or rounding, which differs between machines, would choose among a shared tower's tokens."""


def token_count(counts: Sequence[int], options: FusionOptions) -> int:
    """How many tokens `join` makes of the members' `counts`, before any are dropped."""
    if options.tokens == "add" and len(set(counts)) > 1:
        raise InputError(
            f"The members give an image {' and '.join(map(str, counts))} tokens, which cannot be added. "
            "Set tokens: concatenate."
        )
    return {"concatenate": sum(counts), "duplicate": len(counts) * counts[0]}.get(options.tokens, counts[0])


def join(parts: Sequence[Tokens], options: FusionOptions) -> Tokens:
    """Members without deep features add nothing after the first layers."""
    token_count([*map(len, parts)], options)
    wide = [np.pad(part, [(0, 0), (0, parts[0].shape[1] - part.shape[1])]) for part in parts]
    if options.tokens == "add":
        return np.sum(wide, axis=0)
    return np.concatenate({"concatenate": wide, "duplicate": wide[:1] * len(wide), "first": wide[:1]}[options.tokens])


def kept(tokens: Tokens, options: FusionOptions, key: str) -> Int[np.ndarray, " kept"]:
    """The places of the tokens within the budget, in order. `key`, in hexadecimal, makes each image's draw its own."""
    if len(tokens) <= (budget := options.max_tokens or len(tokens)):
        return np.arange(len(tokens))
    if options.drop == "redundant":
        return least_redundant(tokens, budget)
    return np.sort(np.random.default_rng([options.seed, int(key, 16)]).choice(len(tokens), budget, replace=False))


def least_redundant(tokens: Tokens, count: int) -> Int[np.ndarray, " count"]:
    """Of the two tokens with the highest cosine, drops the later, again and again."""
    unit = tokens / np.maximum(np.linalg.norm(tokens, axis=1, keepdims=True), 1e-12)
    cosines = np.where(np.tri(len(unit), k=-1, dtype=bool), np.minimum(unit @ unit.T, _SAME), -np.inf)
    twins, alive = cosines.argmax(axis=1), np.ones(len(unit), bool)
    for _ in range(len(unit) - count):
        gone = np.argmax(np.where(alive, cosines[np.arange(len(unit)), twins], -np.inf))
        alive[gone], cosines[:, gone] = False, -np.inf
        bereft = alive & (twins == gone)
        twins[bereft] = cosines[bereft].argmax(axis=1)
    return np.flatnonzero(alive)


def token_ids(first: Sequence[int], image_token: int, count: int, places: Int[np.ndarray, " kept"]) -> list[int]:
    """The first member's tokens for the image, grown to `count` after its last image token, less those dropped."""
    ids = np.asarray(first)
    own = np.flatnonzero(ids == image_token)
    ids = np.insert(ids, own[-1], np.full(count - len(own), image_token))
    return np.delete(ids, np.delete(np.flatnonzero(ids == image_token), places)).tolist()
