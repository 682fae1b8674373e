"""The merges that are compared. Each is built when it is first needed, and what was fitted for it is cached."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import optax

from benchmarks.published.study import KL_BUDGET, Pair
from frism_jax.cache import digest
from frism_jax.jobs.demo.scoring import MergedModel
from frism_jax.merging.deltas import projections
from frism_jax.methods.base import BudgetSearch, FittedMerge, MergeContext
from frism_jax.methods.frism.fitting import ungated_merge
from frism_jax.methods.frism.gated_merge import GatedMerge, gated_merge
from frism_jax.methods.frism.gates import PerDirection
from frism_jax.methods.frism.method import Frism
from frism_jax.models.model import Model


class Figures(NamedTuple):
    """What is known of a merge without asking it any question."""

    scale: float
    kl: float
    """The KL per token on the validation split of the calibration data, to which a budget is fitted."""
    energy: float
    """The squared norm of the change, after rounding, over that of the donor's delta."""


@dataclasses.dataclass(frozen=True, eq=False)
class Merge:
    """A row of a table."""

    name: str
    pair: Pair
    scale: float
    model: MergedModel

    @functools.cached_property
    def figures(self) -> Figures:
        """The merge's figures. Its model is built only if they are not in the cache."""
        context = self.pair.context
        entry = context.cache.entry("published-figures", self.model.fingerprint, context.fingerprints["data"])
        if not entry.exists():
            model = self.model.load()
            entry.write(figures=np.array([context.calibration.validation_kl(model), _energy(model, context)]))
        return Figures(self.scale, *entry.read("figures").tolist())


def _energy(model: Model, context: MergeContext) -> float:
    change = jax.tree.map(np.subtract, projections(model.params), projections(context.calibration.vlm.params))
    deltas = (context.alignment.delta(slot, 0) for slot in context.alignment.slots)
    return float(optax.tree.norm(change, squared=True) / sum(np.square(delta).sum() for delta in deltas))


def _key(context: MergeContext, *further: Any) -> str:
    """Returns a digest of the models, the data and every recipe key."""
    return digest(context.calibration.vlm.fingerprint, context.fingerprints, context.run_key, further)


def _as_merge(name: str, pair: Pair, key: str, fitted: FittedMerge) -> Merge:
    load: Callable[[], Model] = functools.cache(lambda: pair.context.merged_model(fitted))
    return Merge(name, pair, cast(float, fitted.scale), MergedModel(digest(key, fitted.scale), load))


def task_arithmetic(pair: Pair, scale: float | None = None) -> Merge:
    """Returns task arithmetic at `scale`, or by default at the scale that meets the KL budget."""
    method, context = pair.method(method="task_arithmetic", kl_budget=KL_BUDGET)
    fitted = method.fit(context)
    if scale is None:
        entry = context.cache.entry("published-scale", _key(context))
        if not entry.exists():
            entry.write(scale=context.within_budget(fitted).scale)
        scale = entry.read("scale").item()
    return _as_merge("Task arithmetic", pair, _key(context), dataclasses.replace(fitted, scale=scale))


def ip_merging(name: str, pair: Pair, largest_scale: float, **keys: Any) -> Callable[[float], Merge]:
    """Returns a function from a scale up to `largest_scale` to IP-Merging with these keys. All share the SVDs."""
    method, context = pair.method(method="ip_merging", scale=largest_scale, force=True, **keys)
    probe = pair.open_probe(method.fit(context))

    def at(scale: float) -> Merge:
        load = functools.cache(lambda: probe.model(scale / largest_scale))
        return Merge(name, pair, scale, MergedModel(_key(context, scale), load))

    return functools.cache(at)


class PaperFrism:
    """FRISM as published under the KL budget, with `ceiling` as the recipe's `scale`.

    The `seed` chooses the batches and the shuffle. The calibration examples are the same for all seeds.
    """

    def __init__(self, pair: Pair, ceiling: float, seed: int) -> None:
        self._pair = pair
        self._seed = seed
        self._suffix = f"ceiling {ceiling:g}, seed {seed}"
        method, self._context = pair.method(objective="paper", scale=ceiling, kl_budget=KL_BUDGET, seed=seed)
        self._method = cast(Frism, method)

    @functools.cached_property
    def _open(self) -> GatedMerge:
        return ungated_merge(self._method, self._context)

    def _with_gates(self, openness: PerDirection, scale: float) -> GatedMerge:
        gates = dataclasses.replace(self._open.gates, openness=openness)
        return dataclasses.replace(gated_merge(gates, self._context.alignment, self._context.options), scale=scale)

    def _within_budget(self, key: str, fit: Callable[[], FittedMerge]) -> GatedMerge:
        """Returns the result of `fit`, fitted to the budget. Its gates and its scale are cached."""
        entry = self._context.cache.entry("published-gates", key)
        if not entry.exists():
            fitted = cast(GatedMerge, self._context.within_budget(fit()))
            by_name = {delta.stored_name("gates"): gates for delta, gates in fitted.gates.openness.items()}
            entry.write(scale=fitted.scale, **by_name)
        stored = entry.read_all()
        openness = {delta: stored[delta.stored_name("gates")] for delta in self._open.gates.openness}
        return self._with_gates(openness, stored["scale"].item())

    @functools.cached_property
    def _trained(self) -> GatedMerge:
        return self._within_budget(_key(self._context), lambda: self._method.fit(self._context))

    def trained(self) -> Merge:
        """Returns what `frism merge` would write."""
        return _as_merge(f"FRISM, {self._suffix}", self._pair, _key(self._context), self._trained)

    def shuffled(self) -> Merge:
        """Returns the trained gates in a random order within each matrix, at the scale that meets the budget."""

        def shuffle() -> FittedMerge:
            rng = np.random.default_rng(self._seed)
            openness = {delta: rng.permutation(gates) for delta, gates in self._trained.gates.openness.items()}
            return dataclasses.replace(self._with_gates(openness, scale=1.0), budget_search=BudgetSearch())

        key = _key(self._context, "shuffled")
        return _as_merge(f"Shuffled gates, {self._suffix}", self._pair, key, self._within_budget(key, shuffle))
