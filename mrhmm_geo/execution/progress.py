"""Report the progress of a *step*, which is a known number of tasks with a description.

Progress goes to the registered listeners if there are any. Otherwise it goes to the log if that is
configured, and else to a progress bar if a terminal or a notebook is attached.
"""

from __future__ import annotations

import html
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger(__name__)

_REFRESHES_PER_SECOND = 4
_LOG_INTERVAL_SECONDS = 10

Listener = Callable[[str, int, int], None]
"""Takes a step's description, its completed task count (0 in the first call) and its total."""

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def register_listener(listener: Listener) -> Iterator[None]:
    """Send `listener` the progress of each step that this thread starts inside the block."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def report_step(description: str | None, total: int) -> Iterator[Callable[[int], None]]:
    """Start a step of `total` tasks, and yield a function that takes the completed task count.

    A step whose `description` is None is not reported.
    """
    if description is None:
        yield lambda completed: None
        return
    listeners = _listeners.get()
    is_log_configured = log.isEnabledFor(logging.INFO) or logging.getLogger("mrhmm_geo").level
    bar = None if listeners or is_log_configured else _create_bar()
    listeners = listeners or (bar or _ProgressLogger(),)

    def report_progress(completed: int) -> None:
        for listener in listeners:
            listener(description, completed, total)

    with closing(bar) if bar else nullcontext():
        report_progress(0)
        yield report_progress


def _create_bar() -> TerminalBar | _NotebookBar | None:
    """Return a bar for the main thread of an interactive session, and otherwise None."""
    if threading.current_thread() is not threading.main_thread():
        return None
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _NotebookBar()
    return TerminalBar() if sys.stderr and sys.stderr.isatty() else None


class TerminalBar:
    """A listener that shows a rich progress bar on stderr for the current step."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def __call__(self, description: str, completed: int, total: int) -> None:
        if self._bar is None or completed == 0:
            self.close()
            self._bar = _create_rich_progress()
            self._bar.add_task(description, total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=description, completed=completed)
        if completed == total:
            self.close()

    def close(self) -> None:
        """Stop the bar, which restores the cursor and `sys.stderr`."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _create_rich_progress() -> Progress:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description:<22}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        refresh_per_second=_REFRESHES_PER_SECOND,
        redirect_stdout=False,
    )


class _NotebookBar:
    """A listener that shows an HTML progress element.

    The notebook bars of rich and tqdm need ipywidgets in both the kernel and the browser.
    """

    def __init__(self) -> None:
        from IPython.display import display

        self._display_handle: Any = display({"text/plain": ""}, raw=True, display_id=True)
        self._next_update_time = 0.0

    def __call__(self, description: str, completed: int, total: int) -> None:
        if completed == total or time.monotonic() >= self._next_update_time:
            self._next_update_time = time.monotonic() + 1 / _REFRESHES_PER_SECOND
            text = f"{description}: {completed} of {total}"
            markup = f'<progress value="{completed}" max="{total}"></progress> {html.escape(text)}'
            self._display_handle.update({"text/plain": text, "text/html": markup}, raw=True)

    def close(self) -> None:
        """Do nothing, so that the last state of the bar stays in the cell."""


class _ProgressLogger:
    """A listener that logs the start and the end of a step, and its progress at intervals."""

    def __init__(self) -> None:
        self._next_log_time = 0.0

    def __call__(self, description: str, completed: int, total: int) -> None:
        if completed == total or time.monotonic() >= self._next_log_time:
            self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            log.info("%s: %d of %d", description, completed, total)
