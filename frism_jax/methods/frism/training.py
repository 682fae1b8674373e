"""Trains FRISM's gates on the one training loop."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from conversion import stacks
from conversion.output import LOGS
from frism_jax import progress
from frism_jax.cache import Cache, digest
from frism_jax.jobs.merge.calibration import Calibration
from frism_jax.jobs.merge.inputs import MergeInputs
from frism_jax.jobs.merge.user_hooks import UserHooks
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.deltas import in_projections, projections
from frism_jax.merging.exact import exact_jit
from frism_jax.merging.spectra import Basis, project
from frism_jax.methods.frism import objective
from frism_jax.methods.frism.donor_answers import donor_rows
from frism_jax.methods.frism.gates import Delta, Gates
from frism_jax.parallel.sharding import shardings, to_host
from frism_jax.recipes import MergeRecipe
from frism_jax.recipes.schedules import Schedule
from frism_jax.training.batches import split_into_microbatches, training_batches
from frism_jax.training.loop import train
from frism_jax.training.state import History

DEFAULT_ALPHA = 1.0
_RUN_KEYS = ("weight", "gating", "alpha", "beta", "kl_budget", "steps", "batch_size", "learning_rate", "seed")


def learn_gates(
    gates: Gates,
    scale: Schedule,
    inputs: MergeInputs,
    settings: MergeRecipe,
    calibration: Calibration,
    customs: UserHooks,
    cache: Cache,
    work: Path,
) -> tuple[Gates, History, int]:
    """Trained gates on the basis of `gates`, each step's metrics, and the number of trained parameters."""
    vlm, alignment = calibration.vlm, inputs.alignment

    def factor(delta: Delta) -> np.ndarray:
        slot, donor = delta
        weight = alignment.by_donor("weight", settings.weight, slot)[donor]
        return np.array([alignment.value("scale", scale, slot) * weight], np.float32)

    sets = [part for part in (calibration.train.items, donor_rows(inputs, settings, calibration, cache)) if part]
    order = _stack_order(alignment)
    like = objective.frozen_shapes(vlm.params, {name: len(deltas) for name, deltas in order.items()}, settings.rank)
    placed = shardings(like, vlm.mesh)

    def rows_of(delta: Delta) -> tuple[Basis, np.ndarray]:
        return project_compiled(alignment.delta(*delta).T, gates.vectors(delta)), factor(delta)

    made = {
        name: _stacked(order[name], rows_of, *(tuple(projections(part)[name] for part in t) for t in (like, placed)))
        for name in progress.track(list(order), "Placing the basis")
    }
    basis, scales = (in_projections({name: pair[side] for name, pair in made.items()}) for side in (0, 1))
    gate = customs.gate or objective.GATINGS[settings.gating]
    params = objective.init_gates(gate, basis)
    history: History = []
    if settings.steps:
        rows = [(item.prompt.key, item.answer) for part in sets for item in part]
        keys = [getattr(settings, key) for key in _RUN_KEYS]
        answer_tokens = sum(len(item.answer) for item in sets[0]) / len(sets[0])
        weights = vlm.fingerprint, gates.delta, gates.checksum()
        run = digest(keys, scale, rows, weights, customs.fingerprint())
        if any(state.name != f"state-{run}" for state in work.glob("state-*")):
            progress.log.info("An interrupted run with other settings or inputs was found; it is not resumed.")
        params, history = train(
            objective.make_objective(vlm.decoder, gate, customs.loss or built_in_loss(settings, answer_tokens)),
            params,
            (vlm.params["decoder"], basis, scales),
            training_batches(vlm, sets, settings.batch_size, settings.seed, settings.accumulate),
            optimizer=objective.make_optimizer(settings.learning_rate),
            steps=settings.steps,
            mesh=vlm.mesh,
            state_folder=work / f"state-{run}",
            label="Training gates",
            split=split_into_microbatches(settings.accumulate),
            log_folder=work / LOGS,
            profile=settings.profile,
        )
    stacked = to_host(projections(objective.gate_values(gate, params, basis)))
    openness = {delta: z for name in order for delta, z in zip(order[name], stacked[name], strict=True) if delta}
    count = sum(
        leaf[0].size * sum(map(bool, order[name])) if leaf.shape[:1] == (len(order[name]),) else leaf.size
        for name, own in projections(to_host(params)).items()
        for leaf in jax.tree.leaves(own)
    )
    return dataclasses.replace(gates, openness=openness), history, count


def built_in_loss(settings: MergeRecipe, answer_tokens: float) -> objective.Loss:
    """`answer_tokens` is the mean length of the VLM's answers."""
    if settings.kl_budget and settings.alpha is None:
        batch_tokens = settings.batch_size // settings.accumulate * answer_tokens
        return objective.budget_loss(settings.kl_budget, settings.beta, batch_tokens)
    return objective.weighted_loss(DEFAULT_ALPHA if settings.alpha is None else settings.alpha, settings.beta)


def _stack_order(alignment: Alignment) -> dict[str, list[Delta | None]]:
    """For each merged projection, its deltas by layer and then by donor. None is a layer that is not selected."""
    slots = {(slot.module, slot.layer): slot for slot in alignment.slots}
    return {
        module: [
            (slots[module, layer], donor) if (module, layer) in slots else None
            for layer in range(alignment.vlm.depth)
            for donor in range(len(alignment.pairs))
        ]
        for module in dict.fromkeys(slot.module for slot in alignment.slots)
    }


def _stacked(deltas: list[Delta | None], make: Callable[[Delta], Any], like: Any, placed: Any) -> Any:
    """`make` of each delta, stacked, with zeros for the layers that are not selected."""
    return stacks.stack(lambda row: make(delta) if (delta := deltas[row]) else None, like, placed)


project_compiled = exact_jit(project)
