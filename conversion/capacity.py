"""Refuses work that needs more of a resource than is free. Callers pass the least that they will need."""

import os

from conversion.errors import InputError

_SKIP_VARIABLE = "FRISM_SKIP_ROOM_CHECKS"


def format_bytes(count: float) -> str:
    """Returns a number of bytes in GB, or in MB if it is below 1 GB."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def require_free(needed: float, free: float | None, what: str, where: str, fix: str) -> None:
    """Refuses work that needs more bytes than are `free`. With None, which means unknown, the work goes ahead.

    The message reads "`what` needs at least N GB `where`, and M GB is free. `fix`".
    """
    if free is None or needed <= free or os.environ.get(_SKIP_VARIABLE):
        return
    raise InputError(
        f"{what} needs at least {format_bytes(needed)} {where}, and {format_bytes(free)} is free. {fix} "
        f"If that figure is wrong, set {_SKIP_VARIABLE}=1."
    )
