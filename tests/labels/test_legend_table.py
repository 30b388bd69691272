"""Parsing a legend file, and applying it to a legend."""

import pytest

import mrhmm_geo as mg
from mrhmm_geo.errors import InputError
from mrhmm_geo.labels.legend_table import MAX_LEGEND_BYTES, LegendTable
from mrhmm_geo.legend import Legend

TREES = Legend.from_names({1: "lake", 2: "oak", 3: "pine"})


def write_legend(directory, text):
    (directory / "legend.csv").write_bytes(text.encode())
    return directory / "legend.csv"


@pytest.mark.parametrize(
    "text",
    [
        "label,code,name,colour\noak,310,Forêt,#010203\npine,310,,\nlake,5,Eau,\nice,9,Glace,",
        "\ufeffOurs\r\n\r\nName;Color;Code;Label;x\r\n"
        "Forêt;1,2,3;310,0; OAK\r\n;;310;pine\r\nEau;;5;lake",
        "label\tcode\tname\tcolour\n2\t310\tForêt\t010203\n3\t310\tforêt\n1\t5\tEau\n\t\t\n",
        "label,code,name,Red,Green,Blue\noak,310,Forêt,1.0,2,3\npine,310,,,,\nlake,5,Eau,0,0,255",
    ],
)
def test_apply_merges_labels_that_share_a_code(tmp_path, text):
    table = LegendTable.read(write_legend(tmp_path, text))
    legend, indices = table.apply(TREES)
    assert (legend.codes, legend.names, indices) == ((5, 310), ("Eau", "Forêt"), [0, 1, 1])
    assert legend.colours[1] == (1, 2, 3)
    assert table.apply(legend) == (legend, [0, 1])


def test_apply_swaps_codes_only_once(tmp_path):
    table = LegendTable.read(write_legend(tmp_path, "label,code,name\n1,2,a\n2,1,b"))
    legend, indices = table.apply(Legend.from_names({1: "1", 2: "2"}))
    assert indices == [1, 0]
    assert table.apply(legend) == (legend, [0, 1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("oak,1,Wood", "no header"),
        ("label,code,name\noak,1,Wood\npien,1,\nlake,2,Lake", "no line for pine"),
        ("code,name\n1,Water\n2,Pine\n3,Oak", "no line for lake"),
        ("label,code,name\noak,1,Wood\npine,1,Pine", "Lines 2 and 3.*code 1 two names"),
        ("label,code,name\noak,1,Wood\nOak,2,Oak", "label 'oak' two codes"),
        ("label,code,name\noak,1,Wood\npine,2,Wood", "name 'Wood' two codes"),
        ("label,code,name\noak,1.5,Wood", "Line 2.*code '1.5'"),
        ("label,code,name\noak,1,", "code 1 no name"),
        ("label,code,name\noak,1,Wood, old", "more cells"),
        ("label,code,name,colour\noak,1,Wood,green", "colour 'green'"),
        ('label,code,name\nlake,2,a\npine,1,\noak,1,"Wood\nash,1,', "quotation mark"),
    ],
)
def test_read_rejects_an_invalid_table(tmp_path, text, cause):
    with pytest.raises(mg.InputError, match=cause):
        LegendTable.read(write_legend(tmp_path, text)).apply(TREES)


@pytest.mark.parametrize(
    ("size", "message"), [(MAX_LEGEND_BYTES + 1, "exceeds the limit"), (200_000, "parsed as CSV")]
)
def test_read_rejects_an_oversized_file(tmp_path, size, message):
    (tmp_path / "a.csv").write_bytes(b"x" * size)
    with pytest.raises(InputError, match=message):
        LegendTable.read(tmp_path / "a.csv")
