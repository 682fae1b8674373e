"""What both sides are given. It imports neither framework."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

PROMPT_TOKENS, NEW_TOKENS = 88, 64
RATE, ALPHA, ANSWER_TOKENS, REPLY_TOKENS = 0.2, 1.0, 40, 16


def block_deltas(width: int) -> Iterator[np.ndarray]:
    """The seven matrices of a block in Qwen2.5-7B's proportions, with random entries."""
    rng, narrow, mlp = np.random.default_rng(0), width // 7, width * 37 // 7
    for rows, columns in [(width, width), (narrow, width)] * 2 + [(mlp, width), (mlp, width), (width, mlp)]:
        yield rng.standard_normal((rows, columns), np.float32)


def time_block(width: int, singular_values: Callable[[np.ndarray], Any]) -> str:
    """As JSON: the time, and the sum of all singular values."""
    seconds, total = 0.0, 0.0
    for delta in block_deltas(width):
        began = time.perf_counter()
        total += float(np.asarray(singular_values(delta), float).sum())
        seconds += time.perf_counter() - began
    return json.dumps({"seconds": seconds, "check": total})


def prompt_ids(rows: int, vocabulary: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2, (rows, PROMPT_TOKENS), np.int32)


def time_tokens(generate: Callable[[Callable[[], None]], Any]) -> str:
    """As JSON: the median time of a step. `generate` calls its argument whenever all rows have another token."""
    times: list[float] = []
    generate(lambda: times.append(time.perf_counter()))
    return json.dumps({"seconds": float(np.median(np.diff(times[-NEW_TOKENS:])))})
