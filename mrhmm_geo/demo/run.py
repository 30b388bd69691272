"""The demo: a generated scene goes through every step."""

import hashlib
import io
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from affine import Affine
from matplotlib.figure import Figure
from rasterio import features

import mrhmm_geo as mg
from mrhmm_geo.demo.scene import CLASSES, generate
from mrhmm_geo.errors import InputError
from mrhmm_geo.jobs.cluster import connector
from mrhmm_geo.jobs.job_file import Cluster
from mrhmm_geo.options import PathLike, WriteOptions
from mrhmm_geo.storage.filesystem import replacing
from mrhmm_geo.storage.paths import is_remote, resolve
from mrhmm_geo.window import Window

log = logging.getLogger(__name__)

SHAPE = 1280, 2048
CRS, TRANSFORM = "EPSG:32632", Affine(0.5, 0, 612_000, 0, -0.5, 5_340_000)
_PIECES = [f"ortho/{name}.tif" for name in ("north-west", "north-east", "south-west", "south-east")]
_INPUTS = *_PIECES, "training.gpkg", "sketch.gpkg", "reference.tif"
_PATCHES = 7
_PICTURE = "demo.png"
_CLUSTER = {
    "class": "distributed.LocalCluster",
    "arguments": {"processes": False, "n_workers": 2, "threads_per_worker": 1},
}


def run_demo(output: PathLike, **writing: Unpack[WriteOptions]) -> str:
    """Fill the folder `output`, and return what to tell the user."""
    folder = DemoFolder(output, writing["overwrite"] is True)
    model_file, store, map, picture = (
        folder.path / name for name in ("model.npz", "features.zarr", "classes.tif", _PICTURE)
    )
    if not all(folder.owns(name) for name in _INPUTS):
        log.info("Generating a scene of %d x %d px.", *SHAPE[::-1])
        write_scene(folder, SHAPE)
    images = [folder.path / name for name in _PIECES]
    log.info("Training on its western half. The first run also compiles the kernels.")
    labels = folder.path / "training.gpkg"
    model = mg.train(images, labels, model_file, field="name", **writing)
    with connector(Cluster.model_validate(_CLUSTER)) as connect:
        client = connect().client
        mg.featurize(images, store, model=model, client=client, **writing)
        mg.classify(store, model, map, client=client, **writing)
    scores = mg.evaluate(map, folder.path / "reference.tif")
    with folder.writing(_PICTURE) as temporary:
        _draw(images, map, scores.accuracy).savefig(temporary, format="png", dpi=125)
    return (
        "On the eastern half, unseen in training (a generated scene is easier than a real one):\n"
        f"{scores}\n\nMap: {map}\nPicture: {picture}"
    )


class DemoFolder:
    """Knows the files that the demo wrote by their checksums, and replaces no others."""

    def __init__(self, path: PathLike, overwrite: bool = False) -> None:
        self.path = Path(resolve(path))
        if is_remote(path) or self.path.is_file():
            raise InputError("The demo needs a local folder. Choose another with -o.")
        self._list = self.path / ".mrhmm-geo-demo.json"
        self._checksums = json.loads(self._list.read_bytes()) if self._list.exists() else []
        for name in (*_INPUTS, _PICTURE):
            if (self.path / name).exists() and not overwrite and not self.owns(name):
                raise InputError(
                    f"{self.path / name} exists and is not the demo's own. Choose another folder "
                    "with -o, or pass --overwrite."
                )

    def owns(self, name: str) -> bool:
        return (self.path / name).is_file() and _checksum(self.path / name) in self._checksums

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with replacing(self.path / name) as temporary:
            yield temporary
            self._checksums = sorted({*self._checksums, _checksum(temporary)})
            with replacing(self._list) as listing:
                listing.write_text(json.dumps(self._checksums))


def write_scene(folder: DemoFolder, shape: tuple[int, int]) -> None:
    """Imagery in four files, polygons for the western half and a raster for the eastern."""
    pixels, classes = generate(*shape)
    (height, width), half = shape, shape[1] // 2
    for name, window in zip(_PIECES, Window.of(shape).tiles(height // 2, half), strict=True):
        with folder.writing(name) as temporary:
            _write_raster(temporary, pixels, window)
    with folder.writing("reference.tif") as temporary:
        _write_raster(temporary, classes[None], Window(0, half, height, width))
    outlines, codes = zip(*features.shapes(classes[:, :half], transform=TRANSFORM), strict=True)
    shapes = [shapely.geometry.shape(outline) for outline in outlines]
    _write_features(folder, "training", shapes, codes)
    _write_features(folder, "sketch", *_sketch(shapes, codes))


def _sketch(shapes: list, codes: Sequence[int]) -> tuple[list, list[int]]:
    """A few patches of each class, as a first attempt. The first has the class of the last."""
    rng, patches, kinds = np.random.default_rng(0), [], []
    for code in sorted(set(codes)):
        own = [shape for shape, its in zip(shapes, codes, strict=True) if its == code]
        inner = shapely.union_all(own).buffer(-1, join_style="mitre")
        west, south, east, north = shapely.total_bounds(own)
        spots = rng.uniform((west, south), (east, north), (5000, 2))
        for spot in spots[shapely.contains_xy(inner, *spots.T)][:_PATCHES]:
            parts = shapely.get_parts(inner & shapely.box(*spot - 6, *spot + 6))
            patches.append(parts[shapely.area(parts).argmax()])
            kinds.append(code)
    return patches, [kinds[-1], *kinds[1:]]


def _write_features(folder: DemoFolder, name: str, shapes: list, codes: Sequence[int]) -> None:
    columns = [np.array([CLASSES[code] for code in codes], object), np.array(codes, np.int32)]
    file = io.BytesIO()
    options = {"layer": name, "driver": "GPKG", "geometry_type": "Polygon", "crs": CRS}
    pyogrio.raw.write(file, shapely.to_wkb(shapes), columns, ["name", "code"], **options)
    with folder.writing(f"{name}.gpkg") as temporary:
        temporary.write_bytes(file.getvalue())


def _write_raster(path: Path, values: np.ndarray, window: Window) -> None:
    place = TRANSFORM @ Affine.translation(window.left, window.top)
    grid = *window.shape[::-1], len(values), CRS, place
    with rasterio.open(path, "w", "GTiff", *grid, "uint8", tiled=True, compress="deflate") as file:
        file.write(values[:, *window.slices])


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _draw(images: list[Path], map: Path, accuracy: float) -> Figure:
    figure = Figure((16, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    mg.plot_map(map, right)
    west, east = right.get_xlim()
    pixels = mg.open_mosaic(images).transpose("y", "x", "band").values
    left.imshow(pixels, extent=(west, east, *right.get_ylim()))
    titles = (
        ("Generated imagery: trained on this half", "Unseen"),
        ("Map", f"Unseen: {accuracy:.1%} right"),
    )
    for axes, (first, second) in zip((left, right), titles, strict=True):
        axes.set_title(first, loc="left", y=1)
        axes.set_title(second, loc="right", y=1)
        axes.axvline((west + east) / 2, color="white", linestyle="--")
        axes.set_axis_off()
    return figure
