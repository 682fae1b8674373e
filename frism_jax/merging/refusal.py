"""Refuses a merge that is known to give a bad model, unless the user insists."""

from collections.abc import Sequence

from conversion.errors import BadMerge
from frism_jax import progress


def refuse(faults: Sequence[str], force: bool) -> None:
    """Raises `BadMerge` if there are any faults. With the recipe key `force`, they become warnings.

    Each fault is a few sentences that name a cause and its fix.
    """
    if faults and not force:
        raise BadMerge(f"{' '.join(faults)} To write the model anyway, pass --force (force=True in Python).")
    for fault in faults:
        progress.warn(fault)
