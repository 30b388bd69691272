"""The labelled data sets, as `docs/benchmarks.md` describes them."""

from pathlib import Path

import numpy as np
import rasterio

import mrhmm_geo as mg
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.metrics import Evaluation

DENSE_DATASETS = "dubai", "naip", "landcoverai", "xbd"
POLYGON_DATASETS = "dubai", "naip"
UNLABELLED = 255


def get_label_arguments(split: Path, kind: str) -> dict:
    """Return the arguments of `train` for the `kind` `rasters`, `polygons` or `teacher`."""
    if kind == "rasters":
        return {"labels": split / "labels"}
    arguments = {"labels": split / "polygons.gpkg", "field": "code"}
    return arguments | {"teacher": "pretrained"} if kind == "teacher" else arguments


def load_chips(split: Path, kind: str = "rasters") -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each image of a split with its labels as class indices."""
    mosaic = scan_mosaic(split / "images")
    labels = open_labels(georeference=mosaic.georeference, **get_label_arguments(split, kind))
    return [(mosaic.read(window)[0], labels.read(window)) for _, window in mosaic.footprints]


def score_maps(references: list[np.ndarray], maps: list[np.ndarray]) -> Evaluation:
    pairs = np.concatenate(
        [
            t[t != UNLABELLED].astype(np.uint16) * 256 + m[t != UNLABELLED]
            for t, m in zip(references, maps, strict=True)
        ]
    )
    counts = np.bincount(pairs.astype(np.uint16), minlength=256 * 256).reshape(256, 256)
    classes = np.flatnonzero(counts.any(axis=0) | counts.any(axis=1))
    return Evaluation(counts[np.ix_(classes, classes)], list(map(str, classes)))


def format_scores(evaluation: Evaluation) -> str:
    return f"{100 * evaluation.error:.1f} / {100 * evaluation.mean_iou:.1f}"


def make_transform(row: int, column: int) -> rasterio.Affine:
    return rasterio.Affine(1, 0, 300_000 + column, 0, -1, 2_700_000 - row)


def write_raster(path: Path, pixels: np.ndarray, **options) -> Path:
    """Write `pixels` (band, y, x) as a GeoTIFF with pixels of 1 m."""
    options = {
        "crs": "EPSG:32640",
        "transform": make_transform(0, 0),
        "tiled": True,
        "compress": "zstd",
        "zstd_level": 1,
        "blockxsize": 512,
        "blockysize": 512,
        "photometric": "minisblack",
    } | options
    count, height, width = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **options
    ) as f:
        f.write(pixels)
    return path


def write_vrt(
    path: Path, shape: tuple[int, int], sources: list[tuple[Path, int, int, int]]
) -> Path:
    """Write an RGB mosaic of square `sources`, each a path, a row, a column and a side."""

    def format_sources(band: int) -> str:
        return "".join(
            f"<SimpleSource><SourceFilename>{file}</SourceFilename><SourceBand>{band}</SourceBand>"
            f'<SrcRect xOff="0" yOff="0" xSize="{n}" ySize="{n}"/>'
            f'<DstRect xOff="{x}" yOff="{y}" xSize="{n}" ySize="{n}"/></SimpleSource>'
            for file, y, x, n in sources
        )

    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{b}">{format_sources(b)}</VRTRasterBand>'
        for b in (1, 2, 3)
    )
    transform = ",".join(map(str, make_transform(0, 0).to_gdal()))
    path.write_text(
        f'<VRTDataset rasterXSize="{shape[1]}" rasterYSize="{shape[0]}"><SRS>EPSG:32640</SRS>'
        f"<GeoTransform>{transform}</GeoTransform>{bands}</VRTDataset>"
    )
    return path


def read_corner(path: Path, side: int) -> np.ndarray:
    with rasterio.open(path) as dataset:
        return dataset.read(window=((0, side), (0, side)))


def train_model(data: Path, name: str, work_directory: Path) -> Path:
    """Return the path of a data set's default model, and train it unless it exists."""
    path, split = work_directory / f"{name}.npz", data / name / "train"
    if not path.exists():
        mg.train(split / "images", split / "labels", path)
    return path
