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

_LINE_SECONDS = 20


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
    """Bars with the time left on a terminal; in a log file, a line now and then."""

    def __init__(self, before_task: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._before_task = before_task
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str, style: str | None = None) -> None:
        self.console.print(printable(text), style=style)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.say(f"Warning: {record.getMessage()}", style="yellow")
        else:
            self.say(record.getMessage())

    def task(self, label: str, total: int) -> contextlib.AbstractContextManager[Advance]:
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
        """The time left is reckoned from the first line on, since what comes before it includes compiling."""
        began = shown = time.monotonic()
        done = 0
        since: float | None = None
        done_before = 0

        def advance(units: int) -> None:
            nonlocal done, shown, since, done_before
            done += units
            if done < total and (now := time.monotonic()) - shown >= _LINE_SECONDS:
                shown, line = now, f"{label}: {done / total:.0%}"
                if since is None:
                    since, done_before = now, done
                elif done > done_before:
                    seconds = (now - since) * (total - done) / (done - done_before)
                    line += f", {datetime.timedelta(seconds=round(seconds))} left"
                self.console.print(line)

        yield advance
        self.console.print(f"{label}: done in {time.monotonic() - began:.0f} s")
