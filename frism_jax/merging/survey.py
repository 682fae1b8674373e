"""Looks at the inputs before any long work: is there a delta, and is it a fine-tune's?"""

import numpy as np
import xxhash

from conversion.layout import Slot
from frism_jax import progress
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.export import squared_norm
from frism_jax.merging.fit import nothing_to_inject
from frism_jax.merging.streaming import CHUNK_ENTRIES
from frism_jax.parallel.spread import spread

UNRELATED = 0.7
"""A delta above this share of the base's norm is hardly a fine-tune: unrelated weights give about 1.4."""
_HELD = 0.75
"""A VLM that lies this far along the delta descends from the donor rather than from the base."""
_SAMPLES = 16
_SAMPLE_ENTRIES = 1 << 16


def check_deltas(alignment: Alignment) -> None:
    """Reads a few rows of a few tensors. It reads on only while a donor equals its base."""
    slots = alignment.slots
    for donor, base in alignment.pairs:
        moved = size = toward = 0.0
        for slot in slots[:: -(-len(slots) // _SAMPLES)]:
            rows = base.spec(slot).chunks(_SAMPLE_ENTRIES)[0]
            new, old, own = (side.read(slot, rows).astype(np.float32) for side in (donor, base, alignment.vlm))
            with np.errstate(invalid="ignore", over="ignore"):
                moved, size = moved + squared_norm(new - old), size + squared_norm(old)
                toward += float(((own - old) * (new - old)).sum(dtype=np.float64))
        names = donor.checkpoint.name, base.checkpoint.name
        if moved == 0 and all(
            np.array_equal(donor.read(slot, rows).astype(np.float32), base.read(slot, rows).astype(np.float32))
            for slot in slots
            for rows in base.spec(slot).chunks(CHUNK_ENTRIES)
        ):
            raise nothing_to_inject(*names)
        if UNRELATED**2 * size < moved < np.inf:
            progress.warn(f"{names[0]} is very far from {names[1]}. Check that it was fine-tuned from it.")
        elif 0 < _HELD * moved < toward < np.inf and donor is not alignment.vlm:
            progress.warn(
                f"{alignment.vlm.checkpoint.name} already holds {toward / moved:.0%} of the change from {names[1]} to "
                f"{names[0]}. Check that the donor and its base are not swapped, and that the base is its ancestor."
            )


def survey(alignment: Alignment) -> str:
    """Refuses NaN and infinity in any selected tensor, and returns a digest of the deltas' values.

    The digest does not depend on where or in which dtype the models are stored.
    """

    def of_tensor(slot: Slot) -> str:
        own = [xxhash.xxh3_128() for _ in alignment.pairs]
        for stored in alignment.finite_chunks(slot, CHUNK_ENTRIES):
            for part, (donor, base) in zip(own, alignment.roles[0], strict=True):
                part.update((stored[donor].astype(np.float32) - stored[base].astype(np.float32)).data)
        return (slot.key.encode() + b"".join(part.digest() for part in own)).hex()

    return xxhash.xxh3_128_hexdigest(bytes.fromhex("".join(spread(of_tensor, alignment.slots, "Checking weights"))))
