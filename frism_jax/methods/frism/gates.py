"""Gates together with the basis that they were trained on, and their file."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Array, Float

from conversion import hosts
from conversion.errors import InputError
from conversion.layout import Slot
from conversion.reader import TensorFile, TensorSpec
from conversion.record import GATES_FILE, check_version
from conversion.writer import LazyTensors, write_tensor_file
from frism_jax.cache import Cache, digest, missing
from frism_jax.merging.algebra.combine import add_up
from frism_jax.merging.algebra.window import Matrix, Window
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.exact import exact_jit
from frism_jax.merging.spectra import decompose_compiled, fold, project
from frism_jax.merging.streaming import Operands, TensorUpdate
from frism_jax.parallel.spread import parallel_map

GATES_VERSION = 1

Delta = tuple[Slot, int]
"""A matrix and the number of a donor. Each donor's delta has its own basis and gates."""
ByDelta = dict[Delta, Float[np.ndarray, " rank"]]


@dataclasses.dataclass(frozen=True)
class Gates:
    """Close singular values leave directions arbitrary, so gates mean nothing apart from these vectors."""

    openness: ByDelta
    values: ByDelta
    vectors: Callable[[Delta], Float[np.ndarray, "smaller rank"]]
    delta: str
    """The fingerprint of the delta that was decomposed."""
    sides: dict[Delta, int]
    """How long each one's vectors are."""

    def method(self, weights: Callable[[Slot], Sequence[float]]) -> TensorUpdate:
        """The sum of the gated deltas, each times its donor's weight."""

        def update(operands: Operands, scale: Array, slot: Slot, window: Window) -> Matrix:
            return add_up(
                gated(delta, self.vectors((slot, donor)), self.openness[slot, donor], scale * weight)
                for donor, (delta, weight) in enumerate(zip(operands.deltas, weights(slot), strict=True))
            )

        return TensorUpdate(update, lambda slot: slot, whole=True)

    def opened(self, amount: float) -> "Gates":
        """Every gate moved that share of the way to fully open."""
        openness = {key: z + np.float32(amount) * (1 - z) for key, z in self.openness.items()}
        return dataclasses.replace(self, openness=openness)

    def is_truncated(self) -> bool:
        """Whether a rank limit dropped any direction."""
        return any(self.sides[key] > len(values) for key, values in self.values.items())

    def save(self, folder: Path) -> None:
        readers: dict[str, Callable[[], np.ndarray]] = {}
        specs, float32 = {}, np.dtype(np.float32)
        for key in self.values:
            parts = {
                "gates": self.openness.__getitem__,
                "values": self.values.__getitem__,
                "vectors": self.vectors,
            }
            for part, read in parts.items():
                readers[_name(key, part)] = functools.partial(read, key)
                side = (self.sides[key],) if part == "vectors" else ()
                specs[_name(key, part)] = TensorSpec(side + self.values[key].shape, float32)
        metadata = {"format_version": str(GATES_VERSION), "delta": self.delta, "checksum": self.checksum()}
        if hosts.is_leader():
            (folder / GATES_FILE).parent.mkdir(exist_ok=True)
            write_tensor_file(folder / GATES_FILE, LazyTensors(specs, lambda name: readers[name]()), metadata)

    def checksum(self) -> str:
        """Ties the gates to their basis."""
        return self._checksum

    @functools.cached_property
    def _checksum(self) -> str:
        return digest(parallel_map(lambda key: digest(self.openness[key], self.vectors(key)), list(self.values)))


def _name(delta: Delta, part: str) -> str:
    slot, donor = delta
    return f"donors.{donor}." * (donor > 0) + f"layers.{slot.layer}.{slot.module}.{part}"


def _deltas(alignment: Alignment) -> list[Delta]:
    return [(slot, donor) for slot in alignment.slots for donor in range(len(alignment.pairs))]


def _sides(alignment: Alignment) -> dict[Delta, int]:
    return {key: min(alignment.vlm.spec(key[0]).shape) for key in _deltas(alignment)}


@exact_jit
def gated(delta: Matrix, vectors: Float[Array, "smaller rank"], gates: Float[Array, " rank"], scale: Array) -> Matrix:
    return fold(project(delta.T, vectors), scale * gates).T


def read_gates(folder: Path, alignment: Alignment, delta: str) -> Gates:
    """The gates of an earlier merge. Refuses them for any other delta than their own."""
    path = folder / GATES_FILE
    if not path.is_file():
        raise InputError(f"{folder} has no {GATES_FILE}. Name the output folder of a FRISM merge.")
    file = TensorFile(path)
    check_version(path, file.metadata.get("format_version"), GATES_VERSION)
    if file.metadata.get("delta") != delta:
        raise InputError(
            f"The gates in {folder} belong to another donor, base or selection. Use those, or train new gates."
        )
    if set(file.specs) == {_name(key, part) for key in _deltas(alignment) for part in ("gates", "values", "vectors")}:
        openness, values = (
            {key: file.read(_name(key, part)) for key in _deltas(alignment)} for part in ("gates", "values")
        )
        gates = Gates(openness, values, lambda key: file.read(_name(key, "vectors")), delta, _sides(alignment))
        if gates.checksum() == file.metadata.get("checksum"):
            return gates
    raise InputError(f"The gates and basis in {path} were changed after training. Restore the file.")


def decompose_deltas(alignment: Alignment, delta: str, rank: int | None, cache: Cache) -> Gates:
    """Decomposes each matrix's delta, or finds that in the cache, and returns the basis with all gates open."""
    entries = {key: cache.entry("bases", delta, rank, _name(key, "")) for key in _deltas(alignment)}

    def decompose(key: Delta) -> None:
        basis = decompose_compiled(alignment.delta(*key).T, rank)
        entries[key].write(vectors=basis.vectors, values=basis.values)

    keys = list(entries)
    new, sides = [keys[place] for place in missing(list(entries.values()))], _sides(alignment)
    cache.check_disk_space(4 * sum(sides[key] * min(sides[key], rank or sides[key]) for key in new))
    parallel_map(decompose, new, "Decomposing")
    read = parallel_map(lambda key: entries[key].read("values").tolist(), keys)
    values = {key: np.array(own, np.float32) for key, own in zip(keys, read, strict=True)}
    openness = {key: np.ones_like(value) for key, value in values.items()}
    return Gates(openness, values, lambda key: entries[key].read("vectors"), delta, sides)
