"""Estimates of the memory and disk that a merge needs, from shapes alone."""

import math

from conversion.workers import thread_count
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.streaming import job_bytes
from frism_jax.nn.matmul import flipped_bytes

_PROCESS = 450 * 10**6
"""Python, JAX and the compiled programs."""
_SPECTRAL = 650 * 10**6
"""The same with the libraries and programs that decompose."""
_TRAINER = 1200 * 10**6
"""The same with Flax and transformers, and a batch of a few short examples."""


def basis_bytes(alignment: Alignment, rank: int | None) -> int:
    """Of the vectors that stand in the cache and beside the gates."""
    sides = [min(alignment.vlm.spec(slot).matrix) for slot in alignment.slots]
    return 4 * len(alignment.pairs) * sum(side * min(side, rank or side) for side in sides)


def costs(alignment: Alignment) -> dict[str, dict[str, int]]:
    """In bytes, on a CPU. docs/inspect.md sets them beside measurements."""
    specs = alignment.vlm.checkpoint.specs.values()
    shapes = [alignment.vlm.spec(slot).matrix for slot in alignment.slots]
    merged, vectors = sum(map(math.prod, shapes)), basis_bytes(alignment, None)
    donors, parameters = len(alignment.pairs), sum(math.prod(spec.shape) for spec in specs)
    chunked, whole = (job_bytes(alignment, whole) for whole in (False, True))
    return {
        "disk": {
            "model": sum(spec.nbytes for spec in specs),
            "gates": vectors + 4 * donors * 2 * sum(map(min, shapes)),
        },
        "memory": {
            "chunked": _PROCESS + chunked * thread_count(chunked),
            "whole_matrix": _SPECTRAL + whole * thread_count(whole),
            # The VLM in float32, with the bases in training, and afterwards with the merged copy that generates.
            "frism": _TRAINER + 4 * parameters + max(4 * donors * merged + vectors, 4 * merged + flipped_bytes(merged)),
        },
    }
