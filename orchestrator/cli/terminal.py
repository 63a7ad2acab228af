"""Terminal output. Logs, progress and errors go to standard error, and results to standard out."""

import json
import logging
import time
from collections.abc import Iterable
from dataclasses import asdict
from datetime import timedelta

from rich import progress as bars
from rich.console import Console
from rich.logging import RichHandler
from rich.text import Text

from workers.messages.startup import Progress

logger = logging.getLogger(__name__)

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)

_LOG_INTERVAL_S = 5
_BAR_WIDTH = 20
_DESCRIPTION = bars.TextColumn("{task.description}", markup=False)


def complain(message: str) -> None:
    stderr.print(f"error: {message}", style="red", soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=asdict))


def stacked_bar(shares: Iterable[float], looks: Iterable[tuple[str, str]]) -> Text:
    """A bar with a run for each share of its width, drawn with that (mark, style)."""
    bar, filled = Text(), 0.0
    for share, (mark, style) in zip(shares, looks, strict=True):
        filled += share
        bar.append(mark * (round(_BAR_WIDTH * filled) - len(bar)), style)
    return bar.append("·" * (_BAR_WIDTH - len(bar)), "dim")


def start_logging() -> None:
    handler: logging.Handler
    if stderr.is_terminal:
        handler = RichHandler(console=stderr, show_path=False, log_time_format="%X")
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %X"))
    for package in ("orchestrator", "workers"):
        ours = logging.getLogger(package)
        ours.handlers = [handler]
        ours.setLevel(logging.INFO)
        ours.propagate = False


def _live(*columns: bars.ProgressColumn) -> bars.Progress:
    return bars.Progress(*columns, console=stderr, transient=True, redirect_stdout=False)


class ProgressDisplay:
    """Start-up progress: a bar for each worker on a terminal, or else a log line now and then."""

    def __init__(self) -> None:
        self._bars = _live(_DESCRIPTION, bars.BarColumn(), bars.TaskProgressColumn())
        self._tasks: dict[str, bars.TaskID] = {}
        self._closed = False
        self._logged: dict[tuple[str, str], float] = {}

    def show(self, worker: str, progress: Progress) -> None:
        activity, done, total = progress
        if stderr.is_terminal and not self._closed:
            if worker not in self._tasks:
                self._tasks[worker] = self._bars.add_task("")
                self._bars.start()
            text = f"{worker}: {activity}"
            self._bars.reset(self._tasks[worker], description=text, completed=done, total=total)
        elif done == total or time.monotonic() >= self._logged.get((worker, activity), 0):
            self._logged[worker, activity] = time.monotonic() + _LOG_INTERVAL_S
            logger.info("%s: %s, %d%%", worker, activity, 100 * done // total)

    def close(self) -> None:
        """Removes the bars. Later progress, as in a recovery, is logged."""
        self._closed = True
        if self._tasks:
            self._bars.stop()


class JobDisplay:
    """A job's progress: a bar on a terminal; elsewhere, a log line now and then."""

    def __init__(self, done: int, total: int, unit: str = "lines") -> None:
        self._unit = unit
        self._done_before = done
        self._total = total
        self._began = self._logged_at = time.monotonic()
        self._bar = _live(bars.BarColumn(), _DESCRIPTION)
        self._task = self._bar.add_task("", completed=done, total=total)
        if stderr.is_terminal:
            self._bar.start()

    def show(self, done: int, failed: int, tokens: int) -> None:
        now = time.monotonic()
        text = f"{done}/{self._total} {self._unit}, {failed} errors"
        if tokens and done > self._done_before:
            seconds = now - self._began
            left = timedelta(0, round(seconds * (self._total - done) / (done - self._done_before)))
            text += f", {tokens / seconds:.0f} tokens/s, about {left} left"
        if stderr.is_terminal:
            self._bar.update(self._task, completed=done, description=text)
        elif now >= self._logged_at + _LOG_INTERVAL_S:
            self._logged_at = now
            logger.info("%s", text)

    def close(self) -> None:
        if stderr.is_terminal:
            self._bar.stop()
