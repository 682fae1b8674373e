"""The training-free merges in float64 NumPy, written from their formulas, with sorting and SVDs."""

import itertools
import math

import numpy as np

from tests.helpers.tiny import tensors_of


def arrays(folder):
    """A model's tensors in float64, under the names that a language model gives them."""
    return {name.replace("text_model.", ""): value.double().numpy() for name, value in tensors_of(folder).items()}


def deltas(new, old):
    new, old = arrays(new), arrays(old)
    return {name: new[name] - old[name] for name in old if name.endswith("_proj.weight")}


def trim(delta, density, gamma=0):
    kept = math.floor(density * delta.size) if gamma else max(1, math.floor(density * delta.size))
    dropped = min(math.floor(gamma * delta.size), delta.size - kept)
    chosen = np.argsort(-np.abs(delta), axis=None, kind="stable")[dropped : dropped + kept]
    result = np.zeros(delta.size)
    result[chosen] = delta.ravel()[chosen]
    return result.reshape(delta.shape)


def elect(entries, weights, normalize=True, voter=0):
    weights = np.reshape(weights, (-1, *[1] * entries[0].ndim))
    weighted = weights * np.stack(entries)
    agrees = np.sign(weighted) == np.where(weighted.sum(0) + voter >= 0, 1, -1)
    divisor = (agrees * weights).sum(0) if normalize else 1
    return (agrees * weighted).sum(0) / np.where(divisor == 0, 1, divisor)


def cosine(a, b):
    return np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1)


def slerp(a, b, t):
    if abs(cosine(a, b)) > 0.9995:
        return (1 - t) * a + t * b
    angle = np.arccos(cosine(a, b))
    return (np.sin((1 - t) * angle) * a + np.sin(t * angle) * b) / np.sin(angle)


def model_stock(entries):
    n, c = len(entries), np.mean([cosine(a, b) for a, b in itertools.combinations(entries, 2)])
    return n * c / (1 + (n - 1) * c) * np.mean(entries, axis=0)


def band(delta, first, last):
    u, s, vt = np.linalg.svd(delta, full_matrices=False)
    chosen = slice(first, last + 1)
    return (u[:, chosen] * s[chosen]) @ vt[chosen]


def ip_merging(vlm_delta, delta, rank, temperature=32, power=2, max_ratio=1):
    """The update, and the highest similarity."""
    (_, own_values, own), (_, values, theirs) = (np.linalg.svd(d, full_matrices=False) for d in (vlm_delta, delta))
    own, theirs = own[:rank], theirs[:rank]
    similarity = np.abs(np.sum(own * theirs, axis=1))
    gamma = np.exp(temperature * similarity) / np.exp(temperature * similarity).sum()
    rho = min(own_values[:rank].sum() / values[:rank].sum(), max_ratio or np.inf)
    return rho * band(delta, 0, rank - 1) @ own.T @ np.diag(gamma**power) @ own, similarity.max()


def frank(vlm_base, vlm_deltas, donor_deltas, k, depth):
    """The merged weights."""
    prior = np.exp(-k * np.arange(depth)) / np.exp(-k * np.arange(depth)).sum()
    merged = {}
    for layer in range(depth):
        names = [name for name in donor_deltas if f"layers.{layer}." in name]
        vision, reasoning = (sum(np.sum(own[name] ** 2) for name in names) for own in (vlm_deltas, donor_deltas))
        share = prior[layer] * vision / (prior[layer] * vision + (1 - prior[layer]) * reasoning)
        merged |= {name: vlm_base[name] + share * vlm_deltas[name] + (1 - share) * donor_deltas[name] for name in names}
    return merged
