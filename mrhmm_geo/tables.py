"""Formatting of tables as text, HTML and CSV, and of the numbers in them.

A table is a header and its rows. The first column holds labels, and the others hold numbers.
"""

import csv
import io
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from html import escape

Table = tuple[Sequence[object], Iterable[Sequence[object]]]

_SQUARE_METRES_PER_HECTARE = 1e4
_FORMULA_PREFIXES = tuple("=+-@\t\r")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class TabularResult(ABC):
    """The base class of results that display as paragraphs and tables, as text and as HTML."""

    @abstractmethod
    def _build_sections(self) -> list[str | Table]:
        """Return the paragraphs and tables to display, in order."""

    def __repr__(self) -> str:
        return "\n\n".join(
            section if isinstance(section, str) else format_text_table(*section)
            for section in self._build_sections()
        )

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>{escape(section)}</p>" if isinstance(section, str) else format_html_table(*section)
            for section in self._build_sections()
        )


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with one decimal, or as "-" if it is None or NaN."""
    return "-" if fraction is None or math.isnan(fraction) else f"{fraction:.1%}"


def format_hectares(square_metres: float | None, decimals: int = 4) -> str:
    """Format an area in hectares, or as "-" if it is None."""
    if square_metres is None:
        return "-"
    return f"{square_metres / _SQUARE_METRES_PER_HECTARE:,.{decimals}f}"


def to_json_number(value: float) -> float | None:
    """Convert `value` to a built-in float, or to None if it is NaN, which JSON cannot represent."""
    return None if math.isnan(value) else float(value)


def format_csv_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Format a table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_suppress_formula, row) for row in rows)
    return text.getvalue()


def _suppress_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def format_text_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Format a table as plain text, with left-aligned labels and right-aligned numbers."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([label.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]).rstrip()
        for label, *numbers in lines
    )


def format_html_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Format a table as a `<table>` element in which every cell is escaped."""

    def format_row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(format_row("td", row) for row in rows)
    return f"<table><thead>{format_row('th', header)}</thead><tbody>{body}</tbody></table>"
