"""Opens and checks everything that a merge reads, cheapest check first, before anything is written."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conversion.errors import InputError
from conversion.output import Output, read_record
from conversion.reader import Checkpoint
from conversion.source import Source, locate
from frism_jax import progress
from frism_jax.jobs.merge.examples import Examples, gather_examples
from frism_jax.merging.alignment import Alignment, check_pair
from frism_jax.merging.gates import Gates, load_gates
from frism_jax.merging.survey import Survey, survey
from frism_jax.models.chat import Chat
from frism_jax.models.loading import identify
from frism_jax.recipes import MergeRecipe, make_recipe, read_recipe

_INHERITED: tuple[str, ...] = ("vlm", "donor", "base", "out_dtype", "max_pixels", "min_pixels", "split_images")
_INHERITED += ("seed", "examples", "held_out", "describe", "max_new_tokens")
_TRAINING_ONLY = ("rank", "alpha", "beta", "gating", "donor_prompts", "steps", "batch_size", "learning_rate")


@dataclasses.dataclass(frozen=True)
class Inputs:
    alignment: Alignment
    survey: Survey
    saved_gates: Gates | None
    trained: frozenset[str]
    """The keys of the examples that the gates are, or were, trained on."""
    examples: Examples | None
    """None where nothing is trained or measured, and so no model is run."""
    chat: Chat | None
    donor_chat: Chat | None

    def pin(self, settings: MergeRecipe) -> MergeRecipe:
        """The recipe with Hub commits and absolute paths, so that it finds the same inputs again."""
        donor, base = zip(
            *([side.checkpoint.source.pinned for side in pair] for pair in self.alignment.pairs), strict=True
        )
        paths: dict[str, Any] = {key: str(path.resolve()) for key, path in _local_paths(settings).items()}
        vlm = self.alignment.vlm.checkpoint.source.pinned
        return dataclasses.replace(settings, vlm=vlm, donor=donor, base=base, **paths)

    def fingerprints(self) -> dict[str, Any]:
        return {
            "vlm": self.alignment.vlm.checkpoint.fingerprint,
            "delta": self.survey.fingerprint,
            "trained_on": sorted(self.trained),
            "data": self.examples.fingerprint() if self.examples else None,
        }


def _local_paths(settings: MergeRecipe) -> dict[str, Path]:
    named = {"data": settings.data, "donor_prompts": settings.donor_prompts, "gates": settings.gates}
    paths = {key: Path(name).expanduser() for key, name in named.items() if name}
    return {key: path for key, path in paths.items() if path.exists()}


def resolve_recipe(
    recipe: str | os.PathLike[str] | None, keys: Mapping[str, Any], customs: Sequence[str]
) -> MergeRecipe:
    values = {**read_recipe(recipe), **keys}
    settings = make_recipe(MergeRecipe, values)
    if settings.gates:
        settings = make_recipe(MergeRecipe, _inherited(settings) | values)
    for key in ("vlm", "donor", "base"):
        if not getattr(settings, key):
            raise InputError(f"No {key} is named. Pass --vlm, --donor and --base, or a recipe such as smolvlm-256m.")
    if len(settings.donor) != len(settings.base):
        raise InputError(
            f"{len(settings.donor)} donors and {len(settings.base)} bases are named. Give each donor its base."
        )
    if settings.method == "frism" and len(settings.donor) > 1:
        raise InputError("FRISM takes one donor. Merge them one after another, or use task_arithmetic.")
    if settings.method != "frism" and settings.gates:
        raise InputError(f"The method {settings.method} has no gates. Leave out --gates.")
    if not trains(settings):
        if customs:
            raise InputError(f"This merge trains nothing, so it cannot use a custom {' or '.join(customs)}.")
        if unused := [key for key in _TRAINING_ONLY if getattr(settings, key) != getattr(MergeRecipe, key)]:
            progress.warn(f"This merge trains nothing, so these keys have no effect: {', '.join(unused)}.")
    return settings


def _inherited(settings: MergeRecipe) -> dict[str, Any]:
    """What exporting saved gates takes from the merge that trained them."""
    folder = Path(settings.gates or "").expanduser()
    record = read_record(folder)
    if record.get("command") != "merge":
        raise InputError(f"{folder} is not the output of 'frism merge'. Name the folder of a FRISM merge.")
    scale = {} if settings.kl_budget else {"scale": record["result"]["scale"]}
    return {key: record["recipe"][key] for key in _INHERITED} | scale


def trains(settings: MergeRecipe) -> bool:
    return settings.method == "frism" and not settings.gates


def open_inputs(settings: MergeRecipe, output: Output) -> Inputs:
    paths = _local_paths(settings)
    output.protect(paths.values())
    names = dict.fromkeys([settings.vlm or "", *settings.donor, *settings.base])
    sources = {name: locate(name) for name in names}
    output.protect(source.folder for source in sources.values())
    vlm, donors = sources[settings.vlm or ""], [sources[name] for name in settings.donor]
    for donor, base in zip(settings.donor, settings.base, strict=True):
        check_pair(vlm, sources[donor], sources[base])

    if "vision_config" not in vlm.config and "visual" not in vlm.config:
        progress.warn(f"{vlm.name} seems to have no vision tower. Check that --vlm and --donor are not swapped.")

    earlier = read_record(paths["gates"])["inputs"] if settings.gates else {}
    trained = frozenset(earlier.get("trained_on", ()))
    examples = chat = donor_chat = None
    if trains(settings) or settings.data or settings.kl_budget:
        examples = gather_examples(settings, trains(settings), trained)
        trained |= {key for example in examples.splits.train for key in example.keys}
        output.protect(examples.files())
        chat = _vlm_chat(vlm, examples)
        if examples.donor:
            donor_chat = Chat(donors[0], identify(donors[0])[0].vision is not None)
            for example in examples.donor:
                donor_chat.check(example)

    weights = {name: Checkpoint(source) for name, source in sources.items()}
    pairs = [(weights[donor], weights[base]) for donor, base in zip(settings.donor, settings.base, strict=True)]
    alignment = Alignment(weights[settings.vlm or ""], pairs)
    surveyed = survey(alignment)
    saved_gates = None
    if settings.gates:
        saved_gates = load_gates(paths["gates"], alignment, surveyed.fingerprint)
        if earlier["vlm"] != alignment.vlm.checkpoint.fingerprint:
            progress.warn(
                f"The gates were trained for another VLM, or another copy, than {vlm.name}. Pass --data to measure."
            )
    return Inputs(alignment, surveyed, saved_gates, trained, examples, chat, donor_chat)


def _vlm_chat(vlm: Source, examples: Examples) -> Chat:
    if not identify(vlm)[0].vision:
        raise InputError(f"{vlm.name} is a language model. Pass the vision-language model as --vlm.")
    chat = Chat(vlm, sees_images=True)
    for example in examples.all():
        chat.check(example)
    return chat
