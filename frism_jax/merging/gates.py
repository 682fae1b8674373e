"""Gates together with the basis that they were trained on, and their file."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from conversion.errors import InputError
from conversion.output import check_version
from conversion.reader import TensorFile, TensorSpec
from conversion.writer import write_tensor_file
from frism_jax import progress
from frism_jax.cache import Cache, digest
from frism_jax.merging.alignment import Alignment, Slot
from frism_jax.merging.spectra import decompose, inject, project

GATES_FILE = "frism/gates.safetensors"
GATES_VERSION = 1

BySlot = dict[Slot, Float[np.ndarray, " rank"]]


@dataclasses.dataclass(frozen=True)
class Gates:
    """Close singular values leave directions arbitrary, so gates mean nothing apart from these vectors."""

    openness: BySlot
    values: BySlot
    vectors: Callable[[Slot], Float[np.ndarray, "smaller rank"]]
    delta: str
    """The fingerprint of the delta that was decomposed."""

    def __call__(self, slot: Slot, delta: Float[np.ndarray, "outputs inputs"]) -> Float[np.ndarray, "outputs inputs"]:
        return np.asarray(_gated(delta, self.vectors(slot), self.openness[slot]))

    def opened(self, amount: float) -> "Gates":
        """Every gate moved that share of the way to fully open."""
        openness = {slot: z + np.float32(amount) * (1 - z) for slot, z in self.openness.items()}
        return dataclasses.replace(self, openness=openness)

    def is_truncated(self) -> bool:
        """Whether a rank limit dropped any direction."""
        return any(side > rank for side, rank in (self.vectors(slot).shape for slot in self.values))

    def save(self, folder: Path) -> None:
        readers: dict[str, Callable[[], np.ndarray]] = {}
        specs, float32 = {}, np.dtype(np.float32)
        for slot in self.values:
            parts = {
                "gates": self.openness.__getitem__,
                "values": self.values.__getitem__,
                "vectors": self.vectors,
            }
            for part, read in parts.items():
                readers[_name(slot, part)] = functools.partial(read, slot)
                specs[_name(slot, part)] = TensorSpec(read(slot).shape, float32)
        metadata = {"format_version": str(GATES_VERSION), "delta": self.delta, "checksum": self.checksum()}
        (folder / GATES_FILE).parent.mkdir(exist_ok=True)
        write_tensor_file(folder / GATES_FILE, specs, lambda name: readers[name](), metadata)

    def checksum(self) -> str:
        """Ties the gates to their basis."""
        return digest([digest(self.openness[slot], self.vectors(slot)) for slot in self.values])


def _name(slot: Slot, part: str) -> str:
    return f"layers.{slot.layer}.{slot.module}.{part}"


@jax.jit
def _gated(
    delta: Float[Array, "outputs inputs"], vectors: Float[Array, "smaller rank"], gates: Float[Array, " rank"]
) -> Float[Array, "outputs inputs"]:
    return inject(jnp.zeros_like(delta.T), project(delta.T, vectors), gates).T


def load_gates(folder: Path, alignment: Alignment, delta: str) -> Gates:
    """The gates of an earlier merge. Refuses them for any other delta than their own."""
    path = folder / GATES_FILE
    if not path.is_file():
        raise InputError(f"{folder} has no {GATES_FILE}. Name the output folder of a FRISM merge.")
    file = TensorFile(path)
    check_version(path, file.metadata.get("format_version"), GATES_VERSION)
    if file.metadata.get("delta") != delta:
        raise InputError(f"The gates in {folder} belong to another donor or base. Use those, or train new gates.")
    if set(file.specs) == {_name(slot, part) for slot in alignment.slots for part in ("gates", "values", "vectors")}:
        openness, values = (
            {slot: file.read(_name(slot, part)) for slot in alignment.slots} for part in ("gates", "values")
        )
        gates = Gates(openness, values, lambda slot: file.read(_name(slot, "vectors")), delta)
        if gates.checksum() == file.metadata.get("checksum"):
            return gates
    raise InputError(f"The gates and basis in {path} were changed after training. Restore the file.")


def open_gates(alignment: Alignment, delta: str, rank: int | None, cache: Cache) -> Gates:
    """Decomposes each matrix's delta, or finds that in the cache, and returns the basis with all gates open."""
    entries = {slot: cache.entry("bases", delta, rank, slot) for slot in alignment.slots}
    for slot in progress.track([slot for slot, entry in entries.items() if not entry.exists()], "Decomposing"):
        basis = _decompose(alignment.delta(slot).T, rank)
        entries[slot].write(vectors=basis.vectors, values=basis.values)
    values = {slot: entry.read("values") for slot, entry in entries.items()}
    openness = {slot: np.ones_like(value) for slot, value in values.items()}
    return Gates(openness, values, lambda slot: entries[slot].read("vectors"), delta)


_decompose = jax.jit(decompose, static_argnums=1)
