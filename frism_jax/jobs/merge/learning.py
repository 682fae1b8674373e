"""Trains FRISM's gates on the one training loop."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from conversion.errors import InputError
from conversion.names import Tree
from frism_jax import progress
from frism_jax.cache import Cache, digest
from frism_jax.data.batching import Answered
from frism_jax.jobs.merge.calibration import Calibration
from frism_jax.jobs.merge.inputs import Inputs
from frism_jax.merging.alignment import Alignment, Slot
from frism_jax.merging.deltas import in_projections, projections
from frism_jax.merging.gates import Gates
from frism_jax.merging.spectra import project
from frism_jax.methods import frism
from frism_jax.models.decoder import PROJECTIONS
from frism_jax.models.loading import load_model
from frism_jax.models.prompts import encode_prompts
from frism_jax.parallel.sharding import shard
from frism_jax.recipes import MergeRecipe
from frism_jax.training.batches import training_batches
from frism_jax.training.loop import train
from frism_jax.training.state import History
from frism_jax.training.teacher import own_answers

DEFAULT_ALPHA = 1.0
_RUN_KEYS = ("gating", "alpha", "beta", "kl_budget", "steps", "batch_size", "learning_rate", "seed")


@dataclasses.dataclass(frozen=True)
class Customs:
    """A user's own pieces of the method."""

    gate: frism.Gate | None
    loss: frism.Loss | None

    def __post_init__(self) -> None:
        if self.gate is not None and not isinstance(self.gate, frism.Gate):
            raise InputError("gate must be a frism_jax.Gate. Wrap your function: Gate(lambda logits, values: ...).")
        if self.loss is not None and not callable(self.loss):
            raise InputError("loss must be a function from frism_jax.Terms to a scalar.")

    def names(self) -> list[str]:
        return [name for name in ("gate", "loss") if getattr(self, name)]

    def fingerprint(self) -> str | None:
        """Covers the functions' code and what they close over, so that an edited one does not resume."""
        if not self.names():
            return None
        from datasets.fingerprint import Hasher

        return Hasher.hash([*(self.gate or ()), self.loss])


def learn_gates(
    gates: Gates,
    scale: float,
    inputs: Inputs,
    settings: MergeRecipe,
    calibration: Calibration,
    customs: Customs,
    cache: Cache,
    work: Path,
) -> tuple[Gates, History, int]:
    """Trained gates on the basis of `gates`, each step's metrics, and the number of trained parameters."""
    vlm = calibration.vlm
    sets = [part for part in (calibration.train.items, _donor_rows(inputs, settings, calibration, cache)) if part]
    basis = _stacked_basis(inputs.alignment, gates, vlm.mesh)
    gate = customs.gate or frism.GATINGS[settings.gating]
    params = frism.init_gates(gate, basis)
    history: History = []
    if settings.steps:
        rows = [(item.prompt.key, item.answer) for part in sets for item in part]
        keys = [getattr(settings, key) for key in _RUN_KEYS]
        weights = vlm.checkpoint.fingerprint, gates.delta, gates.checksum()
        run = digest(keys, scale, rows, weights, customs.fingerprint())
        if any(state.name != f"state-{run}" for state in work.glob("state-*")):
            progress.log.info("An interrupted run with other settings or inputs was found; it is not resumed.")
        params, history = train(
            frism.make_objective(vlm.decoder, gate, customs.loss or _loss(settings, sets[0])),
            params,
            (vlm.params["decoder"], basis, jnp.float32(scale)),
            training_batches(vlm, sets, settings.batch_size, settings.seed),
            optimizer=frism.make_optimizer(settings.learning_rate),
            steps=settings.steps,
            mesh=vlm.mesh,
            state_folder=work / f"state-{run}",
            label="Training gates",
        )
    stacked = jax.device_get(projections(frism.gate_values(gate, params, basis)))
    openness = {slot: stacked[slot.module][slot.layer] for slot in inputs.alignment.slots}
    return dataclasses.replace(gates, openness=openness), history, sum(map(np.size, jax.tree.leaves(params)))


def _loss(settings: MergeRecipe, items: Sequence[Answered]) -> frism.Loss:
    if settings.kl_budget and settings.alpha is None:
        batch_tokens = settings.batch_size * sum(len(item.answer) for item in items) / len(items)
        return frism.budget_loss(settings.kl_budget, settings.beta, batch_tokens)
    return frism.weighted_loss(DEFAULT_ALPHA if settings.alpha is None else settings.alpha, settings.beta)


def _stacked_basis(alignment: Alignment, gates: Gates, mesh: Mesh) -> Tree:
    stacks = {}
    for module in PROJECTIONS:
        slots = [Slot(layer, module) for layer in range(alignment.vlm.depth)]
        layers = [jax.device_get(_project(alignment.delta(slot).T, gates.vectors(slot))) for slot in slots]
        stack = jax.tree.map(lambda *parts: np.stack(parts), *layers)
        stacks[module] = shard({"kernel": stack}, mesh)["kernel"]
    return in_projections(stacks)


_project = jax.jit(project)


def _donor_rows(inputs: Inputs, settings: MergeRecipe, calibration: Calibration, cache: Cache) -> list[Answered]:
    """The donor's own answers, in the VLM's template.

    Each prompt follows an unrelated calibration image. Without one, the gates can learn to reason only
    when there is no image.
    """
    if not inputs.examples or not (donor_chat := inputs.donor_chat):
        return []
    examples, chat = inputs.examples.donor, calibration.chat
    donor = load_model(inputs.alignment.pairs[0][0].checkpoint, calibration.vlm.mesh)
    asked = encode_prompts(donor, donor_chat, examples, settings, cache)
    answers = own_answers(
        donor, asked, settings.donor_max_new_tokens, donor_chat.stop_tokens, cache, "The donor's answers"
    )
    finished = [answer[-1] in donor_chat.stop_tokens for answer in answers]
    if sum(finished) < len(finished) / 2:
        progress.warn(f"Only {sum(finished)} of the donor's {len(finished)} answers ended. Raise donor_max_new_tokens.")

    pictures = itertools.cycle([example.images[:1] for example in calibration.train.examples if example.images] or [()])
    pictured = [dataclasses.replace(example, images=next(pictures)) for example in examples]
    prompts = encode_prompts(calibration.vlm, chat, pictured, settings, cache)
    rows = [
        Answered(prompt, chat.answer_ids(example.question, donor_chat.decode(answer).strip(), ended))
        for example, prompt, answer, ended in zip(examples, prompts, answers, finished, strict=True)
    ]
    return [row for row in rows if row.answer]
