"""Pure functions that join several members' tokens for one image into one sequence, and cut it to a budget."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from conversion.errors import InputError
from frism_jax.methods.visionfuse.options import FusionOptions

Tokens = Float[np.ndarray, "tokens features"]

_TIED_COSINE = 1 - 1e-5
"""Cosines above this count as equal. Otherwise rounding, which differs between machines, would decide which of two
identical tokens from a shared tower is dropped."""


def token_count(counts: Sequence[int], options: FusionOptions) -> int:
    """Returns how many tokens `join` gives when the members have `counts` tokens each."""
    if options.tokens == "add" and len(set(counts)) > 1:
        raise InputError(
            f"The members give an image {' and '.join(map(str, counts))} tokens, which cannot be added. "
            "Set tokens: concatenate."
        )
    if options.tokens == "concatenate":
        return sum(counts)
    if options.tokens == "duplicate":
        return len(counts) * counts[0]
    return counts[0]


def join(member_tokens: Sequence[Tokens], options: FusionOptions) -> Tokens:
    """Returns the members' tokens as one sequence: concatenated, or as one of the paper's controls.

    Qwen3-VL's tokens carry further features for its first layers. Other members' tokens get zeros there.
    """
    token_count([len(tokens) for tokens in member_tokens], options)  # This refuses counts that cannot be added.
    width = member_tokens[0].shape[1]
    padded = [np.pad(tokens, [(0, 0), (0, width - tokens.shape[1])]) for tokens in member_tokens]
    if options.tokens == "add":
        return np.sum(padded, axis=0)
    if options.tokens == "first":
        return padded[0]
    if options.tokens == "duplicate":
        return np.concatenate([padded[0]] * len(padded))
    return np.concatenate(padded)


def indices_within_budget(tokens: Tokens, options: FusionOptions, picture_key: str) -> Int[np.ndarray, " kept"]:
    """Returns the rising indices of the tokens to keep. A random choice is seeded by the hexadecimal `picture_key`."""
    budget = options.max_tokens
    if budget is None or len(tokens) <= budget:
        return np.arange(len(tokens))
    if options.drop == "redundant":
        return least_redundant(tokens, budget)
    rng = np.random.default_rng([options.seed, int(picture_key, 16)])
    return np.sort(rng.choice(len(tokens), budget, replace=False))


def least_redundant(tokens: Tokens, count: int) -> Int[np.ndarray, " count"]:
    """Returns the indices of `count` tokens, after repeatedly dropping the later of the two most similar ones."""
    normalized = tokens / np.maximum(np.linalg.norm(tokens, axis=1, keepdims=True), 1e-12)
    is_earlier = np.tri(len(tokens), k=-1, dtype=bool)
    cosines = np.where(is_earlier, np.minimum(normalized @ normalized.T, _TIED_COSINE), -np.inf)
    nearest = cosines.argmax(axis=1)  # Each token's most similar earlier token.
    is_kept = np.ones(len(tokens), bool)
    for _ in range(len(tokens) - count):
        dropped = np.argmax(np.where(is_kept, cosines[np.arange(len(tokens)), nearest], -np.inf))
        is_kept[dropped] = False
        cosines[:, dropped] = -np.inf
        lost_nearest = is_kept & (nearest == dropped)
        nearest[lost_nearest] = cosines[lost_nearest].argmax(axis=1)
    return np.flatnonzero(is_kept)


def fused_token_ids(
    first_member_ids: Sequence[int], image_token_id: int, count: int, kept: Int[np.ndarray, " kept"]
) -> list[int]:
    """Returns the token ids that stand for a fused image in a prompt.

    They are the first member's, with image tokens inserted after its last one until there are `count`. Then the image
    tokens whose indices are not in `kept` are removed.
    """
    token_ids = np.asarray(first_member_ids)
    image_positions = np.flatnonzero(token_ids == image_token_id)
    token_ids = np.insert(token_ids, image_positions[-1], np.full(count - len(image_positions), image_token_id))
    dropped_positions = np.delete(np.flatnonzero(token_ids == image_token_id), kept)
    return np.delete(token_ids, dropped_positions).tolist()
