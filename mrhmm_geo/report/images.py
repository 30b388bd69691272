"""Windows and data URLs for the pictures that a job's report embeds."""

import base64
import io

import numpy as np

from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.report.plot import render_imagery
from mrhmm_geo.window import Window

_BACKGROUND_GREY = np.uint8(240)


def compute_centred_window(row: int, column: int, side: int, bounds: Window) -> Window:
    """Return a square of `side` pixels around a pixel, shifted and clipped to lie in `bounds`."""
    top = max(min(row - side // 2, bounds.bottom - side), bounds.top)
    left = max(min(column - side // 2, bounds.right - side), bounds.left)
    return Window(top, left, top + side, left + side).intersect(bounds)


def encode_imagery(imagery: Source, grid: Georeference, window: Window, max_side: int) -> str:
    """Return the data URL of the imagery under `window` of a map's `grid`."""
    # The map of an area of interest has another origin than the mosaic.
    map_to_mosaic = ~imagery.georeference.transform @ grid.transform
    mosaic_window = window.shift(round(map_to_mosaic.yoff), round(map_to_mosaic.xoff))
    return encode_data_url(render_imagery(imagery, mosaic_window, max_side), "jpeg")


def encode_data_url(image: np.ndarray, image_format: str) -> str:
    """Encode a uint8 (y, x, RGBA) image as a "png" or "jpeg" data URL."""
    from matplotlib.image import imsave

    if image_format == "jpeg":  # JPEG has no transparency.
        image = np.where(image[..., 3:], image[..., :3], _BACKGROUND_GREY)
    file = io.BytesIO()
    imsave(file, image, format=image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"
