"""`frism search`: tries merges on a validation split, scores the winner once on a test split, and writes it."""

import dataclasses
import functools
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from conversion import hosts, storage
from conversion.errors import InputError, suggestion
from conversion.files import write_json
from conversion.output import Output
from conversion.record import REPORT_FILE
from conversion.source import locate
from frism_jax import progress, stats
from frism_jax.cache import Cache
from frism_jax.data.example import check_images
from frism_jax.data.readers import read_examples
from frism_jax.evaluate import metrics, saving
from frism_jax.evaluate.splits import image_groups
from frism_jax.jobs.candidates import Candidate
from frism_jax.jobs.eval import examples_of, input_files, warn_of_cuts
from frism_jax.jobs.merge import export_and_report
from frism_jax.jobs.merge.inputs import open_inputs
from frism_jax.jobs.merge.settings import idle_keys, resolve_recipe, trains
from frism_jax.jobs.search.benchmarks import SUITES, Split, all_benchmarks, image_keys, read_splits
from frism_jax.jobs.search.space import Arm, Keys, explore, read_space
from frism_jax.jobs.search.trials import SplitPredictions, Trial, TrialRunner, best, on_front, summarised
from frism_jax.merging.refusal import refuse
from frism_jax.recipes import EvalRecipe, MergeRecipe, SearchRecipe, make_recipe, read_recipe
from frism_jax.report.search import search_page

SEARCH_VERSION = 1
SEARCH_FILE = "frism/search.json"
PREDICTIONS_FILE = "frism/test-predictions.jsonl"
DISAGREEMENT = 0.2
"""The share of questions on which two merges are taken to differ, to say beforehand what can be detected."""


def search(
    recipe: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Writes the winning merge and a report to `out`, and returns what `frism search --json` prints.

    `keys` override the recipe's; docs/search.md lists them.
    """
    began, values = time.monotonic(), read_recipe(recipe) | keys
    with progress.kept_warnings() as warnings:
        own_keys = [key.name for key in dataclasses.fields(SearchRecipe)]
        own = {key: values.pop(key) for key in own_keys if key in values}
        settings, space = make_recipe(SearchRecipe, own), values.pop("space", None)
        suites = {suite: values.pop(suite, None) for suite in SUITES}
        merge_recipe = values.pop("merge", None)
        common = read_recipe(merge_recipe) | values
        known = [*own_keys, *SUITES, "space", "merge", *(key.name for key in dataclasses.fields(MergeRecipe))]
        if unknown := [key for key in common if key not in known]:
            raise InputError(f"Unknown recipe key '{unknown[0]}'. {suggestion(unknown[0], known)}")
        shared = make_recipe(MergeRecipe, common)
        arms = read_space(space, settings.trials, shared.method)
        recipes = [recipe for arm in arms for recipe in _recipes(arm, common)]

        cache = Cache(cache_dir)
        named = [storage.as_path(name) for name in (recipe, merge_recipe, settings.drift) if name]
        output = Output(out, [path for path in named if path.exists()], overwrite, together=True)
        cache.check_shared()
        validation, test = read_splits(suites, settings.validation_share, shared.seed, shared.force)
        papers = all_benchmarks(validation, test)
        output.protect([cache.root, *input_files(papers)])
        unlabelled = read_examples(settings.drift, shared.examples)[: shared.examples] if settings.drift else []
        check_images(unlabelled)
        candidate = _candidate(recipes, settings, papers)
        if len({(recipe.donor, recipe.base) for recipe in recipes}) == 1:
            open_inputs(recipes[0], output)  # A fault of the models is one of every candidate, so it is refused now.
        splits = {"validation": _sizes(validation), "test": _sizes(test)}
        _announce(splits, settings)

        with output.writing():
            examiner = candidate.examiner(cache)
            for paper in papers:  # A prompt that is too long is refused before the first trial.
                examiner.prompts(paper)
            bench = TrialRunner(examiner, common, output, image_keys(test))
            vlm, trials = _explore(bench, arms, validation, settings, shared.seed)
            floor = vlm.accuracy("perception") - settings.max_perception_loss
            winner = best(trials, floor)
            _judge(winner, vlm, floor, shared.force)
            for suite in SUITES:
                warn_of_cuts(winner.scores[suite], f"of the winner's {suite} replies", "the benchmark's max_new_tokens")

            # The choice is made. Only from here on is the test split asked.
            finalists = [best([t for t in trials if t.arm == arm.name], floor) for arm in arms if settings.test_each]
            sat = {t.arm: bench.sit(t.keys, test, f"Test, {t.arm}") for t in finalists or [winner]}
            plain = bench.sit(None, test, "Test, the VLM")
            merge = export_and_report(bench.made(winner.keys), output, warnings, began, was_scored=True)
            result: dict[str, Any] = {key: merge[key] for key in (*output.locations, "seconds")} | {
                "splits": splits,
                "floor": floor,
                "winner": dataclasses.asdict(winner) | {"meets_floor": winner.merit(floor) >= 0},
                "vlm": {"validation": vlm.scores, "test": summarised(plain)},
                "trials": [dataclasses.asdict(t) | {"on_front": on_front(t, [vlm, *trials])} for t in trials],
                "test": {t.arm: _tested(t, sat[t.arm], plain, sat[winner.arm]) for t in finalists or [winner]},
                "merge": {key: value for key, value in merge.items() if key != "warnings"},
                "warnings": list(dict.fromkeys(warnings)),
            }
            for tested in result["test"].values() if unlabelled else ():
                tested["kl"] = dataclasses.asdict(bench.drift(tested["keys"], unlabelled))
            if hosts.is_leader():
                _write(output, result, {"vlm": plain} | sat)
    return result


def _recipes(arm: Arm, common: Keys) -> list[MergeRecipe]:
    recipes = [resolve_recipe(None, common | tried, (), quiet=True) for tried in arm.grid()]
    varied = {key for key in arm.options if len({repr(tried[key]) for tried in arm.grid()}) > 1}
    if idle := sorted(varied.intersection(*map(idle_keys, recipes))):
        progress.warn(f"{', '.join(idle)} has no effect on {arm.name}, so its trials repeat. Take it out of space.")
    if "scale" in varied and any(recipe.kl_budget for recipe in recipes):
        progress.warn(f"Under kl_budget, scale is only a ceiling for {arm.name}. To try scales, set kl_budget: null.")
    return recipes


def _candidate(recipes: Sequence[MergeRecipe], settings: SearchRecipe, papers: Any) -> Candidate:
    first = recipes[0]
    names = {field.name for field in dataclasses.fields(EvalRecipe)}
    options = {name: getattr(own, name) for own in (first, settings) for name in names if hasattr(own, name)}
    batches = [(own.batch_size, own.accumulate) for own in recipes if trains(own)]
    donors = dict.fromkeys(donor for own in recipes for donor in own.donor)
    return Candidate(
        locate(first.vlm or ""), EvalRecipe(**options), examples_of(papers), donors, *min(batches, default=())
    )


def _sizes(split: Split) -> dict[str, dict[str, Any]]:
    found = {}
    for suite, papers in split.items():
        questions = [question for paper in papers for question in paper.questions]
        count, images = len({question.unit for question in questions}), len(image_groups(questions))
        found[suite] = {"n": count, "clusters": images, "detectable": stats.detectable(images, DISAGREEMENT)}
    return found


def _announce(splits: Mapping[str, Any], settings: SearchRecipe) -> None:
    for name, suites in splits.items():
        parts = (f"{100 * s['detectable']:.1f} points of {suite} ({s['n']} questions)" for suite, s in suites.items())
        progress.log.info("The %s split can detect about %s.", name, " and ".join(parts))
    if splits["validation"]["perception"]["n"] * settings.max_perception_loss < 1 and settings.max_perception_loss:
        progress.warn("max_perception_loss is less than one validation question, so no loss at all is allowed.")


def _explore(
    bench: TrialRunner, arms: Sequence[Arm], validation: Split, settings: SearchRecipe, seed: int
) -> tuple[Trial, list[Trial]]:
    vlm, trials = Trial("", {}, summarised(bench.sit(None, validation, "The VLM"))), list[Trial]()
    _tell(vlm)

    def merit(arm: Arm, keys: Keys) -> float:
        progress.log.info("Trial %d: %s.", len(trials) + 1, ", ".join(f"{k}={v}" for k, v in keys.items()) or arm.name)
        trials.append(Trial(arm.name, keys, summarised(bench.sit(keys, validation, f"Trial {len(trials) + 1}"))))
        _tell(trials[-1])
        return trials[-1].merit(vlm.accuracy("perception") - settings.max_perception_loss)

    for arm in arms:
        explore(arm, settings.trials, seed, functools.partial(merit, arm))
    return vlm, trials


def _tell(trial: Trial) -> None:
    progress.log.info("Reasoning %.1f%%, perception %.1f%%.", *(100 * trial.accuracy(suite) for suite in SUITES))


def _judge(winner: Trial, vlm: Trial, floor: float, force: bool) -> None:
    if winner.merit(floor) < 0:
        fault = (
            f"No candidate keeps perception above the floor of {floor:.1%}; the nearest has "
            f"{winner.accuracy('perception'):.1%}. Try smaller scales, or raise max_perception_loss."
        )
        refuse([fault], force)
    elif winner.accuracy("reasoning") <= vlm.accuracy("reasoning"):
        progress.warn("No candidate within the floor reasons better than the VLM on validation.")


def _tested(trial: Trial, sat: SplitPredictions, plain: SplitPredictions, winner: SplitPredictions) -> dict[str, Any]:
    against = {"against_vlm": plain} | ({} if sat is winner else {"against_winner": winner})
    differences = {name: {s: metrics.difference(sat[s], other[s]) for s in SUITES} for name, other in against.items()}
    return {"keys": trial.keys, "scores": summarised(sat)} | differences


def _write(output: Output, result: Mapping[str, Any], sat: Mapping[str, SplitPredictions]) -> None:
    """The test questions and their answers go in the private folder alone."""
    for folder, shown in ((output.private_partial, result), (output.partial, output.redact(result))):
        storage.copy_file(folder / REPORT_FILE, folder / "frism/merge-report.html")
        (folder / REPORT_FILE).write_text(search_page(shown), encoding="utf-8")
        write_json(folder / SEARCH_FILE, {"format_version": SEARCH_VERSION, **shown})
    parts = {f"{name}/{suite}": found for name, suites in sat.items() for suite, found in suites.items()}
    saving.write_predictions(output.private_partial / PREDICTIONS_FILE, parts)
