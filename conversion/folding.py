"""A base checkpoint with a PEFT adapter folded in as it is read, as peft's `merge_and_unload` folds it."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from conversion.adapter import ADAPTER_FILE, FOLD_WITH_PEFT, is_transposed
from conversion.adapter_files import adapter_side_files, with_adapter_files
from conversion.adapter_weights import AdapterWeights, LoRA, SavedTensor, TrainedTokens
from conversion.errors import IncompatibleModels, InputError
from conversion.files import hash_files
from conversion.layout import (
    EMBEDDING_SLOT,
    HEAD_SLOT,
    NameIndex,
    declared_tying,
    find_slots,
    is_head_name,
)
from conversion.reader import Checkpoint, TensorSpec
from conversion.source import ADAPTER_CONFIG, Source

_FLOAT32 = np.dtype(np.float32)
_CHUNK_ENTRIES = 1 << 20
_CACHED_FACTORS = 32

Update = LoRA | TrainedTokens
Rows = Float[np.ndarray, "rows columns"]


@dataclasses.dataclass
class _Fold:
    """How one tensor is made: from the adapter's copy of it or else from the base's, and then each update in turn."""

    base_name: str
    shape: tuple[int, ...]
    saved_key: str | None = None
    updates: list[Update] = dataclasses.field(default_factory=list)


class AdaptedCheckpoint(Checkpoint):
    """A base with an adapter folded in, in float32, a few rows at a time.

    Its `source` is the base's, with the adapter's tokenizer and chat template, and with a config that gives the
    vocabulary size and the weight tying of the folded model.
    """

    def __init__(self, adapter: Source, base: Checkpoint) -> None:
        self._adapter, self._base = adapter, base
        self._weights = AdapterWeights(adapter)
        self._names = NameIndex(base.specs)
        self._read_factor = functools.lru_cache(_CACHED_FACTORS)(self._read_float32)
        self._column_norms: dict[LoRA, Float[np.ndarray, " columns"]] = {}

        slots = find_slots(base.specs, base.name)
        self._embedding = slots[EMBEDDING_SLOT]
        parent = "language_model." if self._embedding.startswith("language_model.model.") else ""
        self._head = slots.get(HEAD_SLOT, f"{parent}lm_head.weight")

        self._folds: dict[str, _Fold] = {}
        unties_head = self._plan_folds()
        folded_specs = {name: TensorSpec(fold.shape, _FLOAT32) for name, fold in self._folds.items()}
        self.specs = base.specs | folded_specs
        self.source = with_adapter_files(base.source, adapter, self._new_vocab_size(), unties_head)

    def leaves_unchanged(self, name: str, base: Checkpoint) -> bool:
        """Returns whether the tensor is known to equal that of `base`, without reading it."""
        return base is self._base and name not in self._folds

    def _plan_folds(self) -> bool:
        """Decides how each changed tensor is made. Returns whether the adapter unties the head from the embedding."""
        # Modules in `modules_to_save` are copies. All else changes the base's parameter, which a tied head shares.
        copies: dict[str, _Fold] = {}
        for saved in self._weights.saved:
            name = self._stored_name(saved.name)
            fold = self._saved_fold(name, saved)
            if saved.is_copy:
                copies[name] = fold
            else:
                self._folds[self._parameter(name)] = fold

        named_updates = [(self._stored_name(update.name), update) for update in self._weights.updates]
        for name, update in sorted(named_updates, key=lambda pair: pair[0] == self._head):  # peft folds the head last.
            parameter = self._parameter(name)
            fold = self._folds.get(parameter) or self._base_fold(parameter, update.name)
            self._check_update(update, fold)
            fold.updates.append(update)
            self._folds[parameter] = fold

        changes_tokens = bool({self._embedding, self._head} & {*copies, *self._folds})
        if not (changes_tokens and self._is_tied):
            self._folds |= copies
            return False
        copied = [name for name in (self._embedding, self._head) if name in copies]
        unties_head = bool(copied) and not self._weights.config.get("ensure_weight_tying")
        if copied and not unties_head:
            copies[self._embedding] = copies.pop(copied[-1])
            self._folds[self._embedding] = copies[self._embedding]
        if unties_head or self._head in self._base.specs:
            shared = self._folds.get(self._embedding) or self._base_fold(self._embedding, self._embedding)
            self._folds[self._head] = shared
        self._folds |= copies
        return unties_head

    @functools.cached_property
    def _is_tied(self) -> bool:
        """Whether transformers loads the base's embedding and head as one parameter."""
        declared = declared_tying(self._base.source.config)
        if self._head not in self._base.specs:
            return declared is not False
        spec = self._base.specs[self._head]
        if not declared or spec != self._base.specs[self._embedding]:
            return False
        return all(
            self._base.read_rows(self._head, rows).tobytes() == self._base.read_rows(self._embedding, rows).tobytes()
            for rows in spec.chunks(_CHUNK_ENTRIES)
        )

    def _parameter(self, name: str) -> str:
        return self._embedding if name == self._head and self._is_tied else name

    def _stored_name(self, adapter_name: str) -> str:
        if name := self._names.find(adapter_name):
            return name
        if is_head_name(adapter_name):
            return self._head
        raise self._misfit(adapter_name)

    def _base_fold(self, name: str, adapter_name: str) -> _Fold:
        if name not in self._base.specs:
            raise self._misfit(adapter_name)
        return _Fold(name, self._base.specs[name].shape)

    def _saved_fold(self, name: str, saved: SavedTensor) -> _Fold:
        """Only the embedding and the head may have another shape than the base's, and only in their rows."""
        has_token_rows = name in (self._embedding, self._head)
        expected = self._base.specs[self._embedding if has_token_rows else name].shape
        shape = self._weights.file.specs[saved.key].shape
        first_fixed_axis = 1 if has_token_rows else 0
        if shape[first_fixed_axis:] != expected[first_fixed_axis:]:
            raise self._misfit(saved.name)
        return _Fold(name, shape, saved.key)

    def _check_update(self, update: Update, fold: _Fold) -> None:
        specs = self._weights.file.specs
        if isinstance(update, TrainedTokens):
            if specs[update.key].shape != (len(update.ids), *fold.shape[1:]):
                raise self._misfit(update.name)
            if max(update.ids) >= fold.shape[0]:
                raise self._resized_without_rows(update.name)
            return
        if update.down is None:
            if specs[update.up].shape != fold.shape:
                raise self._misfit(update.name)
            return
        outputs = specs[update.up].shape[0]
        shape = (outputs, *specs[update.down].shape[1:])
        if self._stores_inputs_first(update):
            shape = shape[::-1]
        if shape[1:] == fold.shape[1:] and shape != fold.shape and fold.base_name in (self._embedding, self._head):
            raise self._resized_without_rows(update.name)
        if shape != fold.shape or (update.magnitude and math.prod(specs[update.magnitude].shape) != outputs):
            raise self._misfit(update.name)

    def _stores_inputs_first(self, update: LoRA) -> bool:
        return update.is_embedding or (is_transposed(self._base.source) and not is_head_name(update.name))

    def _new_vocab_size(self) -> int | None:
        """Returns the number of rows of a resized embedding, or None if it has the base's."""
        sizes = {name: self.specs[name].shape[0] for name in (self._embedding, self._head) if name in self.specs}
        base_size = self._base.specs[self._embedding].shape[0]
        resized = [size for name, size in sizes.items() if name in self._folds and size != base_size]
        if not resized:
            return None
        for name, size in sizes.items():
            if size != resized[0]:
                raise self._resized_without_rows(name)
        return resized[0]

    def _misfit(self, name: str) -> IncompatibleModels:
        return IncompatibleModels(
            f"The adapter {self.name} and {self._base.name} do not fit: the base stores no {name} of its shape. "
            f"Give as --base the model that the adapter was trained on. If it was this one: {FOLD_WITH_PEFT}"
        )

    def _resized_without_rows(self, name: str) -> InputError:
        return IncompatibleModels(
            f"The adapter {self.name} was trained with another vocabulary size than {self._base.name} has, but does "
            f"not hold the resized {name}. Save the adapter again with save_embedding_layers=True, or train "
            "it with that module in modules_to_save."
        )

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        fold = self._folds.get(name)
        if fold is None:
            return self._base.read_rows(name, rows)
        if len(fold.shape) <= 2:
            return self._folded_rows(fold, fold.updates, rows)
        return self._folded_convolution(fold)[rows.start : rows.stop]

    def _read_float32(self, key: str) -> np.ndarray:
        return self._weights.file.read(key).astype(np.float32)

    def _starting_rows(self, fold: _Fold, rows: range) -> Rows:
        if fold.saved_key:
            return self._weights.file.read_rows(fold.saved_key, rows).astype(np.float32)
        return self._base.read_rows(fold.base_name, rows).astype(np.float32)

    def _folded_rows(self, fold: _Fold, updates: Sequence[Update], rows: range) -> Rows:
        """Returns some rows of a matrix or a vector after `updates`."""
        weight = self._starting_rows(fold, rows)
        for position, update in enumerate(updates):
            if isinstance(update, TrainedTokens):
                ids = np.array(update.ids)
                is_here = (ids >= rows.start) & (ids < rows.stop)
                weight[ids[is_here] - rows.start] = self._read_factor(update.key)[is_here]
                continue
            weight += self._low_rank_rows(update, rows)
            if not update.magnitude:
                continue
            # DoRA scales the weights of each output to a trained norm.
            magnitude = self._read_factor(update.magnitude)
            if self._stores_inputs_first(update):
                weight *= magnitude / self._norms_of_columns(fold, updates[:position], update)
            else:
                weight *= (magnitude[rows.start : rows.stop] / np.linalg.norm(weight, axis=1))[:, None]
        return weight

    def _low_rank_rows(self, update: LoRA, rows: range) -> Rows:
        """Returns some rows of `scaling · B A`, in the layout of the stored weight."""
        scaling = np.float32(update.scaling)
        up = self._read_factor(update.up)
        if update.down is None:
            return scaling * up[None]
        down = self._read_factor(update.down)
        left, right = (down.T, up.T) if self._stores_inputs_first(update) else (up, down)
        return scaling * (left[rows.start : rows.stop] @ right)

    def _norms_of_columns(self, fold: _Fold, earlier: Sequence[Update], update: LoRA) -> Float[np.ndarray, " columns"]:
        """Returns the column norms of `W + scaling · B A`, which take one pass over the whole matrix."""
        if update not in self._column_norms:
            squares = np.zeros(fold.shape[1])
            for rows in TensorSpec(fold.shape, _FLOAT32).chunks(_CHUNK_ENTRIES):
                weight = self._folded_rows(fold, earlier, rows) + self._low_rank_rows(update, rows)
                squares += np.square(weight).sum(axis=0, dtype=np.float64)
            self._column_norms[update] = np.sqrt(squares).astype(np.float32)
        return self._column_norms[update]

    def _folded_convolution(self, fold: _Fold) -> Rows:
        """Returns a whole kernel, such as a patch embedding's. It is folded as a matrix with a row for each output."""
        height, width = TensorSpec(fold.shape, _FLOAT32).matrix
        weight = self._starting_rows(fold, range(height)).reshape(fold.shape[0], -1)
        for update in fold.updates:
            assert isinstance(update, LoRA) and update.down
            up, down = self._read_factor(update.up), self._read_factor(update.down)
            weight += np.float32(update.scaling) * (up.reshape(len(up), -1) @ down.reshape(len(down), -1))
            if update.magnitude:
                magnitude = self._read_factor(update.magnitude).reshape(-1)
                weight *= (magnitude / np.linalg.norm(weight, axis=1))[:, None]
        return weight.reshape(height, width)

    @property
    def name(self) -> str:
        return self._adapter.name

    @functools.cached_property
    def fingerprint(self) -> str:
        files = [self._adapter.home / ADAPTER_FILE, self._adapter.folder / ADAPTER_CONFIG]
        return self._base.fingerprint + hash_files([*files, *adapter_side_files(self._adapter)])
