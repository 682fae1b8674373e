"""How long jobs tell of their progress and warnings. Nothing is shown unless the command line listens."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")
Advance = Callable[[int], None]
log = logging.getLogger("frism_jax")


class Display(Protocol):
    def task(self, label: str, total: int) -> contextlib.AbstractContextManager[Advance]: ...


_display: contextvars.ContextVar[Display | None] = contextvars.ContextVar("display", default=None)
_warnings: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("warnings", default=None)


@contextlib.contextmanager
def shown_on(display: Display | None) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def task(label: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    """A progress bar of `total` units. Yields a function that advances it."""
    display = _display.get()
    return display.task(label, total) if display and total else contextlib.nullcontext(lambda units: None)


def track(items: Sequence[T], label: str) -> Iterator[T]:
    with task(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1)


def warn(message: str) -> None:
    """Logs a warning, and keeps it for the report of the job that is running."""
    log.warning("%s", message)
    if (kept := _warnings.get()) is not None:
        kept.append(message)


@contextlib.contextmanager
def kept_warnings() -> Iterator[list[str]]:
    kept: list[str] = []
    token = _warnings.set(kept)
    try:
        yield kept
    finally:
        _warnings.reset(token)
