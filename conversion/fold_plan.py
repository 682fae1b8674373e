"""Matches a PEFT adapter's tensors with those of its base, and refuses an adapter that does not fit.

Most of the care here is for a head that is tied to the embedding. peft's `merge_and_unload` is the reference.
"""

import dataclasses
import functools
import math

from conversion.adapter import FOLD_WITH_PEFT, has_transposed_weights
from conversion.adapter_weights import AdapterWeights, LoRA, LoRABias, SavedTensor, TrainedTokens, Update
from conversion.checkpoint import Checkpoint
from conversion.errors import IncompatibleModels
from conversion.layout import EMBEDDING_SLOT, HEAD_SLOT, NameIndex, declared_tying, find_slots, is_head_name
from conversion.tensors import are_identical


@dataclasses.dataclass
class Fold:
    """How one changed tensor is computed: from a starting value, and then each of `updates` in turn.

    The starting value is the adapter's tensor `saved_key` if there is one, and otherwise the base's `base_name`.
    """

    base_name: str
    shape: tuple[int, ...]
    saved_key: str | None = None
    updates: list[Update] = dataclasses.field(default_factory=list)


class FoldPlan:
    """Says how an adapter changes its base.

    Attributes:
        folds: The `Fold` of each changed tensor, by the name that it has in the folded checkpoint.
        unties_head: Whether the head was tied to the embedding, and no longer is.
        new_vocab_size: The number of rows of a resized embedding, or None if it has as many as the base's.
    """

    def __init__(self, weights: AdapterWeights, base: Checkpoint) -> None:
        self._weights = weights
        self._base = base
        self._base_names = NameIndex(base.specs)

        slots = find_slots(base.specs, base.name)
        self._embedding = slots[EMBEDDING_SLOT]
        # A tied head is not stored. If the adapter unties it, it gets the name that transformers would look for.
        head_parent = "language_model." if self._embedding.startswith("language_model.model.") else ""
        self._head = slots.get(HEAD_SLOT, f"{head_parent}lm_head.weight")

        self.folds: dict[str, Fold] = {}
        self.unties_head = False
        copies = self._add_saved_tensors()
        self._add_updates()
        self._add_copies(copies)
        self.new_vocab_size = self._resized_vocab_size()

    def stores_inputs_first(self, update: LoRA) -> bool:
        """Returns whether the updated weight is stored as [inputs, outputs], so that it takes `B A` transposed."""
        if update.is_embedding:
            return True
        return has_transposed_weights(self._base.source) and not is_head_name(update.name)

    def _add_saved_tensors(self) -> dict[str, Fold]:
        """Adds the tensors that replace one of the base's parameters, and returns those that are copies.

        peft trains a copy of each module in `modules_to_save`. All else changes the base's parameter itself, which a
        tied head shares with the embedding.
        """
        copies = {}
        for saved in self._weights.saved:
            name = self._stored_name(saved.name)
            fold = self._fold_from_saved(name, saved)
            if saved.is_copy:
                copies[name] = fold
            else:
                self.folds[self._parameter_name(name)] = fold
        return copies

    def _add_updates(self) -> None:
        """Adds each update to the fold of the parameter that it changes. As in peft, the head's come last."""
        updates = sorted(self._weights.updates, key=lambda update: self._stored_name(update.name) == self._head)
        for update in updates:
            parameter = self._parameter_name(self._stored_name(update.name))
            if parameter not in self.folds:
                self.folds[parameter] = self._fold_from_base(parameter, update.name)
            self._check_update(update, self.folds[parameter])
            self.folds[parameter].updates.append(update)

    def _add_copies(self, copies: dict[str, Fold]) -> None:
        """Adds the copied modules, and decides what becomes of a tied head."""
        changes_token_rows = any(name in copies or name in self.folds for name in (self._embedding, self._head))
        if changes_token_rows and self._is_tied:
            is_copied = self._embedding in copies or self._head in copies
            if is_copied and self._weights.config.get("ensure_weight_tying"):
                # The two stay tied, and one copy serves as both. It is the head's if there is one.
                copies[self._embedding] = copies.pop(self._head if self._head in copies else self._embedding)
                self.folds[self._embedding] = copies[self._embedding]
            elif is_copied:
                self.unties_head = True
            if self.unties_head or self._head in self._base.specs:
                # The head is stored. Unless a copy replaces it below, it is the parameter that the two shared.
                shared = self.folds.get(self._embedding) or self._fold_from_base(self._embedding, self._embedding)
                self.folds[self._head] = shared
        self.folds |= copies

    @functools.cached_property
    def _is_tied(self) -> bool:
        """Whether transformers loads the base's embedding and head as one parameter. This may read both."""
        base = self._base
        declared = declared_tying(base.source.config)
        if self._head not in base.specs:
            return declared is not False
        return bool(declared) and are_identical(base, self._head, self._embedding)

    def _parameter_name(self, name: str) -> str:
        """Returns the embedding's name for a tied head, and any other name as it is."""
        return self._embedding if name == self._head and self._is_tied else name

    def _stored_name(self, name_in_adapter: str) -> str:
        """Returns the base's spelling of a tensor's name."""
        name = self._base_names.find(name_in_adapter)
        if name:
            return name
        if is_head_name(name_in_adapter):
            return self._head
        raise self._mismatch_error(name_in_adapter)

    def _fold_from_base(self, name: str, name_in_adapter: str) -> Fold:
        if name not in self._base.specs:
            raise self._mismatch_error(name_in_adapter)
        return Fold(name, self._base.specs[name].shape)

    def _fold_from_saved(self, name: str, saved: SavedTensor) -> Fold:
        """Only the embedding and the head may have another shape than the base's, and only in their rows."""
        shape = self._weights.shape(saved.key)
        if name in (self._embedding, self._head):
            fits = shape[1:] == self._base.specs[self._embedding].shape[1:]
        else:
            fits = shape == self._base.specs[name].shape
        if not fits:
            raise self._mismatch_error(saved.name)
        return Fold(name, shape, saved.key)

    def _check_update(self, update: Update, fold: Fold) -> None:
        """Refuses an update that has not the shape of the tensor that it changes."""
        if isinstance(update, TrainedTokens):
            if self._weights.shape(update.key) != (len(update.ids), *fold.shape[1:]):
                raise self._mismatch_error(update.name)
            if max(update.ids) >= fold.shape[0]:
                raise self._missing_rows_error(update.name)
        elif isinstance(update, LoRABias):
            if self._weights.shape(update.key) != fold.shape:
                raise self._mismatch_error(update.name)
        else:
            self._check_lora(update, fold)

    def _check_lora(self, update: LoRA, fold: Fold) -> None:
        outputs = self._weights.shape(update.b_key)[0]
        shape = (outputs, *self._weights.shape(update.a_key)[1:])
        if self.stores_inputs_first(update):
            shape = shape[::-1]
        if shape != fold.shape:
            differs_only_in_rows = shape[1:] == fold.shape[1:]
            if differs_only_in_rows and fold.base_name in (self._embedding, self._head):
                raise self._missing_rows_error(update.name)
            raise self._mismatch_error(update.name)
        if update.magnitude_key and math.prod(self._weights.shape(update.magnitude_key)) != outputs:
            raise self._mismatch_error(update.name)

    def _resized_vocab_size(self) -> int | None:
        """Returns the new size of the vocabulary, if any, and refuses an embedding and a head that disagree on it."""
        row_counts = {}
        for name in (self._embedding, self._head):
            if name in self.folds:
                row_counts[name] = self.folds[name].shape[0]
            elif name in self._base.specs:
                row_counts[name] = self._base.specs[name].shape[0]
        base_size = self._base.specs[self._embedding].shape[0]
        new_sizes = [count for name, count in row_counts.items() if name in self.folds and count != base_size]
        if not new_sizes:
            return None
        for name, count in row_counts.items():
            if count != new_sizes[0]:
                raise self._missing_rows_error(name)
        return new_sizes[0]

    def _mismatch_error(self, name: str) -> IncompatibleModels:
        return IncompatibleModels(
            f"The adapter {self._weights.name} and {self._base.name} do not fit: the base stores no {name} of its "
            f"shape. Give as --base the model that the adapter was trained on. If it was this one: {FOLD_WITH_PEFT}"
        )

    def _missing_rows_error(self, name: str) -> IncompatibleModels:
        return IncompatibleModels(
            f"The adapter {self._weights.name} was trained with another vocabulary size than {self._base.name} has, "
            f"but does not hold the resized {name}. Save the adapter again with save_embedding_layers=True, or train "
            "it with that module in modules_to_save."
        )
