"""Jobs whose new imagery shifts the class areas, everywhere or locally."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from models import CLASS_MEANS, LEGEND, TEXTURE_AMPLITUDES, train_small_model
from mosaics import TRANSFORM, write_mosaic_file
from rasterio import warp
from scipy.ndimage import gaussian_filter
from servers import BUCKET, run_s3_server

import mrhmm_geo as mg
from mrhmm_geo.jobs import class_shift_gate
from mrhmm_geo.legend import Legend
from mrhmm_geo.maps import metadata
from mrhmm_geo.window import Window

pytestmark = pytest.mark.slow

WATER, FOREST, FIELD = range(3)
SHAPE = 640, 768
FILE_WINDOWS = list(Window.from_shape(SHAPE).iter_tiles(320, 256))


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A job that has not run yet, with the imagery of `generate_classes()`."""
    monkeypatch.chdir(tmp_path)
    train_small_model().save("model.npz")
    write_imagery(generate_classes())
    return {"images": "ortho", "model": "model.npz", "output": "map.tif"}


def generate_classes(forest_fraction=0.3, shape=SHAPE):
    """Return class indices (y, x): patches of forest in fields."""
    values = gaussian_filter(np.random.default_rng(0).normal(size=shape), 10)
    return np.where(values < np.quantile(values, forest_fraction), FOREST, FIELD)


def render_pixels(classes):
    rng = np.random.default_rng(1)
    texture = rng.normal(size=classes.shape) * TEXTURE_AMPLITUDES[classes]
    pixels = CLASS_MEANS.T[:3, classes] + texture + rng.normal(0, 14, (3, *classes.shape))
    return pixels.clip(1, 255).astype(np.uint8)


def write_imagery(classes, indices=range(6)):
    pixels = render_pixels(classes)
    for index in indices:
        window = FILE_WINDOWS[index]
        path = Path(f"ortho/{index}.tif")
        write_mosaic_file(path, pixels[:, *window.slices], window.top, window.left)


def write_single_file(pixels, crs, transform):
    with rasterio.open(
        "single.tif", "w", "GTiff", *pixels.shape[:0:-1], 3, crs, transform, "uint8", 0
    ) as dataset:
        dataset.write(pixels)
    return {"images": "single.tif"}


def write_legend(codes, names):
    rows = zip(LEGEND.codes, codes, names, strict=True)
    lines = ["label,code,name", *(f"{label},{code},{name}" for label, code, name in rows)]
    Path("legend.csv").write_text("\n".join(lines))
    return {"legend": "legend.csv"}


def parse_fractions(result, name="forest"):
    """Return the old and the new percentage of the class `name` in the reason of a held map."""
    assert result.status == "held"
    match = re.search(rf"class {name} \w+ from ([\d.]+)% to ([\d.]+)%", result.map.held)
    return float(match[1]), float(match[2])


@pytest.fixture
def sampled_windows(monkeypatch):
    """The windows that the gate classifies."""
    windows = []
    classify_window = class_shift_gate.classify_window

    def record_window(source, window, *arguments):
        windows.append(window)
        return classify_window(source, window, *arguments)

    monkeypatch.setattr(class_shift_gate, "classify_window", record_window)
    return windows


@pytest.mark.parametrize("store", [None, "features.zarr"])
@pytest.mark.parametrize("percentage", [20, 45])
def test_class_shift_gate_holds_a_class_that_shrinks_or_grows(job, percentage, store):
    mg.run(job | {"store": store})
    published = Path("map.tif").read_bytes()
    write_imagery(generate_classes(percentage / 100))
    result = mg.run(job | {"store": store})
    assert parse_fractions(result) == pytest.approx((30, percentage), abs=2)
    assert Path("map.tif").read_bytes() == published


def test_class_shift_gate_reports_the_reason_with_a_hint(job):
    mg.run(job)
    write_imagery(generate_classes(0.1))
    reason = mg.run(job).map.held
    assert "max_class_shift allows 22%" in reason
    assert "initial_model" in reason
    assert "`skip_gates=True`" in reason
    assert json.loads(Path("map.summary.json").read_text())["map"]["held"] == reason
    assert "class forest shrinks" in Path("map.report.html").read_text()


@pytest.mark.parametrize(
    ("keys", "options"),
    [({"max_class_shift": 1}, {}), ({"max_class_shift": 0.8}, {}), ({}, {"skip_gates": True})],
)
def test_class_shift_gate_holds_every_rerun_until_overridden(job, keys, options):
    mg.run(job)
    write_imagery(generate_classes(0.1))
    reason = mg.run(job).map.held
    rerun = mg.run(job)
    assert (rerun.status, rerun.map.held, rerun.map.tiles_run) == ("held", reason, 0)
    result = mg.run(job | keys, **options)
    assert (result.status, result.map.tiles_run) == ("published", 0)
    assert mg.run(job).status == "up to date"


def test_class_shift_gate_is_not_evaluated_in_a_dry_run(job, sampled_windows):
    mg.run(job)
    write_imagery(generate_classes(0.1))
    assert mg.run(job, dry_run=True).status == "planned"
    assert not sampled_windows


def test_class_shift_gate_accepts_a_small_shift(job):
    mg.run(job)
    write_imagery(generate_classes(0.26))
    assert mg.run(job).status == "published"


def test_class_shift_gate_accepts_a_flood_over_a_third(job):
    mg.run(job)
    classes = generate_classes()
    classes[135:505, 163:605] = WATER
    write_imagery(classes)
    assert mg.run(job).status == "published"


def test_class_shift_gate_accepts_two_replaced_files_without_sampling(job, sampled_windows):
    mg.run(job)
    write_imagery(generate_classes(0), indices=(1, 4))
    assert mg.run(job).status == "published"
    assert not sampled_windows


@pytest.mark.parametrize("replaced_indices", [(), (2,)])
def test_class_shift_gate_accepts_another_model_for_the_same_imagery(job, replaced_indices):
    mg.run(job)
    swapped_legend = Legend.from_names({1: "water", 2: "field", 5: "forest"})
    replace(train_small_model(), legend=swapped_legend).save("swapped.npz")
    job["model"] = "swapped.npz"
    write_imagery(generate_classes(), replaced_indices)
    result = mg.run(job)
    assert result.status == "published"
    assert {row["name"]: row["change"] for row in result.area_change}["forest"] > 1


def test_class_shift_gate_compares_only_the_shared_area(job):
    mg.run(job)
    added_pixels = render_pixels(generate_classes(0.9, (1280, 768)))
    write_mosaic_file(Path("ortho/added.tif"), added_pixels, -333, -768)
    write_imagery(generate_classes())
    assert mg.run(job).status == "published"


def test_class_shift_gate_finds_a_collapse_that_added_imagery_offsets(job):
    mg.run(job)
    write_mosaic_file(Path("ortho/added.tif"), render_pixels(generate_classes(0.5)), -33, -768)
    write_imagery(generate_classes(0.1))
    assert parse_fractions(mg.run(job)) == pytest.approx((30, 10), abs=2)


def test_class_shift_gate_ignores_imagery_outside_the_area_of_interest(job):
    mg.run(job)
    classes = generate_classes(0)
    classes[:, :400] = generate_classes()[:, :400]
    write_imagery(classes)
    aoi = *(TRANSFORM @ (10, 640)), *(TRANSFORM @ (400, 0))
    assert mg.run(job | {"aoi": aoi, "max_loss": 1}).status == "published"


def test_class_shift_gate_accepts_a_tiny_mosaic(job):
    for fraction in 0.3, 0.05:
        pixels = render_pixels(generate_classes(fraction, (256, 256)))
        result = mg.run(job | write_single_file(pixels, "EPSG:32617", TRANSFORM))
        assert result.status == "published"


@pytest.mark.parametrize(
    ("key", "values"),
    [("min_area", (0, 1000)), ("min_area", (1000, 0)), ("effort", ("balanced", "fast"))],
)
def test_class_shift_gate_accepts_other_settings_for_new_imagery(job, key, values):
    for value in values:
        write_imagery(generate_classes(0.1))
        result = mg.run(job | {key: value})
        assert result.status == "published"
    assert abs({row["name"]: row["change"] for row in result.area_change}["forest"]) > 0.3


def test_class_shift_gate_matches_renamed_and_merged_classes(job):
    mg.run(job)
    write_imagery(generate_classes())
    assert mg.run(job | write_legend((5, 1, 5), ("open", "wood", "open"))).status == "published"
    write_imagery(generate_classes(0.1))
    assert parse_fractions(mg.run(job)) == pytest.approx((30, 10), abs=2)


def test_class_shift_gate_ignores_a_shift_between_merged_classes(job):
    mg.run(job)
    write_imagery(generate_classes(0.1))
    assert mg.run(job | write_legend((1, 2, 2), ("water", "land", "land"))).status == "published"


@pytest.mark.parametrize(("fraction", "expected"), [(0.3, "published"), (0.1, "held")])
def test_class_shift_gate_aligns_another_crs_and_pixel_size(job, fraction, expected):
    mg.run(job)
    left, bottom, right, top = warp.transform_bounds(
        "EPSG:32617", "EPSG:32618", *(TRANSFORM @ (0, SHAPE[0])), *(TRANSFORM @ (SHAPE[1], 0))
    )
    transform = Affine(0.8, 0, left, 0, -0.8, top)
    classes = np.full((int((top - bottom) / 0.8), int((right - left) / 0.8)), WATER, np.uint8)
    warp.reproject(
        generate_classes(fraction).astype(np.uint8),
        classes,
        src_transform=TRANSFORM,
        src_crs="EPSG:32617",
        dst_transform=transform,
        dst_crs="EPSG:32618",
    )
    job |= write_single_file(render_pixels(classes), "EPSG:32618", transform)
    result = mg.run(job | {"max_loss": 0.5})
    assert result.status == expected
    assert ("class forest shrinks" in str(result)) == (expected == "held")


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(("shape", "expected"), [(SHAPE, "held"), ((700, 800), "published")])
def test_class_shift_gate_aligns_imagery_without_georeference_by_shape(job, shape, expected):
    mg.run(job | write_single_file(render_pixels(generate_classes()), None, None))
    job |= write_single_file(render_pixels(generate_classes(0.1, shape)), None, None)
    assert mg.run(job).status == expected


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_class_shift_gate_reads_the_record_of_a_previous_release(job, release, monkeypatch):
    stored = metadata.read_record(Path(__file__).parents[1] / "stored" / release / "map.tif")
    serialize_record = metadata.serialize_record

    def serialize_old_keys(record, legend):
        settings = {key: record["settings"][key] for key in stored["settings"]}
        old_record = {key: value for key, value in record.items() if key in stored}
        return serialize_record(old_record | {"settings": settings}, legend)

    with monkeypatch.context() as patch:
        patch.setattr(metadata, "serialize_record", serialize_old_keys)
        mg.run(job)
    assert "imagery_sample" not in metadata.read_record("map.tif")
    write_imagery(generate_classes(0.1))
    assert parse_fractions(mg.run(job)) == pytest.approx((30, 10), abs=2)


def test_class_shift_gate_reads_a_published_map_in_s3(job):
    with run_s3_server():
        job |= {"output": f"s3://{BUCKET}/map.tif", "work_dir": "work"}
        mg.run(job)
        write_imagery(generate_classes(0.1))
        assert parse_fractions(mg.run(job)) == pytest.approx((30, 10), abs=2)


def test_class_shift_gate_classifies_its_sample_on_a_cluster(job, local_client):
    mg.run(job)
    write_imagery(generate_classes(0.1))
    assert parse_fractions(mg.run(job)) == pytest.approx((30, 10), abs=2)


def test_class_shift_gate_lets_overwrite_replace_a_damaged_map(job):
    mg.run(job)
    content = bytearray(Path("map.tif").read_bytes())
    content[-4000:] = bytes(4000)
    Path("map.tif").write_bytes(content)
    write_imagery(generate_classes())
    assert mg.run(job, overwrite=True).status == "published"


@pytest.mark.parametrize(("fraction", "expected"), [(0.3, 64), (0.1, 384)])
def test_class_shift_gate_classifies_a_bounded_sample(job, sampled_windows, fraction, expected):
    shutil.rmtree("ortho")
    for forest_fraction in 0.3, fraction:
        pixels = np.tile(render_pixels(generate_classes(forest_fraction)), (4, 4))
        write_mosaic_file(Path("ortho/large.tif"), pixels)
        mg.run(job)
    assert len(sampled_windows) == expected
