"""Looks at the inputs before any long work: is there a delta, and is it finite?"""

import numpy as np
import xxhash

from conversion.errors import InputError, list_first
from conversion.layout import Slot
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.config_checks import nothing_to_inject
from frism_jax.merging.left_out import changed_but_unselected
from frism_jax.merging.streaming import CHUNK_ENTRIES
from frism_jax.parallel.spread import parallel_map


def check_deltas(alignment: Alignment) -> None:
    """Refuses a donor that equals its base in the selected tensors. It reads only up to the first difference."""
    for donor, base in alignment.pairs:
        is_unchanged = all(
            np.array_equal(donor.read(slot, rows).astype(np.float32), base.read(slot, rows).astype(np.float32))
            for slot in alignment.slots
            for rows in base.spec(slot).chunks(CHUNK_ENTRIES)
        )
        if not is_unchanged:
            continue
        if changed := changed_but_unselected(alignment, donor, base):
            raise InputError(
                f"The donor {donor.checkpoint.name} equals its base {base.checkpoint.name} in every merged matrix, so "
                f"there is nothing to inject. It changed {list_first(changed)}. Select those with modules and layers; "
                "--set modules=all,rest selects every tensor."
            )
        raise nothing_to_inject(donor.checkpoint.name, base.checkpoint.name)


def fingerprint_deltas(alignment: Alignment) -> str:
    """Refuses NaN and infinity in any selected tensor, and returns a digest of the deltas' values.

    The digest does not depend on where or in which dtype the models are stored.
    """

    def of_tensor(slot: Slot) -> str:
        hashes = [xxhash.xxh3_128() for _ in alignment.pairs]
        for stored in alignment.finite_chunks(slot, CHUNK_ENTRIES):
            for part, (donor, base) in zip(hashes, alignment.roles[0], strict=True):
                part.update((stored[donor].astype(np.float32) - stored[base].astype(np.float32)).data)
        return (slot.key.encode() + b"".join(part.digest() for part in hashes)).hex()

    return xxhash.xxh3_128_hexdigest(
        bytes.fromhex("".join(parallel_map(of_tensor, alignment.slots, "Checking weights")))
    )
