"""The legend file: a CSV that gives classes the user's codes, names and colours.

Each row maps a *label*, which is the name or code of a class of the labels or the model, to the
code, name and colour that the map shows. Labels that share a code are merged into one class.
"""

from __future__ import annotations

import csv
import io
import re
from dataclasses import dataclass
from typing import NamedTuple

from mrhmm_geo.errors import InputError
from mrhmm_geo.labels.classes import is_match_consistent
from mrhmm_geo.legend import MAX_CODE, Colour, Legend, make_name_key, normalize_name, parse_integer
from mrhmm_geo.options import PathLike
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.paths import redact_urls, resolve_path

MAX_LEGEND_BYTES = 2_000_000
"""Largest legend file that is read. It keeps a raster passed by mistake out of memory."""

_RGB_COLUMNS = "red", "green", "blue"
_COLUMNS_BY_HEADING = {
    "color": "colour",
    **{name: name for name in ("label", "code", "name", "colour", *_RGB_COLUMNS)},
}

_Record = tuple[int, dict[str, str]]
"""The line number of a row, and its cells by column name."""


class _Row(NamedTuple):
    line_number: int
    label: int | str
    """A code or a normalized name."""
    code: int
    name: str
    colour: Colour | None


@dataclass(frozen=True)
class LegendTable:
    """The validated content of a legend file. `names` and `colours` are keyed by code."""

    file_name: str
    rows: list[_Row]
    names: dict[int, str]
    colours: dict[int, Colour]

    @classmethod
    def read(cls, path: PathLike) -> LegendTable:
        """Read a legend file. Raise `InputError` if it is malformed or its rows conflict."""
        resolved_path = resolve_path(path)
        file_name = redact_urls(resolved_path)
        rows = [_parse_row(file_name, *record) for record in _read_records(resolved_path)]
        _check_conflicts(file_name, rows)
        names = {row.code: row.name for row in reversed(rows) if row.name}  # first spelling wins
        for row in rows:
            if row.code not in names:
                raise InputError(f"{file_name} gives the code {row.code} no name. Add one.")
        return cls(file_name, rows, names, {row.code: row.colour for row in rows if row.colour})

    def apply(self, legend: Legend, has_user_codes: bool = True) -> tuple[Legend, list[int]]:
        """Return the legend that `legend` is mapped to, and the index in it of each old class.

        The codes of `legend` are used for matching only if `has_user_codes` is true.
        """
        codes = self._look_up_codes(legend, has_user_codes)
        default_legend = Legend.from_names({code: self.names[code] for code in sorted(codes)})
        colours = tuple(map(self.colours.get, default_legend.codes, default_legend.colours))
        indices = [default_legend.codes.index(code) for code in codes]
        return Legend(default_legend.codes, default_legend.names, colours), indices

    def _look_up_codes(self, legend: Legend, has_user_codes: bool) -> list[int]:
        """Return each class's new code: by its code if no name contradicts that, else by name."""
        is_applied = tuple(map(self.names.get, legend.codes)) == legend.names
        if has_user_codes and is_applied:
            return list(legend.codes)
        table: dict[int | str, int] = {
            make_name_key(name): code for code, name in self.names.items()
        }
        table |= {row.label: row.code for row in self.rows}
        labels = map(_parse_label, legend.names)
        by_name = {index: table[label] for index, label in enumerate(labels) if label in table}
        by_code = {index: table[code] for index, code in enumerate(legend.codes) if code in table}
        codes = by_code if has_user_codes and is_match_consistent(by_name, by_code) else by_name
        if unmatched := [name for index, name in enumerate(legend.names) if index not in codes]:
            raise InputError(
                f"{self.file_name} has no line for {', '.join(unmatched)}. Add one for each class, "
                "with its name in the column 'label'."
            )
        return list(codes.values())


def resolve_map_legend(model_legend: Legend, path: PathLike | None) -> tuple[Legend, list[int]]:
    """Return the legend of a map, given its model's legend and an optional legend file.

    If the file merges classes, the second result is the map's index for each of the model's
    classes. Otherwise it is empty, and the legend keeps the model's class order.
    """
    if path is None:
        return model_legend, []
    legend, indices = LegendTable.read(path).apply(model_legend)
    if len(legend) < len(model_legend):
        return legend, indices
    return legend.select(indices), []


def _read_records(path: str) -> list[_Record]:
    """Read the non-empty rows below the header, with the first delimiter that yields a header."""
    file_name = redact_urls(path)
    text = _read_text(path)
    for delimiter in ",;\t":
        records = _parse_records(file_name, text, delimiter)
        if records is not None:
            return records
    raise InputError(
        f"{file_name} has no header with the columns 'code' and 'name'. Start it with: "
        "label,code,name,colour"
    )


def _read_text(path: str) -> str:
    file_name = redact_urls(path)
    try:
        with filesystem.open_bytes(path) as file:
            content = file.read(MAX_LEGEND_BYTES + 1)
        if len(content) > MAX_LEGEND_BYTES:
            raise InputError(
                f"{file_name} exceeds the limit of {MAX_LEGEND_BYTES:,} bytes for a legend. Pass "
                "`legend` a CSV with one line for each class."
            )
        return content.decode("utf-8-sig")
    except (FileNotFoundError, IsADirectoryError):
        raise InputError(f"There is no legend file at {file_name}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file_name} is not UTF-8 text. Save it again as CSV UTF-8.") from None


def _parse_records(file_name: str, text: str, delimiter: str) -> list[_Record] | None:
    """Split `text` into records, or return None if it has no header with this `delimiter`.

    Rows above the first header are ignored, and so are repeated headers.
    """
    reader = csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise InputError(
            f"Line {reader.line_num} of {file_name} cannot be parsed as CSV: {error}. Pass "
            "`legend` a CSV with one line for each class."
        ) from None
    header: list[str] = []
    records = []
    for line_number, raw_cells in rows:
        cells = [normalize_name(cell) for cell in raw_cells]
        columns = [_COLUMNS_BY_HEADING.get(make_name_key(cell), "") for cell in cells]
        is_header = {"code", "name"} <= set(columns)
        if is_header and not header:
            header = columns
            if duplicates := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{file_name} has two columns named {duplicates[0]}. Delete one.")
        if not header:
            continue
        if any(name and "\n" in cell for name, cell in zip(header, raw_cells, strict=False)):
            raise InputError(
                f"A cell that ends on line {line_number} of {file_name} spans several lines. Close "
                "its quotation mark, or remove the line break."
            )
        if any(cells[len(header) :]):
            raise InputError(
                f"Line {line_number} of {file_name} has more cells than the header. Put quotation "
                f"marks around a cell that holds {delimiter!r}."
            )
        if any(cells) and not is_header:
            records.append((line_number, dict(zip(header, cells, strict=False))))
    return records if header else None


def _parse_row(file_name: str, line_number: int, cells: dict[str, str]) -> _Row:
    def build_error(column: str, actual: str, expected: str) -> InputError:
        return InputError(
            f"Line {line_number} of {file_name} has the {column} {actual[:60]!r}; "
            f"expected {expected}."
        )

    code_text = cells.get("code", "")
    code = parse_integer(code_text)
    if code is None or not 0 <= code <= MAX_CODE:
        raise build_error("code", code_text, f"an integer from 0 to {MAX_CODE}")
    colour_text = cells.get("colour") or _join_rgb_cells(cells)
    colour = _parse_colour(colour_text)
    if colour_text and not colour:
        raise build_error("colour", colour_text, "one such as #1f6e35 or 31 110 53")
    label = _parse_label(cells["label"]) if cells.get("label") else code
    return _Row(line_number, label, code, cells.get("name", ""), colour)


def _join_rgb_cells(cells: dict[str, str]) -> str:
    """Join the cells `red`, `green` and `blue` with spaces, writing 31.0 as 31."""
    texts = (cells.get(column, "") for column in _RGB_COLUMNS)
    channels = (text if (number := parse_integer(text)) is None else str(number) for text in texts)
    return " ".join(channels).strip()


def _parse_label(text: str) -> int | str:
    """Return the code that `text` spells, or else `text` as a normalized name."""
    code = parse_integer(text)
    return make_name_key(text) if code is None else code


def _parse_colour(text: str) -> Colour | None:
    """Parse "#1f6e35", "31 110 53" or "rgb(31, 110, 53)". Return None for other text."""
    if match := re.fullmatch("#?([0-9a-f]{6})", text.lower()):
        red, green, blue = bytes.fromhex(match[1])
        return red, green, blue
    if match := re.fullmatch(r"(?:rgb)?\(?(\d+)[ ,;]+(\d+)[ ,;]+(\d+)\)?", text.lower()):
        red, green, blue = map(int, match.groups())
        return (red, green, blue) if max(red, green, blue) < 256 else None
    return None


def _check_conflicts(file_name: str, rows: list[_Row]) -> None:
    """Raise an error for the first two rows that contradict each other, in linear time."""
    first_rows: dict[tuple[str, int | str], _Row] = {}
    for row in rows:
        for key in _list_conflict_keys(row):
            first_row = first_rows.setdefault(key, row)
            if conflict := _describe_conflict(first_row, row):
                raise InputError(
                    f"Lines {first_row.line_number} and {row.line_number} of {file_name} give "
                    f"{conflict}. Correct one."
                )


def _list_conflict_keys(row: _Row) -> list[tuple[str, int | str]]:
    """Return the keys of which `row` must share one with any row that it conflicts with."""
    keys = [("label", row.label)]
    if row.name:
        keys += [("name", make_name_key(row.name)), ("named code", row.code)]
    if row.colour:
        keys.append(("coloured code", row.code))
    return keys


def _describe_conflict(first: _Row, second: _Row) -> str | None:
    are_named = first.name and second.name
    is_same_name = make_name_key(first.name) == make_name_key(second.name)
    if first.code != second.code:
        if first.label == second.label:
            return f"the label {first.label!r} two codes"
        return f"the name {first.name!r} two codes" if are_named and is_same_name else None
    if are_named and not is_same_name:
        return f"the code {first.code} two names"
    if first.colour and second.colour and first.colour != second.colour:
        return f"the code {first.code} two colours"
    return None
