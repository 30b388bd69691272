"""Table formatting."""

import csv

from mrhmm_geo.tables import format_csv_table


def test_format_csv_table_escapes_formulas_but_not_numbers():
    numbers = ["-12", "+3.5", "-1e-3", "-.5"]
    formulas = ["-1+2", "=1", "@a", "-", "-12\n=1", "\t1", "+A1", "-inf"]
    text = format_csv_table(["id"], [[cell] for cell in [-7, *numbers, *formulas]])
    cells = [row["id"] for row in csv.DictReader(text.splitlines(keepends=True))]
    assert cells == ["-7", *numbers, *(f"'{formula}" for formula in formulas)]
