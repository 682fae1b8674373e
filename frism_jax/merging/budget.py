"""Finds how much of a delta can be added within a budget on the KL divergence from the VLM."""

import math
from collections.abc import Callable

_MAX_PROBES = 12
_MIN_KL = 1e-12
"""A measured KL may be zero, or just below it from rounding, and has no logarithm then."""
_FIRST_EXPONENT = 2.0
"""For a small change of the weights, the KL is quadratic in its size."""
_MIN_EXPONENT = 0.5
"""Two probes with nearly the same KL would otherwise send the next one very far away."""


def search_amount(
    kl_at: Callable[[float], float], budget: float, start: float, limit: float, least: float = 0.92
) -> float:
    """Returns an amount in (0, limit) for which `kl_at(amount)` lies between `least · budget` and `budget`.

    The KL is assumed to rise with the amount, and to exceed the budget at `limit`. The first probe is at `start`.

    Each probe costs a pass over the validation examples, so plain bisection would be slow. The next probe goes where a
    power law through the last two predicts the target, and halves the bracket only if that lies outside it. If no probe
    lands in the range, the result is the largest amount that was within the budget, or 0.
    """
    target = budget * (1 + least) / 2
    low, high = 0.0, limit
    amount = start
    last_probe: tuple[float, float] | None = None
    for _ in range(_MAX_PROBES):
        kl = max(kl_at(amount), _MIN_KL)
        if least * budget <= kl <= budget:
            return amount
        if kl < budget:
            low = amount
        else:
            high = amount

        exponent = _FIRST_EXPONENT
        if last_probe is not None:
            last_amount, last_kl = last_probe
            exponent = math.log(kl / last_kl) / math.log(amount / last_amount)
        last_probe = (amount, kl)
        prediction = amount * (target / kl) ** (1 / max(exponent, _MIN_EXPONENT))
        amount = prediction if low < prediction < high else (low + high) / 2
    return low
