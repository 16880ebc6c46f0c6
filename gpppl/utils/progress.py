"""Progress on standard error: a bar in a terminal or a notebook, and otherwise plain lines."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from gpppl.utils.errors import log

type ProgressCallback = Callable[[str, int], None]
"""Receives the phase's description and the number of completed steps."""

LINE_INTERVAL_SECONDS = 10.0
"""The time between plain lines. A shorter phase logs nothing."""


class _ProgressLines:
    """Writes the latest status at a fixed interval, so that uncounted work also shows progress."""

    def __init__(
        self, description: str, total: int, completed: int, write_line: Callable[[str], None]
    ) -> None:
        self._total = total
        self._status = (description, completed)
        self._write_line = write_line
        self._start_time = time.perf_counter()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._write_periodically, daemon=True)

    def __enter__(self) -> ProgressCallback:
        self._thread.start()
        return self._update_status

    def __exit__(self, *exception_info: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def write_status(self) -> None:
        description, completed = self._status
        count = f" {completed:,}/{self._total:,}" if completed else ""
        self._write_line(f"{description}{count} ({time.perf_counter() - self._start_time:.0f} s)")

    def _update_status(self, description: str, completed: int) -> None:
        self._status = (description, completed)

    def _write_periodically(self) -> None:
        while not self._stop_event.wait(LINE_INTERVAL_SECONDS):
            self.write_status()


@contextmanager
def log_progress(description: str, total: int = 0) -> Iterator[ProgressCallback]:
    """Log a line at INFO level every `LINE_INTERVAL_SECONDS`, and yield the updating callback."""
    with _ProgressLines(description, total, 0, log.info) as update_status:
        yield update_status


def log_iteration[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield the `total` `items`, and log the count of completed ones as `log_progress` does."""
    with log_progress(description, total) as update_status:
        for count, item in enumerate(items, 1):
            yield item
            update_status(description, count)


@contextmanager
def show_progress(
    description: str,
    total: int,
    *,
    enabled: bool = True,
    completed: int = 0,
    last_column: Literal["elapsed", "count"] = "elapsed",
) -> Iterator[ProgressCallback]:
    """Display a bar of `total` steps, and yield the callback that updates it.

    `last_column` shows either the elapsed time or "completed/total". If standard error is
    redirected, plain lines replace the bar. With `enabled=False`, the callback does nothing and
    rich is not imported.
    """
    if not enabled:
        yield lambda description, completed: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    if not (console.is_interactive or console.is_jupyter):
        lines = _ProgressLines(description, total, completed, _print_to_stderr)
        with lines as update_status:
            yield update_status
        lines.write_status()
        return
    column = TimeElapsedColumn() if last_column == "elapsed" else MofNCompleteColumn()
    columns = (*Progress.get_default_columns(), column)
    with Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task(description, total=total, completed=completed)
        yield lambda text, count: bar.update(task, description=text, completed=count)


def _print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
