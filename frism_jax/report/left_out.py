"""The sentences that tell which of the donor's changes a merge left out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from conversion.errors import list_first
from conversion.layout import plain_name

_LISTED_GROUPS = 12
_INDEX_IN_NAME = re.compile(r"\.\d+(?=\.)")


def left_out_summary(left_out: Mapping[str, Any]) -> list[str]:
    """Returns sentences on a result's entry "left_out". There are none if the merge took all that the donor changed."""
    changed, not_compared = left_out["tensors"], left_out["not_compared"]
    lines = []
    if changed:
        lines.append(
            f"Left out, with {100 * left_out['energy']:.3g}% of the delta's energy, are {len(changed)} tensors that "
            f"the donor changed: {_list_groups(changed)}. The keys modules and layers select tensors."
        )
    if not_compared:
        lines.append(
            f"Also left out are {len(not_compared)} tensors that cannot be compared with the base's: "
            f"{_list_groups(not_compared)}."
        )
    return lines


def _list_groups(names: Sequence[str]) -> str:
    """Names each module of the decoder once for all layers and experts, and each other part of the model once."""
    groups = []
    for name in names:
        short_name = plain_name(name).removesuffix(".weight")
        outermost, _, rest = short_name.partition(".")
        is_in_decoder = rest[:1].isdigit() or "." not in rest  # Such as "layers.3.mlp.up_proj" or "norm".
        groups.append(_INDEX_IN_NAME.sub(".*", short_name) if is_in_decoder else f"{outermost}.*")
    return list_first(list(dict.fromkeys(groups)), _LISTED_GROUPS)
