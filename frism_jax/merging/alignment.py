"""Lines up the tensors of a VLM, its donors and their bases, from names and headers. No Flax model is needed."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float

from conversion.errors import IncompatibleModels, InputError
from conversion.layout import EMBEDDING_SLOT, HEAD_SLOT, NameIndex, Slot, declared_tying, find_slots
from conversion.reader import Checkpoint, TensorSpec
from conversion.writer import is_finite
from frism_jax import progress
from frism_jax.merging.config_checks import ADVICE, reported_clashes
from frism_jax.merging.selection import Selection, select
from frism_jax.recipes.schedules import Schedule, value_at

_LINE_UP = f"{ADVICE} If only a part is stored differently, leave it out of modules."

Roles = tuple[tuple[tuple[int, int], ...], int]
"""Places in `Alignment.models`: of each donor with its base, and of the VLM's base. The VLM is first."""


class AlignedCheckpoint:
    """A checkpoint's tensors by slot. A tied head that is not stored is read from the embedding."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.names = find_slots(checkpoint.specs, checkpoint.name)
        self.depth = 1 + max(slot.layer or 0 for slot in self.names)

    def name(self, slot: Slot) -> str | None:
        """Returns the stored name of the slot's tensor, or None if this model has none."""
        if slot in self.names:
            return self.names[slot]
        if slot.kind == "rest":
            return self._outside_decoder.find(slot.key.removeprefix("/"))
        if slot == HEAD_SLOT and declared_tying(self.checkpoint.source.config) is not False:
            return self.names[EMBEDDING_SLOT]
        return None

    @functools.cached_property
    def _outside_decoder(self) -> NameIndex:
        return NameIndex(name for slot, name in self.names.items() if slot.kind == "rest")

    def spec(self, slot: Slot) -> TensorSpec:
        return self.checkpoint.specs[self.name(slot) or ""]

    @functools.cached_property
    def is_tied(self) -> bool:
        """Whether the head is the embedding, or a stored copy of it."""
        if HEAD_SLOT not in self.names:
            return True
        if self.spec(HEAD_SLOT) != self.spec(EMBEDDING_SLOT):
            return False
        chunks = self.spec(HEAD_SLOT).chunks(1 << 20)
        return all(self.read(HEAD_SLOT, rows).tobytes() == self.read(EMBEDDING_SLOT, rows).tobytes() for rows in chunks)

    def read(self, slot: Slot, rows: range | None = None) -> np.ndarray:
        """Rows as they are stored. Rows past the tensor's end are zero."""
        height = self.spec(slot).matrix[0]
        rows = range(height) if rows is None else rows
        there = range(min(rows.start, height), min(rows.stop, height))
        value = self.checkpoint.read_rows(self.name(slot) or "", there)
        return value if len(there) == len(rows) else np.pad(value, [(0, len(rows) - len(there)), (0, 0)])


class Alignment:
    """A VLM, its (donor, base) pairs and its own base, checked to have the selected tensors in common."""

    def __init__(
        self,
        vlm: Checkpoint,
        pairs: Sequence[tuple[Checkpoint, Checkpoint]],
        vlm_base: Checkpoint | None = None,
        modules: Sequence[str] = ("projections",),
        layers: str | None = None,
        skip_convolutions: bool = False,
    ) -> None:
        """`skip_convolutions` is for merges that work on matrices. It does not apply to one that `modules` names."""
        vlm_base = vlm_base or pairs[0][1]
        distinct = list(dict.fromkeys([vlm, *(side for pair in pairs for side in pair), vlm_base]))
        self.models = [AlignedCheckpoint(checkpoint) for checkpoint in distinct]
        """Each model once, however many roles it has."""
        places = tuple((distinct.index(donor), distinct.index(base)) for donor, base in pairs)
        self.roles: Roles = places, distinct.index(vlm_base)
        self.vlm, self.vlm_base = self.models[0], self.models[self.roles[1]]
        self.pairs = [(self.models[donor], self.models[base]) for donor, base in places]
        self._selection = Selection(self.vlm.depth, modules, layers)
        candidates = [slot for slot in self.vlm.names if slot != HEAD_SLOT or not self.vlm.is_tied]
        chosen = select(candidates, self.vlm.depth, modules, layers)
        if skip_convolutions:
            # If convolutions are all that is selected, they stay, and the merge refuses them by name.
            chosen = [slot for slot in chosen if slot.module in modules or not self._is_convolution(slot)] or chosen
        # Integer vectors are counters and indices. Integer matrices are quantised weights, and are refused below.
        self.slots = [slot for slot in chosen if self.vlm.spec(slot).is_float or slot.kind == "projections"]
        for other in self.models:
            self._check(other)
        self.targets = {self.vlm.names[slot]: slot for slot in self.slots}
        """The slot that each changed tensor of the VLM is made from. A stored copy of a tied head stays a copy."""
        if EMBEDDING_SLOT in self.slots and self.vlm.is_tied:
            if HEAD_SLOT in self.vlm.names:
                self.targets[self.vlm.names[HEAD_SLOT]] = EMBEDDING_SLOT
            if untied := [donor.checkpoint.name for donor, _ in self.pairs if not donor.is_tied]:
                progress.warn(f"{vlm.name} ties its head to its embedding, so the head of {untied[0]} is not merged.")
        self._foreign = self._foreign_tokens() if any(slot.has_token_rows for slot in self.slots) else []

    def _is_convolution(self, slot: Slot) -> bool:
        return slot.kind == "projections" and "conv" in slot.key and len(self.vlm.spec(slot).shape) > 2

    def _check(self, other: AlignedCheckpoint) -> None:
        label = other.checkpoint.name
        both = f"{self.vlm.checkpoint.name} and {label} do not fit"
        if other.depth != self.vlm.depth:
            raise IncompatibleModels(f"{both}: they have {self.vlm.depth} and {other.depth} layers. {ADVICE}")
        for slot in self.slots:
            name = self.vlm.names[slot]
            if slot == HEAD_SLOT and not other.name(slot):
                raise IncompatibleModels(
                    f"{both}: the second stores no head, though its config says that the head is not tied to the "
                    "embedding. Use a checkpoint with its lm_head, or add -head to modules."
                )
            if not other.name(slot):
                advice = "To merge the decoder alone, pass --set modules=all." if slot.kind == "rest" else _LINE_UP
                raise IncompatibleModels(f"{both}: the second has no tensor for {name}. {advice}")
            if not other.spec(slot).is_float:
                raise InputError(f"{other.name(slot)} of {label} is quantised. Use the full-precision model.")
            ours, theirs = self.vlm.spec(slot).shape, other.spec(slot).shape
            if ours[slot.has_token_rows :] != theirs[slot.has_token_rows :]:
                raise IncompatibleModels(f"{both}: {name} is {ours} against {theirs}. {_LINE_UP}")
        kinds = {slot.kind for slot in self.slots} - {"head", "rest"}
        for slot, name in other.names.items():
            if slot not in self.vlm.names and slot.kind in kinds and slot in self._selection:
                raise IncompatibleModels(f"{both}: the first has no tensor for {name}. {_LINE_UP}")

    def _foreign_tokens(self) -> list[int]:
        """The ids that do not mean the same in all the models."""
        ids: set[int] = set()
        for other in self.models[1:]:
            if (clashes := reported_clashes(self.vlm.checkpoint, other.checkpoint)) is None:
                both = f"{self.vlm.checkpoint.name} and {other.checkpoint.name}"
                progress.warn(f"The tokenizers of {both} cannot be compared. Their ids are taken to mean the same.")
            ids.update(clash.id for clash in clashes or ())
        return sorted(ids)

    def unshared(self, slot: Slot, rows: range) -> Bool[np.ndarray, " rows"] | None:
        """Rows of an embedding or head that stay the VLM's, as a model lacks them or has another token there."""
        if not slot.has_token_rows:
            return None
        ids = np.arange(rows.start, rows.stop)
        mask = (ids >= min(model.spec(slot).shape[0] for model in self.models)) | np.isin(ids, self._foreign)
        return mask if mask.any() else None

    def finite_chunks(self, slot: Slot, entries: int) -> Iterator[list[np.ndarray]]:
        """Some rows of each of `models` at a time, as they are stored. NaN and infinity are refused."""
        for rows in self.vlm.spec(slot).chunks(entries):
            stored = [model.read(slot, rows) for model in self.models]
            self.check_finite(slot, stored)
            yield stored

    def check_finite(self, slot: Slot, values: Sequence[np.ndarray]) -> None:
        """`values` are rows of each of `models`."""
        for model, value in zip(self.models, values, strict=True):
            if not is_finite(value):
                raise InputError(
                    f"{model.name(slot)} of {model.checkpoint.name} holds NaN or infinity. Use an undamaged checkpoint."
                )

    def delta(self, slot: Slot, donor: int) -> Float[np.ndarray, "outputs inputs"]:
        """One donor's `donor - base`, in the checkpoints' layout."""
        new, old = (side.read(slot).astype(np.float32) for side in self.pairs[donor])
        return new - old

    def value(self, key: str, schedule: Schedule, slot: Slot) -> float:
        """What the schedule of the recipe key `key` gives this tensor. Outside the blocks, that of the first."""
        return value_at(key, schedule, self.vlm.names[slot], (slot.layer or 0) / max(1, self.vlm.depth - 1))

    def by_donor(self, key: str, schedules: Sequence[Schedule], slot: Slot) -> list[float]:
        values = [self.value(key, schedule, slot) for schedule in schedules]
        return values * len(self.pairs) if len(values) == 1 else values
