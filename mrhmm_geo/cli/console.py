"""Terminal output of the command line: log lines, progress, and the wording of messages.

Messages are written for Python callers, and name each keyword in backticks. `replace_keywords`
translates those for the shell.
"""

import ast
import logging
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

from mrhmm_geo import options
from mrhmm_geo.execution import progress
from mrhmm_geo.storage.paths import redact_urls

_INPUT_LOGGERS = "mrhmm_geo.geo", "mrhmm_geo.imagery", "mrhmm_geo.labels"
"""The loggers whose messages are printed once only, since a job opens its inputs at every step."""

_KEYWORD_PATTERN = re.compile(
    r"""
    (?<![^\s(])                                 # not inside a path or a quoted name
    `(?P<name>[a-z_]+)(?:=(?P<value>[^`\n]+))?`
    (?=[.,:;?)]*(?:\s|$))
    """,
    re.VERBOSE,
)
_OPTIONS = {
    name: option
    for group in options.list_groups()
    for name, (_, option) in options.get_declarations(group).items()
}
_FLAG_NAMES = {
    *(name for name, option in _OPTIONS.items() if option.metavar),
    *("labels", "model", "output", "scheduler"),
}
"""The keywords that some command accepts as a flag."""


def replace_keywords(text: str, command: str | None) -> str:
    """Replace each backticked keyword in `text` with the flag that `command` takes for it.

    For example, "`bands=[3, 2, 1]`" becomes "--bands 3,2,1". Most options of the command `run`
    are keys of its job file. They remain keys, with a boolean value in TOML's spelling.
    """
    flag_names = options.get_declarations(options.JobOptions) if command == "run" else _FLAG_NAMES

    def replace_match(match: re.Match[str]) -> str:
        name, value = match.group("name", "value")
        if name not in flag_names:
            is_boolean_key = command == "run" and name in _OPTIONS and value in ("True", "False")
            return f"`{name} = {value.lower()}`" if is_boolean_key else match[0]
        flag = options.format_flag(name)
        if value in ("False", "None"):  # a flag has no negative form
            return f"no {flag}"
        is_switch = name in _OPTIONS and _OPTIONS[name].default is False
        return flag if value is None or is_switch else f"{flag} {_format_flag_value(value)}"

    return _KEYWORD_PATTERN.sub(replace_match, text)


def _format_flag_value(source: str) -> str:
    """Convert a Python literal to a shell word. A placeholder such as NAME is returned as it is."""
    try:
        value = ast.literal_eval(source)
    except (ValueError, SyntaxError):
        return source
    if value is ...:
        return source
    items = value if isinstance(value, list | tuple) else [value]
    return shlex.quote(",".join(map(str, items)))


def get_command_name() -> str | None:
    """Return the subcommand of this process. The flags before a subcommand take no values."""
    return next((argument for argument in sys.argv[1:] if not argument.startswith("-")), None)


@contextmanager
def configure_logging(debug: bool) -> Iterator[None]:
    """Print log messages and progress to stderr: bars on a terminal, and otherwise dated lines."""
    is_terminal = sys.stderr.isatty()
    logging.basicConfig(
        format="%(message)s" if is_terminal else "%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        handlers=[_StderrHandler()],
    )
    logging.captureWarnings(True)
    logging.getLogger("mrhmm_geo").setLevel(logging.DEBUG if debug else logging.INFO)
    with (
        closing(progress.TerminalBar()) as bar,
        progress.register_listener(bar) if is_terminal else nullcontext(),
    ):
        yield


class _StderrHandler(logging.Handler):
    """Prints records with credentials removed and keywords rewritten as flags."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        is_from_package = record.name.startswith("mrhmm_geo")
        if record.levelno < logging.WARNING and not is_from_package:
            return  # Dask sets its own log level, and logs every connection
        if record.name.startswith(_INPUT_LOGGERS):
            if record.getMessage() in self._printed_messages:
                return
            self._printed_messages.add(record.getMessage())
        # A progress bar wraps long lines, after which a URL could no longer be redacted.
        line = redact_urls(self.format(record))
        if is_from_package:
            line = replace_keywords(line, get_command_name())
        # `sys.stderr` is looked up for each record, because a progress bar replaces it.
        print(line, file=sys.stderr, flush=True)
