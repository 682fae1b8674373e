"""Results on stdout, and progress and log messages on stderr. Users' text never reaches the terminal as commands."""

import contextlib
import datetime
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import rich.progress
from rich.console import Console

from conversion.errors import printable
from frism_jax.progress import Advance

_SECONDS_BETWEEN_LINES = 20


def show_result(result: Mapping[str, Any], lines: Sequence[str], as_json: bool) -> None:
    """Prints a command's result as JSON, or else its summary `lines`."""
    text = json.dumps(result) if as_json else printable("\n".join(lines))
    encoding = sys.stdout.encoding or "utf-8"  # A summary may quote characters that the locale lacks.
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def model_locations(result: Mapping[str, Any]) -> list[str]:
    """Returns the last lines of a command that wrote a model."""
    return [
        f"Output: {result['out']}",
        f"Private files, which hold your data and paths: {result['private']}",
        f"Report: {result['report']}",
    ]


class Terminal(logging.Handler):
    """Shows log messages and progress on stderr: as bars on a terminal, and as an occasional line in a log file."""

    def __init__(self, before_task: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._before_task = before_task
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str, style: str | None = None) -> None:
        """Prints a message, with any control characters escaped."""
        self.console.print(printable(text), style=style)

    def emit(self, record: logging.LogRecord) -> None:
        """Prints a log record."""
        if record.levelno >= logging.WARNING:
            self.say(f"Warning: {record.getMessage()}", style="yellow")
        else:
            self.say(record.getMessage())

    def task(self, label: str, total: int) -> contextlib.AbstractContextManager[Advance]:
        """Shows a task of `total` units. The context yields the function that reports finished units."""
        self._before_task()
        label = printable(label)
        return self._bar(label, total) if self.console.is_terminal else self._lines(label, total)

    @contextlib.contextmanager
    def _bar(self, label: str, total: int) -> Iterator[Advance]:
        columns = (
            rich.progress.TextColumn("{task.description:<24}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        )
        with rich.progress.Progress(
            *columns, console=self.console, refresh_per_second=4, speed_estimate_period=300
        ) as bars:
            task = bars.add_task(label, total=total)
            yield lambda units: bars.advance(task, units)

    @contextlib.contextmanager
    def _lines(self, label: str, total: int) -> Iterator[Advance]:
        """Prints the progress now and then. The rate counts from the first line on, which leaves compiling out."""
        started_at = time.monotonic()
        printed_at = started_at
        done = 0
        first_line: tuple[float, int] | None = None  # Its time, and the units that were done by then.

        def advance(units: int) -> None:
            nonlocal done, printed_at, first_line
            done += units
            now = time.monotonic()
            if done >= total or now - printed_at < _SECONDS_BETWEEN_LINES:
                return
            printed_at = now
            first_line = first_line or (now, done)
            first_time, first_done = first_line
            line = f"{label}: {done / total:.0%}"
            if done > first_done:
                seconds_left = (now - first_time) * (total - done) / (done - first_done)
                line += f", {datetime.timedelta(seconds=round(seconds_left))} left"
            self.console.print(line)

        yield advance
        self.console.print(f"{label}: done in {time.monotonic() - started_at:.0f} s")
