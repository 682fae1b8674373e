"""Finds how much of a delta a KL budget allows."""

import math
from collections.abc import Callable

_PROBES = 12


def fit_to_budget(
    kl_at: Callable[[float], float], budget: float, start: float, limit: float, least: float = 0.92
) -> float:
    """An amount in (0, limit) whose KL lies between `least · budget` and `budget`.

    The KL is taken to rise with the amount and to be over the budget at `limit`. Each probe costs a pass
    over the validation examples, so the bracket is cut where a power law through the last two probes
    predicts, and halved only if that lies outside it. If no probe lands in the window, the result is the
    largest amount that was within the budget, or 0.
    """
    target = budget * (1 + least) / 2
    low, high = 0.0, limit
    amount, previous = start, None
    for _ in range(_PROBES):
        kl = max(kl_at(amount), 1e-12)
        if least * budget <= kl <= budget:
            return amount
        low, high = (amount, high) if kl < budget else (low, amount)
        power = math.log(kl / previous[1]) / math.log(amount / previous[0]) if previous else 2.0
        previous = amount, kl
        guess = amount * (target / kl) ** (1 / max(power, 0.5))
        amount = guess if low < guess < high else (low + high) / 2
    return low
