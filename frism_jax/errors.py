"""The error that every public function raises for bad input. It is defined in `conversion`, the lowest layer."""

from conversion.errors import InputError

__all__ = ["InputError"]
