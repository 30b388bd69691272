"""Synthetic class maps, and helpers for the vector files that are derived from them."""

import numpy as np
import pyogrio.raw
import shapely
from rasters import make_transform, write_raster
from scipy.ndimage import gaussian_filter

from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.maps.metadata import serialize_record

LEGEND = Legend.from_names({1: "water", 2: "forêt", 5: "=field"})


def generate_patches(shape, seed=0, sigma=3.0, has_nodata=True):
    """Return random indices of `LEGEND` in patches whose size grows with `sigma`, in pixels."""
    noise = np.random.default_rng(seed).normal(size=(len(LEGEND) + has_nodata, *shape))
    indices = gaussian_filter(noise, (0, sigma, sigma)).argmax(axis=0)
    return np.where(indices == len(LEGEND), NO_CLASS, indices).astype(np.uint8)


def write_class_map(path, indices, legend=LEGEND, **profile):
    """Write legend indices as a GeoTIFF of codes with an embedded legend, and return its path."""
    tags = {"TIFFTAG_IMAGEDESCRIPTION": serialize_record({"kind": "map"}, legend)}
    return write_raster(
        path, legend.code_table[indices], nodata=legend.nodata, tags=tags, **profile
    )


def read_features(path):
    """Return the geometries, the columns by name, and the CRS of a vector file."""
    meta, _, wkb, columns = pyogrio.raw.read(path, layer=0)
    return shapely.from_wkb(wkb), dict(zip(meta["fields"], columns, strict=True)), meta["crs"]


def read_point_positions(path, transform=None):
    """Return the rows and the columns of the points in a file, by default on the test grid."""
    columns, rows = (
        ~(transform or make_transform()) @ shapely.get_coordinates(read_features(path)[0]).T
    )
    return np.floor(rows).astype(int), np.floor(columns).astype(int)


def write_sample_labels(
    sample, truth, output=None, keep=slice(None), transform=None, **replaced_fields
):
    """Label the points of `sample` from `truth`, an image of names or codes on the test grid.

    The points selected by `keep` are written to `output`, or else in place. Return that path.
    """
    points, fields, crs = read_features(sample)
    fields["reference"] = np.asarray(truth, object)[read_point_positions(sample, transform)]
    fields |= replaced_fields
    options = {"crs": crs, "geometry_type": "Point"}
    if output is None:  # A GIS keeps the layer's metadata when it edits in place.
        options["layer_metadata"] = pyogrio.read_info(sample, layer=0)["layer_metadata"]
    path = output or sample
    columns = [column[keep] for column in fields.values()]
    pyogrio.raw.write(path, shapely.to_wkb(points[keep]), columns, list(fields), **options)
    return path
