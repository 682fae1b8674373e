"""What `frism fuse` made and found, as sentences and as a page."""

from collections.abc import Mapping
from typing import Any

from frism_jax.recipes.schedules import format_schedule
from frism_jax.report.page import Section, Table, render

_MEASURES = {"distance": "Distance", "token_cosine": "Tokens' cosine", "attention_overlap": "Attention's overlap"}


def _lead(result: Mapping[str, Any]) -> list[str]:
    how = (
        f"merged by {result['method']} at scale {format_schedule(result['scale'])}"
        if result["method"]
        else "the first's"
    )
    own = " and ".join(map(str, result["member_tokens"]))
    return [
        f"The language model is {how}.",
        f"The members give an image {own} tokens, and it reads {result['tokens']}.",
    ]


def fusion_summary(result: Mapping[str, Any]) -> list[str]:
    lines = [f"Member {number}: distance {own:.2g} from the base." for number, own in enumerate(result["from_base"], 1)]
    for pair in result["pairs"]:
        found = ", ".join(f"{name.lower()} {pair[key]:.2g}" for key, name in _MEASURES.items() if key in pair)
        lines.append("Members {} and {}: {}.".format(*pair["members"], found))
    return [*lines, *_lead(result)]


def fusion_page(result: Mapping[str, Any]) -> str:
    apart = [f"{own:.2g}" for own in result["from_base"]] or [""] * len(result["members"])
    members = zip(result["members"], result["member_tokens"], apart, strict=True)
    rows = [[str(number), name, str(count), own] for number, (name, count, own) in enumerate(members, 1)]
    sections = [Section("Members", [Table(["", "Model", "Tokens an image", "Distance from the base"], rows)])]
    if pairs := result["pairs"]:
        keys = [key for key in _MEASURES if key in pairs[0]]
        rows = [["{} and {}".format(*pair["members"]), *(f"{pair[key]:.2g}" for key in keys)] for pair in pairs]
        meaning = (
            "A distance is a share of the weights' norm: unrelated models are about 1.4 apart. Members with like "
            "tokens that attend to different regions have the most to give each other."
        )
        sections.append(Section("Family check", [Table(["Members", *map(_MEASURES.__getitem__, keys)], rows), meaning]))
    return render("VisionFuse", _lead(result), result.get("warnings", ()), sections)
