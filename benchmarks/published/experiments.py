"""The three experiments. `python -m benchmarks.published --help` gives their designs."""

import argparse

from benchmarks.published import merges, planting
from benchmarks.published.merges import Merge, PaperFrism
from benchmarks.published.scoring import Table, most_accurate
from benchmarks.published.study import Pair, Study

_IP_AS_PUBLISHED = {"ip_rank": 1024, "ip_max_ratio": None}
_IP_DEFAULT_SCALES = (8.0, 16.0)
_IP_PUBLISHED_SCALES = (0.1, 0.2)
_PLANTED_STRENGTH = 3.0
_PLAIN_BASELINE_SCALE = 0.17
"""Rounding to bfloat16 makes task arithmetic's KL jump across the budget at a scale of 1/6. It gets the higher side."""


def ip_merging(study: Study, table: Table, _arguments: argparse.Namespace) -> None:
    """Scores IP-Merging's perception at its defaults and as published, and its skill at the best scale of either."""
    pair = study.plain_pair
    default_at = merges.ip_merging("IP-Merging", pair, max(_IP_DEFAULT_SCALES))
    published_at = merges.ip_merging("IP-Merging as published", pair, 1.0, **_IP_AS_PUBLISHED)
    for merge in (default_at(1.0), published_at(1.0)):
        table.add(merge, ["perception"])
        table.compare("perception", merge, None)
    best = most_accurate(study, [*map(default_at, _IP_DEFAULT_SCALES), *map(published_at, _IP_PUBLISHED_SCALES)])
    table.add(best, ["problems"])
    table.compare("problems", best, None)


def _search_ceilings(study: Study, pair: Pair, arguments: argparse.Namespace) -> list[PaperFrism]:
    """Returns a merge for each seed, with the ceiling on the scale that does best on validation with the first."""
    first_seed, *_ = arguments.seeds
    ceilings: dict[Merge, float] = {}
    for ceiling in arguments.ceilings:
        ceilings[PaperFrism(pair, ceiling, first_seed).trained()] = ceiling
    best = most_accurate(study, list(ceilings))
    return [PaperFrism(pair, ceilings[best], seed) for seed in arguments.seeds]


def planted(study: Study, table: Table, arguments: argparse.Namespace) -> None:
    """Compares FRISM with task arithmetic on the donor with planted directions, and shows what each lets in."""
    pair = study.pair(planting.planted_donor(study, _PLANTED_STRENGTH))
    gated = [frism.trained() for frism in _search_ceilings(study, pair, arguments)]
    baseline = merges.task_arithmetic(pair)
    for merge in (*gated, baseline):
        table.add(merge)
    for merge in gated:
        table.compare("problems", merge, baseline)
        table.compare("problems", merge, None)
        table.compare("perception", merge, baseline)

    delta = planting.projection_delta(pair.context.alignment)
    directions = planting.planted_directions(study)
    for merge in (*gated, baseline):
        gates = planting.fractions_let_in(study.vlm, merge.model.load(), delta, directions) / merge.scale
        for kind, layers in (("blinding", planting.BLINDING_LAYERS), ("random", planting.RANDOM_LAYERS)):
            listed = " ".join(f"{gate:.2f}" for gate in gates[layers])
            print(f"{merge.name}: the {kind} directions' gates have a mean of {gates[layers].mean():.2f}: {listed}")


def plain(study: Study, table: Table, arguments: argparse.Namespace) -> None:
    """Compares FRISM with task arithmetic and with its gates shuffled, on the demo's donor."""
    pair = study.plain_pair
    by_seed = [(frism.trained(), frism.shuffled()) for frism in _search_ceilings(study, pair, arguments)]
    baseline = merges.task_arithmetic(pair, _PLAIN_BASELINE_SCALE)
    table.add(baseline)
    for gated, shuffled in by_seed:
        table.add(gated)
        table.add(shuffled)
    for gated, shuffled in by_seed:
        for other in (baseline, shuffled, None):
            table.compare("problems", gated, other)
