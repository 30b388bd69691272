"""QGIS styles and their storage. `trials/qgis_styles.py` checks them in QGIS itself."""

import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from class_maps import generate_patches, write_class_map
from rasters import make_box
from servers import BUCKET, run_s3_server

from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.legend import Legend
from mrhmm_geo.maps import metadata, style_files, styles, vector_writer
from mrhmm_geo.storage import multipart

NAMES = "<b> & \"c\" 'd' -->", "[% 1 + 1 %]", "forêt"
LEGEND = Legend.from_names(dict(zip((0, 7, 300), NAMES, strict=True)))
NEW_LEGEND = Legend.from_names({1: "water", 2: "field", 3: "road"})
LABELS = [NAMES[0], "[\u200b% 1 + 1 %]", NAMES[2]]


@pytest.fixture
def publish_map(tmp_path_factory):
    def write_map(path, legend=LEGEND):
        source = tmp_path_factory.mktemp("source") / "classes.tif"
        class_map = ClassMap.open(write_class_map(source, generate_patches((20, 30)), legend))
        class_map.write(str(path), {}, "deflate", Executor(workers=1))

    return write_map


def write_polygon(path, legend=LEGEND):
    wkb = np.array([make_box(0, 0, 1, 1).wkb], object)
    features = vector_writer.Features(wkb, {"code": np.int32([7])})
    style = styles.build_polygon_style(legend)
    vector_writer.write_features(str(path), [features], "Polygon", None, {}, style)


def parse_labels(content):
    return [entry.get("label") for entry in ElementTree.fromstring(content).findall(".//*[@label]")]


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def test_map_style_has_one_entry_for_each_class(tmp_path, publish_map):
    publish_map(tmp_path / "map.v2.tif")
    entries = ElementTree.parse(tmp_path / "map.v2.qml").findall(".//paletteEntry")
    actual = [(int(each.get("value")), each.get("label"), each.get("color")) for each in entries]
    assert actual == list(zip(LEGEND.codes, LABELS, LEGEND.hex_colours, strict=True))


@pytest.mark.parametrize(("has_overrides", "expected"), [(True, [100, 101]), (False, [89, 100])])
def test_confidence_style_has_an_entry_for_overrides(has_overrides, expected):
    items = styles.build_confidence_style(has_overrides).findall(".//item")
    assert [int(item.get("value")) for item in items][-2:] == expected


def test_sample_style_has_class_names_only_in_its_menu():
    style = ElementTree.fromstring(
        style_files.serialize_style(styles.build_sample_style(NAMES), "")
    )
    menu = style.findall(".//field[@name='reference']//Option[@value]")
    assert tuple(option.get("value") for option in menu)[1:] == NAMES
    style.remove(style.find("fieldConfiguration"))
    assert "forêt" not in ElementTree.tostring(style, "unicode")


def test_publish_never_pairs_a_map_with_the_style_of_another(tmp_path, publish_map, monkeypatch):
    publish_map(path := tmp_path / "map.tif")
    original = Path.replace
    states = []

    def rename_and_record(source, target):
        original(source, target)
        labels = parse_labels(path.with_suffix(".qml").read_bytes())
        states.append((metadata.read_legend(path), tuple(labels)))

    monkeypatch.setattr(Path, "replace", rename_and_record)
    publish_map(path, NEW_LEGEND)
    assert states[-1] == (NEW_LEGEND, NEW_LEGEND.names)
    assert {state for state in states if state[1]} == {(LEGEND, tuple(LABELS)), states[-1]}


def test_publish_restores_the_style_if_the_map_is_not_committed(tmp_path, publish_map, monkeypatch):
    publish_map(tmp_path / "map.tif")
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    original = multipart._PartialFile.commit

    def raise_error_for_map(file):
        if file.path.endswith(".tif"):
            raise OSError("disk full")
        original(file)

    monkeypatch.setattr(multipart._PartialFile, "commit", raise_error_for_map)
    with pytest.raises(OSError, match="disk full"):
        publish_map(tmp_path / "map.tif", NEW_LEGEND)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


@pytest.mark.parametrize("replacement", [(b'opacity="1"', b'opacity="0"'), (b"mrhmm-geo", b"")])
def test_publish_keeps_an_edited_style(tmp_path, publish_map, caplog, replacement):
    publish_map(tmp_path / "map.tif")
    style_path = tmp_path / "map.qml"
    style_path.write_bytes(expected := style_path.read_bytes().replace(*replacement))
    publish_map(tmp_path / "map.tif")
    assert "new classes" not in caplog.text
    publish_map(tmp_path / "map.tif", NEW_LEGEND)
    assert "new classes" in caplog.text
    assert style_path.read_bytes() == expected


def test_publish_writes_no_style_that_would_apply_to_imagery(tmp_path, publish_map):
    (tmp_path / "scene.jp2").touch()
    publish_map(tmp_path / "scene.tif")
    assert not (tmp_path / "scene.qml").exists()


def test_saving_a_style_does_not_change_the_fingerprint_of_the_map(tmp_path, publish_map):
    publish_map(tmp_path / "map.tif")
    expected = ClassMap.open(tmp_path / "map.tif").compute_fingerprint()
    (tmp_path / "map.qml").write_text("<qgis/>")
    assert ClassMap.open(tmp_path / "map.tif").compute_fingerprint() == expected


def test_flatgeobuf_style_is_updated_unless_it_is_that_of_a_map(tmp_path, publish_map):
    publish_map(tmp_path / "map.tif")
    expected = (tmp_path / "map.qml").read_bytes()
    write_polygon(tmp_path / "map.fgb")
    assert (tmp_path / "map.qml").read_bytes() == expected
    for legend in LEGEND, NEW_LEGEND:
        write_polygon(tmp_path / "cover.fgb", legend)
    assert parse_labels((tmp_path / "cover.qml").read_bytes()) == list(NEW_LEGEND.names)


def test_geopackage_style_is_updated(tmp_path):
    for legend in NEW_LEGEND, LEGEND:
        write_polygon(path := tmp_path / "cover.gpkg", legend)
    [(style,)] = execute_sql(path, "SELECT styleQML FROM layer_styles WHERE useAsDefault")
    assert parse_labels(style) == LABELS
    assert vector_writer.read_unmodified_record(str(path))["features"] == 1


def test_geopackage_keeps_an_edited_style_as_its_default(tmp_path):
    write_polygon(path := tmp_path / "cover.gpkg")
    execute_sql(path, "UPDATE layer_styles SET styleQML = '<qgis/>'")
    for _ in range(2):
        write_polygon(path, NEW_LEGEND)
    rows = execute_sql(path, "SELECT styleQML = '<qgis/>', useAsDefault FROM layer_styles")
    assert rows == [(1, 1), (0, 0)]


@pytest.mark.slow
def test_styles_in_s3_are_updated_unless_edited(tmp_path, publish_map):
    url = f"s3://{BUCKET}"
    with run_s3_server() as s3:
        for legend in LEGEND, NEW_LEGEND:
            publish_map(f"{url}/map.tif", legend)
        assert parse_labels(s3.cat(f"{url}/map.qml")) == list(NEW_LEGEND.names)
        s3.pipe(f"{url}/map.qml", b"<qgis/>")
        publish_map(f"{url}/map.tif")
        assert s3.cat(f"{url}/map.qml") == b"<qgis/>"
        assert s3.list_multipart_uploads(BUCKET) == []

        write_polygon(path := tmp_path / "cover.gpkg")
        execute_sql(path, "UPDATE layer_styles SET styleQML = '<qgis/>'")
        s3.pipe(f"{url}/cover.gpkg", path.read_bytes())
        write_polygon(f"{url}/cover.gpkg")
        path.write_bytes(s3.cat(f"{url}/cover.gpkg"))
    rows = execute_sql(path, "SELECT styleQML FROM layer_styles WHERE useAsDefault")
    assert rows == [("<qgis/>",)]
