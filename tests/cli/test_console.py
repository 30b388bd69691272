"""Messages on the command line name flags, and contain no credentials."""

import logging
import sys
from contextlib import closing

import pytest

from mrhmm_geo.cli import console
from mrhmm_geo.execution.progress import TerminalBar


def emit_error(logger_name, message):
    record = logging.LogRecord(logger_name, logging.ERROR, "", 0, message, (), None)
    console._StderrHandler().emit(record)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Pass `overwrite=True`.", "Pass --overwrite."),
        ("`mask_values` needs `mask`", "--mask-values needs --mask"),
        ("(`nodata='none'`)", "(--nodata none)"),
        ("`bands=[3, 2, 1]`, or", "--bands 3,2,1, or"),
        ("`field='land cover'`", "--field 'land cover'"),
        ("`field=NAME`", "--field NAME"),
        ("a further `labels`", "a further --labels"),
    ],
)
def test_replace_keywords_produces_flags(text, expected):
    assert console.replace_keywords(text, "train") == expected


@pytest.mark.parametrize(
    "text",
    ["from `predict`.", "`client`", "/data/`mask`/a.tif", "`mask`.tif", "'`mask`'", "mask_values"],
)
def test_replace_keywords_leaves_other_text_unchanged(text):
    assert console.replace_keywords(text, "classify") == text


def test_replace_keywords_keeps_job_keys_for_run():
    text = "`skip_gates=True`, `mask_values` or `resample=True`"
    expected = "--skip-gates, `mask_values` or `resample = true`"
    assert console.replace_keywords(text, "run") == expected


@pytest.mark.parametrize(("logger_name", "expected"), [("mrhmm_geo", "--mask"), ("dask", "`mask`")])
def test_stderr_handler_rewrites_only_the_package_log(capsys, monkeypatch, logger_name, expected):
    monkeypatch.setattr(sys, "argv", ["mrhmm-geo", "--debug", "classify"])
    emit_error(logger_name, "`mask`")
    assert capsys.readouterr().err == f"{expected}\n"


def test_stderr_handler_redacts_a_url_that_the_bar_wraps(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # makes rich treat stderr as a terminal
    monkeypatch.setenv("COLUMNS", "40")
    message = f"https://example.invalid/{'subdir/' * 8}a.tif?token=SECRET failed"
    with closing(TerminalBar()) as bar:
        bar("Classifying", 0, 2)
        emit_error("gdal", message)
    stderr = capsys.readouterr().err.replace("\n", "")
    assert "a.tif" in stderr
    assert "SECRET" not in stderr
