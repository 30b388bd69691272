"""Progress output for callers of the Python API."""

import io
import logging
import sys
from types import SimpleNamespace

import pytest

from mrhmm_geo.execution.executor import Executor


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run_tasks(caplog, monkeypatch):
    """A function that runs five tasks without logging configured, and returns their stderr."""
    caplog.set_level(logging.NOTSET, "mrhmm_geo")
    monkeypatch.setenv("TERM", "xterm")

    def collect_stderr(stderr, task=lambda *_: None):
        monkeypatch.setattr(sys, "stderr", stderr)
        list(Executor(workers=1).map(task, range(5), None, "Counting <all>"))
        return stderr.getvalue()

    return collect_stderr


def test_report_step_shows_a_bar_only_on_a_terminal(run_tasks):
    output = run_tasks(Terminal())
    assert "Counting <all>" in output
    assert "5/5" in output
    assert run_tasks(io.StringIO()) == ""


def test_report_step_restores_the_terminal_after_a_failure(run_tasks):
    with pytest.raises(ZeroDivisionError):
        run_tasks(terminal := Terminal(), lambda *_: 1 / 0)
    assert sys.stderr is terminal
    assert "\x1b[?25h" in terminal.getvalue()


@pytest.mark.parametrize(
    ("level", "lines"),
    [("INFO", ["Counting <all>: 0 of 5", "Counting <all>: 5 of 5"]), ("WARNING", [])],
)
def test_report_step_logs_instead_if_a_level_is_set(run_tasks, caplog, level, lines):
    with caplog.at_level(level, "mrhmm_geo"):
        assert run_tasks(Terminal()) == ""
    assert caplog.messages == lines


def test_report_step_updates_one_notebook_output(run_tasks, monkeypatch):
    states = []
    output = SimpleNamespace(update=lambda state, raw: states.append(state["text/html"]))
    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    display = SimpleNamespace(display=lambda *_, **__: output)
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    assert run_tasks(io.StringIO()) == ""
    assert states[-1] == '<progress value="5" max="5"></progress> Counting &lt;all&gt;: 5 of 5'
