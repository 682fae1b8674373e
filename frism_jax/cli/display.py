"""Progress and log messages on stderr."""

import contextlib
import datetime
import logging
import time
from collections.abc import Callable, Iterator

import rich.progress
from rich.console import Console

from frism_jax.progress import Advance

_LINE_SECONDS = 20


class Terminal(logging.Handler):
    """Bars with the time left on a terminal; in a log file, a line now and then."""

    def __init__(self, before_task: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._before_task = before_task
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.console.print(f"Warning: {record.getMessage()}", style="yellow")
        else:
            self.console.print(record.getMessage())

    def task(self, label: str, total: int) -> contextlib.AbstractContextManager[Advance]:
        self._before_task()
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
