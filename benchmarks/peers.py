"""The other classifiers. Each trains on a sample of labelled pixels and maps one GeoTIFF."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import rasterio
from data import UNLABELLED, score_maps, write_raster


def run_command(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def sample_pixels(chips, count):
    """Return about `count` labelled pixels: values (band, n) and classes (n,)."""
    rng = np.random.default_rng(0)
    fraction = count / sum(np.count_nonzero(labels != UNLABELLED) for _, labels in chips)
    masks = [(labels != UNLABELLED) & (rng.random(labels.shape) < fraction) for _, labels in chips]
    pairs = [
        (pixels[:, mask], labels[mask]) for (pixels, labels), mask in zip(chips, masks, strict=True)
    ]
    return (np.concatenate(part, axis=-1) for part in zip(*pairs, strict=True))


def write_sample_images(chips, count, work_directory):
    """Write the sample as a small image and its labels, with classes counted from 1."""
    values, classes = sample_pixels(chips, count)
    size = len(classes) // 250 * 250
    image = write_raster(
        work_directory / "sample.tif", values[:, :size].reshape(len(values), -1, 250)
    )
    return image, write_raster(
        work_directory / "sample_labels.tif", classes[:size].reshape(1, -1, 250) + 1
    )


class Grass:
    def __init__(self, module, signatures):
        self.name, self.module, self.signatures = f"GRASS {module}", module, signatures

    def is_installed(self):
        return shutil.which("grass")

    def _run_script(self, script):
        run_command("grass", self.location / "PERMANENT", "--exec", "sh", "-ec", script)

    def load(self, image):
        """Import into GRASS's own format, which is no part of its timing."""
        self._run_script(f"r.in.gdal -k -o --o input={image} output=image; g.region raster=image.1")

    def train(self, chips, work_directory):
        image, labels = write_sample_images(chips, 50_000, work_directory)
        self.location = work_directory / self.module
        shutil.rmtree(self.location, ignore_errors=True)
        run_command("grass", "-c", image, "-e", self.location)
        self.load(image)
        bands = ",".join(f"image.{band + 1}" for band in range(len(chips[0][0])))
        self._run_script(
            f"r.in.gdal -o input={labels} output=labels; i.group group=g subgroup=g input={bands};"
            f"{self.signatures} trainingmap=labels group=g subgroup=g signaturefile=s"
        )

    def classify(self, output):
        self._run_script(f"{self.module} --o group=g subgroup=g signaturefile=s output=map")

    def export_map(self, output):
        self._run_script(f"r.out.gdal -c --o input=map output={output} type=Byte")


class Orfeo:
    name = "Orfeo random forest"

    def is_installed(self):
        return shutil.which("otbcli_ImageClassifier")

    def load(self, image):
        self.image = image

    def train(self, chips, work_directory):
        import pyogrio.raw
        import shapely

        values, classes = sample_pixels(chips, 100_000)
        fields, self.model = (
            [f"b{band}" for band in range(len(values))],
            work_directory / "forest.txt",
        )
        points = shapely.to_wkb(shapely.points(np.zeros((len(classes), 2))))
        columns = [*values.astype(float), classes.astype(np.int32) + 1]
        table = work_directory / "sample.gpkg"
        pyogrio.raw.write(
            str(table), points, columns, [*fields, "code"], geometry_type="Point", crs="EPSG:32640"
        )
        run_command(
            *("otbcli_TrainVectorClassifier", "-io.vd", table, "-feat", *fields, "-cfield", "code"),
            *("-classifier", "rf", "-classifier.rf.nbtrees", 50, "-classifier.rf.max", 14),
            *("-io.out", self.model),
        )

    def classify(self, output):
        raw = output.with_suffix(".raw.tif")
        run_command("otbcli_ImageClassifier", "-in", self.image, "-model", self.model, "-out", raw)
        run_command(
            "otbcli_ClassificationMapRegularization",
            "-io.in",
            raw,
            "-io.out",
            output,
            "-ip.radius",
            3,
        )

    def export_map(self, output):
        pass


class LightGbm:
    name = "LightGBM under Dask"

    def is_installed(self):
        return find_spec("lightgbm")

    def load(self, image):
        self.image = image

    def train(self, chips, work_directory):
        from boosting import fit_trees

        self.model = fit_trees(chips, work_directory / "trees.txt")

    def classify(self, output):
        run_command(
            sys.executable, Path(__file__).with_name("boosting.py"), self.model, self.image, output
        )

    def export_map(self, output):
        pass


PEERS = Grass("i.maxlik", "i.gensig"), Grass("i.smap", "i.gensigset"), Orfeo(), LightGbm()


def score_peer(peer, train, test, work_directory):
    """Train, then map the test images one by one; many small ones as a single strip."""
    peer.train(train, work_directory)
    if len({labels.shape for _, labels in test}) == 1:
        test = [tuple(np.concatenate(part, axis=-2) for part in zip(*test, strict=True))]
    maps = []
    for pixels, _ in test:
        peer.load(write_raster(work_directory / "image.tif", pixels))
        peer.classify(output := work_directory / "peer.tif")
        peer.export_map(output)
        with rasterio.open(output) as dataset:
            maps.append(dataset.read(1) - 1)
    return score_maps([labels for _, labels in test], maps)
