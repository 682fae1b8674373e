"""The sentences that tell which of the donor's changes a merge left out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from conversion.errors import list_first
from conversion.layout import plain_name

_LISTED_GROUPS = 12


def left_out_summary(left_out: Mapping[str, Any]) -> list[str]:
    """Returns no sentence if the merge took every tensor that the donor changed."""
    lines = []
    if names := left_out["tensors"]:
        share = f"{100 * left_out['energy']:.3g}%"
        lines.append(
            f"Left out, with {share} of the delta's energy, are {len(names)} tensors that the donor changed: "
            f"{_grouped(names)}. The keys modules and layers select tensors."
        )
    if names := left_out["not_compared"]:
        lines.append(
            f"Also left out are {len(names)} tensors that cannot be compared with the base's: {_grouped(names)}."
        )
    return lines


def _grouped(names: Sequence[str]) -> str:
    """Names each module of the decoder once for all layers and experts, and each other part of the model once."""
    groups = []
    for name in names:
        short_name = plain_name(name).removesuffix(".weight")
        outermost, _, inside = short_name.partition(".")
        if inside[:1].isdigit() or "." not in inside:
            groups.append(re.sub(r"\.\d+(?=\.)", ".*", short_name))
        else:
            groups.append(f"{outermost}.*")
    return list_first(list(dict.fromkeys(groups)), _LISTED_GROUPS)
