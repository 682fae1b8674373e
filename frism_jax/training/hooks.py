"""Checks and fingerprints the Python objects that a user passes to a training run.

A merge that runs no model imports this module too, so libraries are imported where they are used.
"""

import contextlib
import inspect
import io
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax

from conversion import hosts
from conversion.errors import InputError
from frism_jax import progress
from frism_jax.cache import digest

OnStep = Callable[[int, dict[str, float]], None]
"""A function that is called after each training step with the step's number, counted from 1, and its metrics."""


def check_training_hooks(optimizer: object, on_step: object) -> None:
    """Refuses an `optimizer` that is no Optax transformation, or an `on_step` that is no function. None is allowed."""
    if optimizer is not None and not _is_transformation(optimizer):
        raise InputError("optimizer must be an Optax transformation. Pass one such as optax.adam(1e-3).")
    if on_step is not None and not _takes_two_arguments(on_step):
        raise InputError("on_step must be a function of two arguments: the step's number and its metrics.")


def _takes_two_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind(1, {})
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _is_transformation(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("init", "update"))


def fingerprint_functions(functions: Sequence[Any], description: str) -> str:
    """Returns a digest of the functions' code and of the values that they close over.

    It goes into the name of the run state, so a run does not resume after a function has been edited. If the functions
    cannot be pickled, the digest is random, and a warning names them by `description`, such as "gate or loss".
    """
    from datasets.fingerprint import Hasher

    # The names of stored run state hold `Hasher`'s digests, but its digest of an optimizer can change with use.
    has_optimizer = any(map(_is_transformation, functions))
    hash_functions = [_hash_with_jax_objects] if has_optimizer else [Hasher.hash, _hash_with_jax_objects]
    for hash_function in hash_functions:
        with contextlib.suppress(Exception):  # Pickling fails in as many ways as there are objects.
            return hash_function(functions)
    progress.warn(f"Your {description} cannot be pickled, so a change would go unseen. This run cannot be resumed.")
    return hosts.from_leader(lambda: uuid.uuid4().hex)


def _hash_with_jax_objects(value: Any) -> str:
    """Hashes a value that refers to JAX's types, as annotations do, or to jitted functions. Neither can be pickled."""
    # Unlike dill's pickler, this one of `Hasher` sorts dictionaries and sets, so every process gets the same bytes.
    from datasets.utils._dill import Pickler as DeterministicPickler

    class Pickler(DeterministicPickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, type) and part.__module__.startswith("jax"):
                return repr(part)
            if isinstance(part, jax.stages.Wrapped) and hasattr(part, "__wrapped__"):
                return [part.__wrapped__]
            if type(part) is int or (type(part) is float and part.is_integer()):
                # Optax's cosine schedule turns the step count that it closes over into a float when it is first used.
                return str(int(part))
            return None

    buffer = io.BytesIO()
    Pickler(buffer, recurse=True).dump(value)
    return digest(buffer.getvalue())
