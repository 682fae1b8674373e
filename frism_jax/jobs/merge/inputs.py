"""Opens and checks everything that a merge reads, cheapest check first, before anything is written."""

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conversion import disk_space, hosts, storage
from conversion.adapter import adapter_base, adapter_config
from conversion.errors import InputError
from conversion.folding import AdaptedCheckpoint
from conversion.output import Output
from conversion.private import full_record
from conversion.reader import Checkpoint
from conversion.source import Source, locate
from frism_jax import progress
from frism_jax.cache import digest
from frism_jax.jobs.merge.settings import on_weights, runs_model, trains
from frism_jax.merging.alignment import Alignment
from frism_jax.merging.config_checks import (
    check_configs,
    has_vision_tower,
    note_rope,
    nothing_to_inject,
    reported_clashes,
)
from frism_jax.merging.costs import basis_bytes
from frism_jax.merging.export import stored_bytes
from frism_jax.merging.lineage import lineage_faults
from frism_jax.merging.refusal import refuse
from frism_jax.merging.streaming import job_bytes
from frism_jax.merging.survey import check_deltas, fingerprint_deltas
from frism_jax.methods.plain import PLAIN
from frism_jax.recipes import MergeRecipe
from frism_jax.recipes.schedules import as_rules

if TYPE_CHECKING:  # These import Flax and transformers, which a merge that runs no model does without.
    from frism_jax.jobs.merge.examples import Examples
    from frism_jax.methods.frism.gates import Gates
    from frism_jax.models.placement import Placement
    from frism_jax.processing.chat import Chat

_SPECTRAL = ("frism", "ip_merging", "spectral_band")
_ROUTED = re.compile(r"expert|router|\.gate\.")


@dataclasses.dataclass(frozen=True)
class MergeInputs:
    alignment: Alignment
    pinned: MergeRecipe
    """The recipe with Hub commits and absolute paths, so that it finds the same inputs again."""
    delta: str
    """A digest of the deltas. It is empty for a merge that reads its inputs only as it writes."""
    saved_gates: "Gates | None"
    trained: frozenset[str]
    """The keys of the examples that the gates are, or were, trained on."""
    examples: "Examples | None"
    """None where nothing is trained or measured, and so no model is run."""
    chat: "Chat | None"
    donor_chats: "list[Chat]"
    placement: "Placement | None"
    parents: list[tuple[str, Source]]
    """Each model, under its role."""

    def output_bytes(self) -> int:
        settings = self.pinned
        model = 0 if settings.adapter_rank else stored_bytes(self.alignment.vlm.checkpoint, settings.out_dtype)
        return model + self.gates_bytes()

    def gates_bytes(self) -> int:
        """Returns the size of the gates file, which is not sharded."""
        if self.saved_gates:
            sides, values = self.saved_gates.sides, self.saved_gates.values
            return 4 * sum(sides[key] * len(values[key]) for key in sides)
        return basis_bytes(self.alignment, self.pinned.rank) if trains(self.pinned) else 0

    def fingerprints(self) -> dict[str, Any]:
        return {
            "vlm": self.alignment.vlm.checkpoint.fingerprint if self.delta else None,
            "delta": self.delta or None,
            "trained_on": sorted(self.trained),
            "data": self.examples.fingerprint() if self.examples else None,
        }


@dataclasses.dataclass(frozen=True)
class _Sources:
    vlm: Source
    pairs: list[tuple[Source, Source]]
    vlm_base: Source | None

    def by_role(self) -> list[tuple[str, Source]]:
        pairs = [named for pair in self.pairs for named in zip(("donor", "base"), pair, strict=True)]
        return [("vlm", self.vlm), *pairs, *([("vlm_base", self.vlm_base)] if self.vlm_base else [])]

    def all(self) -> list[Source]:
        return [source for _, source in self.by_role()]


def _locate(settings: MergeRecipe) -> _Sources:
    found: dict[tuple[str, bool], Source] = {}

    def once(name: str, adapters: bool = False) -> Source:
        if (name, adapters) not in found:
            found[name, adapters] = locate(name, adapters)
        return found[name, adapters]

    def default_base(donor: Source) -> str:
        if donor.is_adapter:
            return adapter_base(donor)
        if on_weights(settings):
            return settings.vlm or ""
        raise InputError(f"No base is named for {donor.name}. Pass the model that it was fine-tuned from as --base.")

    vlm, donors = once(settings.vlm or ""), [once(name, adapters=True) for name in settings.donor]
    bases = [once(name) for name in settings.base or map(default_base, donors)]
    return _Sources(vlm, list(zip(donors, bases, strict=True)), once(settings.vlm_base) if settings.vlm_base else None)


def _check_sources(sources: _Sources, settings: MergeRecipe, needs_deltas: bool) -> None:
    vlm, others = sources.vlm, sources.all()[1:]
    check_configs(vlm, [source for source in others if not source.is_adapter])
    for donor, base in sources.pairs:
        if donor.is_adapter:
            adapter_config(donor)
        elif needs_deltas and donor.folder == base.folder and not (on_weights(settings) and len(sources.pairs) > 1):
            raise nothing_to_inject(donor.name, base.name)
        note_rope(vlm, base if donor.is_adapter else donor)
    is_llm_merge = any(source.folder == vlm.folder for source in others)
    if is_llm_merge or has_vision_tower(vlm):
        return
    whole_models = [base if donor.is_adapter else donor for donor, base in sources.pairs]
    faults = [
        f"{vlm.name} has no vision tower and {source.name} has one, so --vlm and --donor seem to be swapped, and "
        "the output would not read images. Swap them."
        for source in whole_models
        if has_vision_tower(source)
    ]
    refuse(faults, settings.force)
    if not faults:
        progress.warn(f"{vlm.name} seems to have no vision tower, so the output will be a language model.")


def _align(sources: _Sources, settings: MergeRecipe, needs_deltas: bool) -> Alignment:
    opened: dict[Path, Checkpoint] = {}

    def weights(source: Source) -> Checkpoint:
        if source.folder not in opened:
            opened[source.folder] = Checkpoint(source)
        return opened[source.folder]

    vlm = weights(sources.vlm)
    pairs = [
        (
            AdaptedCheckpoint(donor, weights(base)) if donor.is_adapter else weights(donor),
            vlm if on_weights(settings) else weights(base),
        )
        for donor, base in sources.pairs
    ]
    vlm_base = weights(sources.vlm_base) if sources.vlm_base else None
    needs_matrices = settings.method in _SPECTRAL or bool(settings.adapter_rank)
    alignment = Alignment(vlm, pairs, vlm_base, settings.modules, settings.layers, skip_convolutions=needs_matrices)
    _check_selection(alignment, settings)
    if not any(slot.has_token_rows for slot in alignment.slots):  # Otherwise the alignment has compared them.
        for donor, _ in pairs:
            with contextlib.suppress(InputError):  # This merge needs no tokenizer of the donor's.
                reported_clashes(vlm, donor)
    if needs_deltas and not on_weights(settings):
        check_deltas(alignment)
    if needs_deltas:
        refuse(lineage_faults(alignment, has_bases=not on_weights(settings)), settings.force)
    return alignment


def _check_selection(alignment: Alignment, settings: MergeRecipe) -> None:
    if settings.depth not in (None, alignment.vlm.depth):
        raise InputError(
            f"The recipe is for {settings.depth} layers (its depth, or the layer_range of its slices), but the models "
            f"have {alignment.vlm.depth}. Layers cannot be cut out or stacked."
        )
    schedules = [settings.scale, *settings.weight, *settings.density, *settings.gamma, *settings.epsilon]
    filters = {rule["filter"] for schedule in schedules for rule in as_rules(schedule)} - {"*"}
    if idle := sorted(text for text in filters if not any(text in name for name in alignment.targets)):
        progress.warn(f"These filters match no merged tensor's name: {', '.join(idle)}.")
    for name, slot in alignment.targets.items():
        alignment.value("scale", settings.scale, slot)
        alignment.by_donor("weight", settings.weight, slot)
        is_matrix = slot.kind == "projections" and len(alignment.vlm.spec(slot).shape) == 2
        fix = "Pass --set modules=projections."
        if slot.kind == "projections":
            holder = next((part for part in name.split(".") if part in ("experts", "router")), slot.module)
            fix = f"Leave it out with --set modules={','.join(settings.modules)},-{holder}."
        if settings.method in _SPECTRAL and not is_matrix:
            raise InputError(f"{settings.method} merges only the blocks' matrices, not {name}. {fix}")
        if settings.method == "frank" and slot.layer is None:
            raise InputError(f"frank merges only tensors inside the blocks, not {name}. {fix}")
        if settings.adapter_rank and not (is_matrix and name.endswith(".weight") and not _ROUTED.search(name)):
            raise InputError(f"An adapter holds only the blocks' linear layers, not {name}. {fix}")


def _check_memory(alignment: Alignment, settings: MergeRecipe, placement: "Placement | None", is_loaded: bool) -> None:
    is_whole = settings.method in (*_SPECTRAL, "custom") or bool(settings.adapter_rank)
    disk_space.check_memory(job_bytes(alignment, is_whole), "Merging the largest tensor", "Use a host with more.")
    if placement:
        from frism_jax.jobs.merge.examples import check_fit

        check_fit(alignment, settings, placement, is_loaded)


def open_inputs(
    settings: MergeRecipe, output: Output, needs_deltas: bool = True, is_loaded: bool = False
) -> MergeInputs:
    """Without `needs_deltas`, a donor may equal its base. `is_loaded` says that the VLM is on the devices already."""
    named = {"data": settings.data, "donor_prompts": settings.donor_prompts, "gates": settings.gates}
    paths = {key: path for key, name in named.items() if name and (path := storage.as_path(name)).exists()}
    output.protect(paths.values())
    sources = hosts.run_on_all(lambda: _locate(settings))
    output.protect(source.home for source in sources.all())
    hosts.run_on_all(lambda: _check_sources(sources, settings, needs_deltas))

    earlier = full_record(paths["gates"])["inputs"] if settings.gates else {}
    trained = frozenset(earlier.get("trained_on", ()))
    examples = chat = placement = None
    donor_chats = []
    if runs_model(settings):
        from frism_jax.jobs.merge.examples import checked_chat, gather_examples, placed

        if settings.gates and "trained_on" not in earlier:
            progress.warn(
                f"The private folder of {settings.gates} is not at hand, so the images that its gates were trained on "
                "are not known. If they are in this data, the held-out KL is too low."
            )
        placement = placed(sources.vlm, settings, trains(settings))
        examples = gather_examples(settings, trains(settings), trained)
        trained |= {key for example in examples.splits.train for key in example.keys}
        output.protect(examples.files())
        chat = checked_chat(sources.vlm, examples.all(), needs_vision=True)
        if examples.donor:
            speakers = [
                dataclasses.replace(base, adapter=donor) if donor.is_adapter else donor for donor, base in sources.pairs
            ]
            donor_chats = [checked_chat(source, examples.donor, needs_vision=False) for source in speakers]

    alignment = hosts.run_on_all(lambda: _align(sources, settings, needs_deltas))
    hosts.run_on_all(lambda: _check_memory(alignment, settings, placement, is_loaded))
    is_quick = settings.method in (*PLAIN, "custom") and not examples and not settings.adapter_rank
    delta = "" if is_quick else fingerprint_deltas(alignment)
    saved_gates = None
    if settings.gates:
        from frism_jax.methods.frism.gates import read_gates

        saved_gates = read_gates(paths["gates"], alignment, delta)
        if earlier["vlm"] != alignment.vlm.checkpoint.fingerprint:
            progress.warn(
                f"The gates were trained for another VLM, or another copy, than {sources.vlm.name}. "
                "Pass --data to measure."
            )
    donor, base = zip(*((donor.pinned, base.pinned) for donor, base in sources.pairs), strict=True)
    places: dict[str, Any] = {key: str(path.resolve()) for key, path in paths.items()}
    places |= {"vlm": sources.vlm.pinned, "vlm_base": sources.vlm_base and sources.vlm_base.pinned}
    pinned = dataclasses.replace(settings, donor=donor, base=base, **places)
    inputs = MergeInputs(
        alignment, pinned, delta, saved_gates, trained, examples, chat, donor_chats, placement, sources.by_role()
    )
    if hosts.count() > 1:
        hosts.check_same(**dataclasses.asdict(pinned), inputs=digest(inputs.fingerprints()))
    return inputs
