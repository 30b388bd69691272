"""How much a crop, an added file and the position of the blocks change a map and its error."""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from data import POLYGON_DATASETS, load_chips, score_maps, train_model, write_raster

import mrhmm_geo as mg
from mrhmm_geo.geo.alignment import find_aligned_window
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.tables import format_text_table
from mrhmm_geo.window import Window

CROP_WIDTH = 2
ADDED_SIDE = 201
TILE_SIZE = 1024


class Experiment:
    """Lossless copies of a data set's test images, which are classified in changed layouts."""

    def __init__(self, split: Path, model: Path, work_directory: Path) -> None:
        mosaic = scan_mosaic(split / "images")
        self.grid = mosaic.georeference
        self.windows = [window for _, window in mosaic.footprints]
        self.images, self.labels = zip(*load_chips(split), strict=True)
        self.model = mg.Model.load(model)
        self.work_directory = work_directory

    def write_file(self, path: Path, pixels: np.ndarray, top: int, left: int) -> None:
        transform = self.grid.transform @ Affine.translation(left, top)
        write_raster(path, pixels, transform=transform, crs=self.grid.crs)

    def write_mosaic(self, area: Window, shift: tuple[int, int] = (0, 0)) -> Path:
        """Write the part of the images in `area`, moved by `shift` pixels, to a new directory."""
        directory = Path(tempfile.mkdtemp(dir=self.work_directory))
        for index, (window, pixels) in enumerate(zip(self.windows, self.images, strict=True)):
            part = window.intersect(area)
            values = pixels[:, *part.relative_to(window).slices]
            self.write_file(directory / f"{index}.tif", values, *part.shift(*shift)[:2])
        return directory

    def classify(self, directory: Path, **options) -> mg.Summary:
        output = directory.with_suffix(".tif")
        return mg.classify(directory, self.model, output, overwrite=True, **options)

    def read_maps(self, summary: mg.Summary, shift: tuple[int, int] = (0, 0)) -> list[np.ndarray]:
        """Return the codes under each image, with nodata where the map does not cover it."""
        maps = []
        with rasterio.open(summary.output) as dataset:
            map_grid = Georeference(dataset.shape, dataset.transform, self.grid.crs)
            extent = find_aligned_window(map_grid, self.grid).shift(-shift[0], -shift[1])
            for window in self.windows:
                part = window.intersect(extent)
                top, left, bottom, right = part.relative_to(extent)
                codes = np.full(window.shape, self.model.legend.nodata)
                codes[part.relative_to(window).slices] = dataset.read(
                    1, window=((top, bottom), (left, right))
                )
                maps.append(codes)
        return maps

    def classify_area(self, area: Window, shift: tuple[int, int], **options) -> list[np.ndarray]:
        return self.read_maps(self.classify(self.write_mosaic(area, shift), **options), shift)

    def format_change(self, old: list[np.ndarray], new: list[np.ndarray], area: Window) -> str:
        """Return the percentage and the number of the pixels in `area` whose code differs."""
        changed_count = 0
        pixel_count = 0
        for window, old_codes, new_codes in zip(self.windows, old, new, strict=True):
            slices = window.intersect(area).relative_to(window).slices
            changed_count += np.count_nonzero(old_codes[slices] != new_codes[slices])
            pixel_count += old_codes[slices].size
        return f"{changed_count / pixel_count:.3%} ({changed_count:,} px)"

    def format_scores(self, maps: list[np.ndarray]) -> str:
        indices = [np.searchsorted(self.model.legend.codes, codes) for codes in maps]
        scores = score_maps(self.labels, indices)
        return f"{100 * scores.error:.2f} / {100 * scores.mean_iou:.2f}"


def measure_crop(experiment: Experiment, adapt: str) -> dict[str, str]:
    """Remove the mosaic's first rows and columns."""
    extent = experiment.grid.window
    area = extent._replace(top=CROP_WIDTH, left=CROP_WIDTH)
    margin = CROP_WIDTH + experiment.model.classifier.halo
    distant_area = extent._replace(top=margin, left=margin)
    uncropped = experiment.classify_area(extent, (0, 0), adapt=adapt)
    cropped = experiment.classify_area(area, (0, 0), adapt=adapt)
    title = f"Changed by the crop with adapt={adapt}"
    return {
        title: experiment.format_change(uncropped, cropped, area),
        f"{title}, beyond the halo": experiment.format_change(uncropped, cropped, distant_area),
    }


def measure_block_positions(experiment: Experiment) -> dict[str, str]:
    """Move the imagery against the blocks, so that they start at the mosaic's corner or near it."""
    extent = experiment.grid.window
    rows, columns = experiment.grid.block_offset
    anchored = experiment.classify_area(extent, (0, 0))
    at_corner = experiment.classify_area(extent, (-rows, -columns))
    shifted = experiment.classify_area(extent, (-rows - CROP_WIDTH, -columns - CROP_WIDTH))
    return {
        "Changed by moving the blocks with the crop": experiment.format_change(
            at_corner, shifted, extent
        ),
        "Error / mean IoU, blocks from the CRS": experiment.format_scores(anchored),
        "Error / mean IoU, blocks from the corner": experiment.format_scores(at_corner),
        "Error / mean IoU, blocks from the crop's corner": experiment.format_scores(shifted),
    }


def measure_added_file(experiment: Experiment) -> dict[str, str]:
    """Add a file above and left of the mosaic's corner, and classify with the kept tiles."""
    extent = experiment.grid.window
    directory = experiment.write_mosaic(extent)
    options = {"tile_size": TILE_SIZE, "keep_tiles": True}
    before = experiment.read_maps(experiment.classify(directory, **options))
    pixels = experiment.images[0][:, :ADDED_SIDE, :ADDED_SIDE]
    experiment.write_file(directory / "added.tif", pixels, -ADDED_SIDE, -ADDED_SIDE)
    summary = experiment.classify(directory, **options)
    after = experiment.read_maps(summary)
    fresh = experiment.read_maps(experiment.classify(directory, force=True))
    tile_count = summary.tiles_run + summary.tiles_reused
    return {
        "Tiles run for an added file": f"{summary.tiles_run} of {tile_count}",
        "Changed by the added file": experiment.format_change(before, after, extent),
        "Different from a fresh run": experiment.format_change(fresh, after, extent),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="keeps the models NAME.npz, which it trains once")
    parser.add_argument("--datasets", nargs="+", default=POLYGON_DATASETS)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    columns = []
    for name in arguments.datasets:
        model = train_model(arguments.data, name, arguments.work)
        with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
            experiment = Experiment(arguments.data / name / "test", model, Path(directory))
            columns.append(
                measure_crop(experiment, "auto")
                | measure_crop(experiment, "off")
                | measure_added_file(experiment)
                | measure_block_positions(experiment)
            )
    rows = ([title, *(column[title] for column in columns)] for title in columns[0])
    print(format_text_table(["", *arguments.datasets], rows))


if __name__ == "__main__":
    main()
