"""Chooses the gates and the scale to export, within the KL budget if there is one."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from conversion import hosts
from frism_jax import progress
from frism_jax.cache import Cache, Entry, digest, missing
from frism_jax.jobs.merge.inputs import MergeInputs
from frism_jax.jobs.merge.settings import trains
from frism_jax.jobs.merge.user_hooks import UserHooks
from frism_jax.merging.budget import fit_to_budget
from frism_jax.merging.export import Export
from frism_jax.merging.refusal import refuse
from frism_jax.recipes import MergeRecipe
from frism_jax.recipes.schedules import Schedule, format_schedule, scale_schedule

if TYPE_CHECKING:
    from frism_jax.jobs.merge.calibration import Calibration
    from frism_jax.methods.frism.gates import Gates
    from frism_jax.training.state import History

_HEADROOM = 4
"""Training runs at this multiple of the scale that the ungated delta is allowed. Gates start half open,
so that leaves the harmless directions room to grow while the harmful ones close."""


@dataclasses.dataclass(frozen=True)
class Choice:
    gates: "Gates | None"
    """None for every method but FRISM."""
    scale: Schedule
    history: "History" = dataclasses.field(default_factory=list)
    gate_count: int = 0
    whole_delta_fits: bool | None = None

    def at(self, amount: float) -> "Choice":
        """A path from the VLM (0) through this choice (1) to the whole delta (2).

        Up to 1 the scale grows. Past it the gates open, so no direction ever goes in above `scale`.
        """
        if amount > 1 and self.gates:
            return dataclasses.replace(self, gates=self.gates.opened(amount - 1))
        return dataclasses.replace(self, scale=scale_schedule(self.scale, min(amount, 1)))


def choose(
    inputs: MergeInputs,
    settings: MergeRecipe,
    calibration: "Calibration | None",
    customs: UserHooks,
    export: Callable[[Choice], Export],
    cache: Cache,
    work: Path,
) -> Choice:
    gates = inputs.saved_gates
    if trains(settings):
        from frism_jax.methods.frism.gates import decompose_deltas

        gates = decompose_deltas(inputs.alignment, inputs.delta, settings.rank, cache)
    choice = Choice(gates, settings.scale)
    if calibration is None:
        return choice

    def learned(scale: Schedule) -> Choice:
        from frism_jax.methods.frism.training import learn_gates

        assert gates
        trained, history, count = learn_gates(gates, scale, inputs, settings, calibration, customs, cache, work)
        return dataclasses.replace(choice, gates=trained, history=history, gate_count=count)

    def kl(candidate: Choice) -> float:
        value = calibration.validation_kl(export(candidate))
        how = "" if not gates else ", ungated" if candidate.gates is whole.gates else ", gated"
        progress.log.info("Validation KL %.4g at scale %s%s.", value, format_schedule(candidate.scale), how)
        return value

    if (budget := settings.kl_budget) is None:
        return learned(settings.scale) if trains(settings) else choice
    whole = choice.at(2)
    whole_kl = kl(whole)
    has_objective = trains(settings) and bool(customs.names() or settings.donor_prompts)
    if whole_kl <= budget and not has_objective:
        if gates and gates.is_truncated():
            progress.warn("Every direction that the rank keeps fits the KL budget. A higher rank would spend more.")
        return dataclasses.replace(whole, whole_delta_fits=not (gates and gates.is_truncated()))

    if whole_kl <= budget:
        # The user's objective decides the gates. They are not opened afterwards, since that would undo it.
        choice = learned(settings.scale)
        amount = (
            1.0 if kl(choice) <= budget else fit_to_budget(lambda amount: kl(choice.at(amount)), budget, 0.5, limit=1)
        )
        return dataclasses.replace(choice.at(amount), whole_delta_fits=False)

    start = (budget / whole_kl) ** 0.5
    if trains(settings):
        # It is kept, so that a resumed run finds its state even if another mesh would round the KL otherwise.
        kept = Entry(work / f"scale-{digest(inputs.pinned.run_key(), inputs.fingerprints())}.npz")
        if missing([kept]):
            if _HEADROOM * start < 1:
                start = fit_to_budget(lambda amount: kl(whole.at(amount)), budget, start, limit=1, least=0.5) or start
            hosts.from_leader(lambda: kept.write(start=min(1, float(f"{_HEADROOM * start:.2g}"))))
        start = hosts.from_leader(lambda: kept.read("start").item())
        choice = learned(scale_schedule(settings.scale, start))
    amount = fit_to_budget(lambda amount: kl(choice.at(amount)), budget, start, limit=2 if gates else 1)
    if amount == 0:
        refuse(["No scale stays within the KL budget, so nothing would be merged. Raise kl_budget."], settings.force)
    return dataclasses.replace(choice.at(amount), whole_delta_fits=False)
