"""The entry point of the `mrhmm-geo` command: signal handling, error messages and exit statuses.

No heavy library is imported until a subcommand needs it.
"""

import gc
import logging
import os
import signal
import sys
from contextlib import redirect_stderr
from typing import Any, NoReturn, TextIO

from mrhmm_geo.cli.console import get_command_name, replace_keywords
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import has_running_tasks
from mrhmm_geo.storage.paths import redact_urls

log = logging.getLogger(__name__)

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM

_GC_THRESHOLD = 200_000
"""Allocations between garbage collections. Imports create many objects and little garbage."""


class Stopped(BaseException):
    """Raised on SIGINT or SIGTERM. Like KeyboardInterrupt, `except Exception` does not catch it."""


class _RedactingStream:
    """Wraps a text stream, and removes credentials from each URL that any library writes to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(redact_urls(text) if isinstance(text, str) else text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def main() -> None:
    """Run the command line, and exit with 0 on success, 2 for invalid input and 1 otherwise."""
    # Tiles already run in parallel, so a BLAS thread pool would only cost start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_GC_THRESHOLD)
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, _handle_stop_signal)
    try:
        from mrhmm_geo.cli.commands import app

        with redirect_stderr(_RedactingStream(sys.stderr)):  # type: ignore[type-var]
            app(prog_name="mrhmm-geo")
    except InputError as error:
        _report_failure(2, f"Error: {error}")
    except Stopped as stop:
        _report_failure(1, f"Stopped by {stop}. Finished tiles are kept; the same command resumes.")
    except Exception as error:
        log.debug("Traceback of the failure:", exc_info=True)
        hint = "`mrhmm-geo --debug ...` shows the traceback."
        _report_failure(1, f"Failed: {type(error).__name__}: {error}\n{hint}")
    finally:
        gc.freeze()  # skips a collection over all objects when the interpreter exits


def _handle_stop_signal(signal_number: int, frame: Any) -> NoReturn:
    """Unwind the stack, which releases locks and closes clusters. A second signal kills at once."""
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_DFL)
    raise Stopped(signal.Signals(signal_number).name)


def _report_failure(exit_status: int, message: str) -> NoReturn:
    """Print `message` to stderr and exit."""
    print(replace_keywords(redact_urls(message), get_command_name()), file=sys.stderr, flush=True)
    if has_running_tasks():  # `sys.exit` would wait for their threads
        os._exit(exit_status)
    sys.exit(exit_status)
