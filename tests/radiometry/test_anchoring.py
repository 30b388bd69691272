"""The radiometric sample and its correction do not depend on the corner of the mosaic."""

import numpy as np
import pytest
from models import generate_scene
from rasters import make_noise, make_transform, write_raster

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.radiometry.anchoring import draw_cells
from mrhmm_geo.radiometry.estimation import estimate_radiometry, plan_reads, sample_patches
from mrhmm_geo.radiometry.model import RadiometricModel
from mrhmm_geo.radiometry.sample import MosaicSample, PatchSample
from mrhmm_geo.storage.input_cache import InputCache
from mrhmm_geo.window import Window


@pytest.fixture(scope="module")
def model():
    pixels, _ = generate_scene(512, 512, 0)
    return RadiometricModel.fit([draw_cells(pixels, np.ones((512, 512), bool), (0, 0), 8, 4096)])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_draw_cells_returns_every_valid_cell_of_the_global_grid(dtype):
    pixels = make_noise((3, 40, 50), dtype)
    valid = np.ones((40, 50), bool)
    valid[12, 6] = False
    expected = {
        pixels[:, y : y + 8, x : x + 8].tobytes()
        for y in range(3, 33, 8)
        for x in range(6, 43, 8)
        if (y, x) != (11, 6)
    }
    cells = draw_cells(pixels, valid, (-2_700_003, 300_002), 8, 99)
    assert sorted(cell.tobytes() for cell in cells) == sorted(expected)


@pytest.mark.parametrize("shape", [(0, 50), (7, 50), (50, 2)])
def test_draw_cells_returns_no_cell_of_a_thin_window(shape):
    cells = draw_cells(make_noise((3, *shape)), np.ones(shape, bool), (5, 5), 8, 99)
    assert cells.shape == (0, 3, 8, 8)


def test_draw_cells_keeps_the_order_of_the_cells_that_a_crop_keeps():
    pixels = make_noise((3, 64, 64))
    valid = np.ones((64, 64), bool)
    cropped = draw_cells(pixels[:, 2:, 2:], valid[2:, 2:], (18, 42), 8, 20)
    valid[:2] = valid[:, :2] = False
    np.testing.assert_array_equal(cropped, draw_cells(pixels, valid, (16, 40), 8, 20))


@pytest.mark.parametrize("side", [1024, 2048, 4096, 5000])
@pytest.mark.parametrize("corner", [0, 64, -2_700_000])
def test_plan_reads_selects_the_same_squares_after_a_crop(side, corner):
    def list_global_windows(margin):
        offset = corner + margin, corner + margin
        reads = plan_reads([Window(0, 0, side - 2 * margin, side - 2 * margin)])
        interior = Window(2, 2, side - 2, side - 2).shift(corner, corner)
        return [read.find_window(offset).shift(*offset).intersect(interior) for read in reads]

    assert list_global_windows(2) == list_global_windows(0)


def test_select_patches_keeps_all_but_one_patch_for_a_new_file(model):
    vectors = np.random.default_rng(0).random((100, 1, 5), np.float32)
    vectors[50:] = 1
    files = [[PatchSample(cells, np.zeros((1, 3), bool))] for cells in vectors]
    before = MosaicSample(model, files[1:]).select_patches(np.arange(99), 20) + 1
    after = MosaicSample(model, files).select_patches(np.arange(100), 20)
    assert len(set(before) - set(after)) <= 1
    assert 4 <= np.count_nonzero(after >= 50) <= 16


def test_estimate_radiometry_keeps_samples_and_signatures_if_the_corner_moves(tmp_path, model):
    pixels = (generate_scene(512, 512, 1)[0] * 0.6).astype("uint8").clip(1)
    cache = InputCache()
    read_windows = []

    def read_window(source, window):
        read_windows.append(window)
        return source.read(window)

    def list_signatures():
        source = scan_mosaic(tmp_path)
        estimate = estimate_radiometry(source, model, Executor(workers=1), read_window, cache)
        (window,) = (window for name, window in source.footprints if name.endswith("a.tif"))
        return estimate.correction.crop(window).list_signatures()

    write_raster(tmp_path / "a.tif", pixels)
    expected = list_signatures()
    write_raster(tmp_path / "b.tif", pixels[:, :21, :21], transform=make_transform(-21, -21))
    assert list_signatures() == expected
    assert [window.shape for window in read_windows] == [(512, 512), (21, 21)]


def test_sample_patches_reads_adjoining_files_at_once(tmp_path, model):
    for index, column in enumerate([0, 50, 100, 151]):
        transform = make_transform(0, column)
        write_raster(tmp_path / f"{index}.tif", make_noise(seed=index), transform=transform)
    source = scan_mosaic(tmp_path)
    reads = plan_reads([window for _, window in source.footprints])
    widths = []

    def read_window(source, window):
        widths.append(window.shape[1])
        return source.read(window)

    samples = dict(sample_patches((source, reads), (model, read_window)))
    assert widths == [150, 50]
    for read in reads:
        ((_, expected),) = sample_patches((source, [read]), (model, read_window))
        assert samples[read].to_bytes() == expected.to_bytes()
