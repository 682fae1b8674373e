"""Checks the inputs' weights before any long work: that each donor has a delta, and that all values are finite."""

import numpy as np
import xxhash

from conversion.errors import InputError, list_first
from conversion.layout import Slot
from frism_jax.merging.alignment import AlignedCheckpoint, Alignment
from frism_jax.merging.config_checks import zero_delta_error
from frism_jax.merging.left_out import changed_but_unselected
from frism_jax.merging.streaming import CHUNK_ENTRIES
from frism_jax.parallel.spread import parallel_map


def check_deltas(alignment: Alignment) -> None:
    """Refuses a donor that equals its base in all selected tensors, and names the other tensors that it changed."""
    for donor, base in alignment.pairs:
        if any(_differs(donor, base, slot) for slot in alignment.slots):
            continue
        changed_names = changed_but_unselected(alignment, donor, base)
        if not changed_names:
            raise zero_delta_error(donor.checkpoint.name, base.checkpoint.name)
        raise InputError(
            f"The donor {donor.checkpoint.name} equals its base {base.checkpoint.name} in every merged matrix, so "
            f"there is nothing to inject. It changed {list_first(changed_names)}. Select those with modules and "
            "layers; --set modules=all,rest selects every tensor."
        )


def _differs(donor: AlignedCheckpoint, base: AlignedCheckpoint, slot: Slot) -> bool:
    """Returns whether the two models differ in a tensor. It reads only up to the first difference."""
    for rows in base.spec(slot).chunks(CHUNK_ENTRIES):
        if not np.array_equal(donor.read(slot, rows).astype(np.float32), base.read(slot, rows).astype(np.float32)):
            return True
    return False


def fingerprint_deltas(alignment: Alignment) -> str:
    """Returns a digest of the deltas' values, and refuses NaN and infinity in any selected tensor.

    The digest does not depend on where or in which dtype the models are stored.
    """

    def fingerprint_tensor(slot: Slot) -> str:
        """Returns the slot's key and each donor's digest, in hexadecimal, since hosts exchange results as JSON."""
        hashers = [xxhash.xxh3_128() for _ in alignment.pairs]
        for stored in alignment.finite_chunks(slot, CHUNK_ENTRIES):
            for hasher, (donor, base) in zip(hashers, alignment.roles.pairs, strict=True):
                delta = stored[donor].astype(np.float32) - stored[base].astype(np.float32)
                hasher.update(delta.data)
        return slot.key.encode().hex() + "".join(hasher.hexdigest() for hasher in hashers)

    fingerprints = parallel_map(fingerprint_tensor, alignment.slots, "Checking weights")
    return xxhash.xxh3_128_hexdigest(bytes.fromhex("".join(fingerprints)))
