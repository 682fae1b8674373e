"""Changes the dtype that a config declares, which is the one in which transformers loads the weights."""

from typing import Any


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Returns the config with `dtype` wherever it, or a config nested in it, declares one."""
    changed = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value:
            changed[key] = dtype
        elif isinstance(value, dict):
            changed[key] = with_dtype(value, dtype)
    return changed
