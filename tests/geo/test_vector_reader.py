"""Reading vector files and archives, and detecting data that GDAL would drop."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from labelled import BOX_NAMES, BOXES, GRID, read_box_names, write_point_table
from rasters import write_features

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.vector_reader import read_layer
from mrhmm_geo.labels.opening import open_labels

EDITOR_SCRIPT = """
import sqlite3, sys
file = sqlite3.connect(sys.argv[1], isolation_level=None)
file.executescript("PRAGMA journal_mode=WAL; DELETE FROM a WHERE fid = 3")
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("name", ["a.shp", "deep/er/a.shp", "a.gpkg"])
def test_open_finds_a_vector_file_in_an_archive(tmp_path, kind, name):
    (path := tmp_path / "in" / name).parent.mkdir(parents=True)
    write_features(path, BOXES, name=BOX_NAMES)
    for extra_name in "readme.txt", f"._{path.name}":
        path.with_name(extra_name).write_text("no features")
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path / "in")
    labels = open_labels(archive, GRID)
    assert read_box_names(labels) == BOX_NAMES
    assert labels.paths == [archive]


def test_open_reads_a_single_file_archive_and_rejects_a_truncated_one(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.write(write_point_table(tmp_path, "lon,lat,class", "{x},{y},{name}"), "forêts.csv")
    assert read_box_names(open_labels(path, GRID)) == BOX_NAMES
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match="cannot be read as a zip archive"):
        open_labels(path, GRID)


def test_read_rejects_a_wrong_cpg_with_a_working_hint(tmp_path):
    path = write_features(tmp_path / "a.shp", BOXES, name=["pr?", "eau", "eau"])
    dbf = tmp_path / "a.dbf"
    dbf.write_bytes(dbf.read_bytes().replace(b"pr?", "pré".encode("latin-1")))
    with pytest.raises(InputError, match=r"a\.shp.*not UTF-8.*a\.cpg"):
        open_labels(path, GRID)
    (tmp_path / "a.cpg").write_text("1252")
    assert open_labels(path, GRID).legend.names == ("eau", "pré")


def test_read_detects_skipped_geojson_features(tmp_path):
    path = write_features(tmp_path / "a.geojson", BOXES, kind=[1, 2, 1])
    collection = json.loads(path.read_text())
    del collection["features"][1]["type"]
    path.write_text(json.dumps(collection))
    with pytest.raises(InputError, match="3 features, of which only 2"):
        open_labels(path, GRID)


@pytest.mark.slow
def test_read_includes_edits_in_the_write_ahead_log(tmp_path):
    path = write_features(tmp_path / "a.gpkg", BOXES, kind=[1, 2, 1])
    before = open_labels(path, GRID)
    # The editor is a separate process, because two SQLite copies in one process share no locks.
    command = [sys.executable, "-c", EDITOR_SCRIPT, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as editor:
        editor.stdout.readline()
        after = open_labels(path, GRID)
        assert read_box_names(after) == ["1", "2", None]
        assert f"{path}-wal" in after.paths
        assert after.compute_fingerprint() != before.compute_fingerprint()
    assert open_labels(path, GRID).compute_fingerprint() == after.compute_fingerprint()


def test_read_rejects_a_truncated_or_incomplete_shapefile(tmp_path):
    path = write_features(tmp_path / "a.shp", [*BOXES, None], name=[*BOX_NAMES, "eau"])
    assert read_box_names(open_labels(path, GRID)) == BOX_NAMES
    complete = path.read_bytes()
    path.write_bytes(complete[:-100])
    with pytest.raises(InputError, match=r"a\.shp is truncated"):
        open_labels(path, GRID)
    path.write_bytes(complete)
    (tmp_path / "a.dbf").unlink()
    with pytest.raises(InputError, match=r"a\.shp has no \.dbf"):
        open_labels(path, GRID)


def test_open_rejects_coco_annotations(tmp_path):
    annotation = {"image_id": 1, "category_id": 1, "segmentation": [[1, 1, 9, 1, 9, 9]]}
    (tmp_path / "a.json").write_text(json.dumps({"images": [], "annotations": [annotation]}))
    with pytest.raises(InputError, match=r"not GeoJSON\. COCO.*as a mask"):
        open_labels(tmp_path / "a.json", GRID)


@pytest.mark.parametrize("suffix", ["gpkg", "shp", "geojson"])
@pytest.mark.parametrize("directory_name", ["new!", "a;b"])
def test_open_accepts_uri_delimiters_in_a_path(tmp_path, directory_name, suffix):
    (tmp_path / "plain").mkdir()
    write_features(tmp_path / "plain" / f"a.{suffix}", BOXES, kind=BOX_NAMES)
    directory = (tmp_path / "plain").rename(tmp_path / directory_name)
    assert read_box_names(open_labels(directory / f"a.{suffix}", GRID)) == BOX_NAMES


def test_read_layer_selects_exactly_one_layer(tmp_path):
    path = str(write_features(tmp_path / "a.gpkg", BOXES, layer="parcels"))
    write_features(path, BOXES[:1], layer="districts")
    layer, _ = read_layer(path, "Districts")
    assert layer.title == "districts"
    with pytest.raises(InputError, match="parcels, districts; expected one"):
        read_layer(path)
    with pytest.raises(InputError, match=r"no layer 'roads'\. Pass `layer`"):
        read_layer(path, "roads", has_layer_option=True)
