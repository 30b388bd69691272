"""The description of a mosaic that the `info` command prints."""

import json

from rasters import make_noise, make_transform, write_raster

from mrhmm_geo.api.info import describe_mosaic


def test_describe_mosaic_counts_overlapping_pixels_once(tmp_path):
    for name, row, column in ("a", 0, 0), ("b", 20, 25), ("c", 99_960, 99_950):
        write_raster(
            tmp_path / f"{name}.tif", make_noise(), nodata=0, transform=make_transform(row, column)
        )
    description = describe_mosaic(tmp_path)
    metadata = json.loads(json.dumps(description.to_dict()))
    assert (metadata["files"], metadata["tiles"], metadata["faults"]) == (3, 2, [])
    assert metadata["covered_pixels"] == 3 * 2000 - 20 * 25
    assert metadata["missing"] == ["nodata 0"]
    assert "100,000 x 100,000 px, EPSG:32633" in str(description)


def test_describe_mosaic_lists_faults_instead_of_raising(tmp_path):
    write_raster(tmp_path / "a.tif", make_noise())
    write_raster(tmp_path / "b.tif", make_noise(), transform=make_transform(0, 50.4))
    description = describe_mosaic(tmp_path)
    assert description.metadata["width"] == 101
    assert "resample" in description.faults[0]
    (tmp_path / "a.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    assert "labels" in str(describe_mosaic(tmp_path / "a.geojson"))
    (tmp_path / "c.tif").write_text("no raster")
    assert "c.tif cannot be read" in str(describe_mosaic(tmp_path))
