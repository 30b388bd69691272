"""Reading classes from the attribute fields of features."""

import json

import pytest
from labelled import (
    BOXES,
    GRID,
    open_features,
)
from rasters import to_map_coordinates, write_features

from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.legend import normalize_name


@pytest.mark.parametrize(
    ("values", "expected_codes", "names"),
    [
        (["forêt", "eau", "Étang"], (1, 2, 3), ("eau", "forêt", "Étang")),
        ([1.0, 2.0, 2.0], (1, 2), ("1", "2")),
        (["10", " 9", "9.0"], (9, 10), ("9", "10")),
        ([22531, 0, 255], (0, 255, 22531), ("0", "255", "22531")),
        (["Forest", "forest", "forest "], (1,), ("forest",)),
        (["ab", "ab", "\uff41\uff42"], (1,), ("ab",)),
        (["3.1", "1.1", "1.10"], (1, 2, 3), ("1.1", "1.10", "3.1")),
    ],
)
def test_read_label_layer_preserves_codes_and_names(tmp_path, values, expected_codes, names):
    legend = open_features(tmp_path, field="CLASS", **{"class": values}).legend
    assert (legend.codes, legend.names) == (expected_codes, names)


def test_read_label_layer_takes_names_or_codes_from_a_paired_field(tmp_path):
    fields = {"code": [7, 3, 7], "name": ["wood", "lake", "Wood"], "id": [1, 2, 3]}
    for field in "code", "name", None:
        labels = open_features(tmp_path, field=field, **fields)
        assert (labels.legend.codes, labels.legend.names) == ((3, 7), ("lake", "Wood"))
        assert labels.part_classes.tolist() == [1, 0, 1]


def test_read_label_layer_normalizes_whitespace_and_unicode(tmp_path):
    def open_geojson(names, field, encoding, newline, padding=""):
        features = [
            {"type": "Feature", "properties": {field: name}, "geometry": shape.__geo_interface__}
            for name, shape in zip(names, to_map_coordinates(BOXES, "EPSG:4326"), strict=True)
        ]
        collection = {"type": "FeatureCollection", "features": features}
        text = padding + json.dumps(collection, indent=1, ensure_ascii=False) + padding
        (path := tmp_path / f"{encoding}.geojson").write_text(text, encoding, newline=newline)
        return open_labels(path, GRID, field="name")

    clean = open_geojson(["forêt", "eau douce", "forêt"], "name", "utf-8", "\n")
    untidy = open_geojson(
        [" forêt", "eau  douce ", "fore\u0302t"], "Name ", "utf-8-sig", "\r\n", " \n"
    )
    assert untidy.legend == clean.legend
    assert untidy.compute_fingerprint() == clean.compute_fingerprint()


def test_class_names_lose_control_characters():
    assert normalize_name("\ufeff bare\x0bsoil\x01\uffff") == "bare soil"


def test_read_label_layer_keeps_arcgis_codes_colours_and_parts(tmp_path):
    fields = {"Classname": ["wood", "lake"], "Classvalue": [40, 7], "Count": [32, 16]}
    fields |= {"RED": [1, 4], "GREEN": [2, 5], "BLUE": [3, 6]}
    path = write_features(tmp_path / "a.shp", [BOXES[0] | BOXES[2], BOXES[1]], **fields)
    for field in "Classname", "Classvalue":
        labels = open_labels(path, GRID, field=field)
        assert (labels.legend.codes, labels.legend.colours) == ((7, 40), ((4, 5, 6), (1, 2, 3)))
        regions = labels.read_part_indices(GRID.window)[[2, 12, 22], [2, 12, 22]]
        assert [labels.footprints[index].top for index in regions] == [0, 10, 20]
        assert labels.part_classes[regions].tolist() == [1, 0, 1]
