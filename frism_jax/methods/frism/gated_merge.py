"""Gates as a merge that the job can fit to a KL budget, write and report on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from conversion.layout import Slot
from frism_jax.merging.alignment import Alignment
from frism_jax.methods.base import BudgetSearch, FittedMerge, donor_weights
from frism_jax.methods.frism.files import write_gates
from frism_jax.methods.frism.gates import Gates
from frism_jax.recipes import MergeOptions
from frism_jax.report.page import Section

AMOUNT_ALL_GATES_OPEN = 2
"""The amount at which `GatedMerge.at` has opened every gate."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GatedMerge(FittedMerge):
    """`W + scale · Σ weight · U diag(gates · s) Vᵀ` for every selected matrix. `gated_merge` makes it."""

    gates: Gates
    weights_of: Callable[[Slot], Sequence[float]]
    """Returns the donors' weights for a matrix."""

    def at(self, amount: float) -> Self:
        """Returns the merge on the path from the VLM (0) through this merge (1) to the whole delta (2).

        Up to 1, `amount` multiplies the scale. From 1 to 2 the scale stays and the gates open, so no direction ever
        goes in at more than `scale`.
        """
        if amount <= 1:
            return super().at(amount)
        gates = self.gates.opened(amount - 1)
        label = "ungated" if amount == AMOUNT_ALL_GATES_OPEN else self.label
        return dataclasses.replace(self, gates=gates, update=gates.tensor_update(self.weights_of), label=label)

    def checksum(self) -> str:
        """Returns a digest of the gates and their vectors."""
        return self.gates.checksum()

    def save(self, folder: Path) -> None:
        """Writes the gates file."""
        write_gates(folder, self.gates)

    def plot_sections(self) -> list[Section]:
        """Returns the training curves, if there was any training, and maps of the gates."""
        from frism_jax.methods.frism.report import gate_sections, training_section  # It imports matplotlib.

        sections = [training_section(self.history, self.trained_parameters)] if self.history else []
        return sections + gate_sections(self.gates)


def gated_merge(gates: Gates, alignment: Alignment, options: MergeOptions) -> GatedMerge:
    """Returns the merge with these gates at the recipe's scale. A KL budget may open them fully."""
    weights_of = functools.partial(donor_weights, alignment, options)
    search = BudgetSearch(max_amount=AMOUNT_ALL_GATES_OPEN)
    if gates.is_truncated:
        warning = "Every direction that the rank keeps fits the KL budget. A higher rank would spend more."
        search = dataclasses.replace(search, max_is_whole_delta=False, warning_at_max=warning)
    return GatedMerge(
        update=gates.tensor_update(weights_of),
        scale=options.scale,
        budget_search=search,
        label="gated",
        gates=gates,
        weights_of=weights_of,
    )
