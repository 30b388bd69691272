"""Pictures of maps and imagery: the public function `plot_map`, and the previews of a report.

Both are small RGBA arrays, read at a cost that does not grow with the mosaic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mrhmm_geo.analysis.class_map import ClassMap, MapLike
from mrhmm_geo.geo.alignment import crop_grid
from mrhmm_geo.geo.area_of_interest import open_area_of_interest
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.legend import Legend
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_STRIP_HEIGHT = 256
"""Rows of a preview that are read at once. More trade memory for fewer reads."""

_STRETCH_PERCENTILES = 2, 98
"""The values that become black and white. A narrower range adds contrast and clips more pixels."""


def read_class_preview(class_map: ClassMap, window: Window, max_side: int) -> np.ndarray:
    """Return the legend indices (y, x) of `window`, decimated to at most `max_side` pixels."""
    return class_map.read_decimated(window, compute_step(window, max_side))


def render_classes(indices: np.ndarray, legend: Legend) -> np.ndarray:
    """Return uint8 (y, x, RGBA) in the legend's colours, transparent where there is no class."""
    palette = np.zeros((256, 4), np.uint8)
    palette[: len(legend)] = [(*colour, 255) for colour in legend.colours]
    return palette[indices]


def render_imagery(source: Source, window: Window, max_side: int) -> np.ndarray:
    """Return uint8 (y, x, RGBA) of the first three bands or, if there are fewer, the first as grey.

    All of `window` is read, one strip at a time. Imagery other than uint8 is contrast-stretched.
    """
    step = compute_step(window, max_side)
    bands = [0, 1, 2] if source.profile.band_count >= 3 else [0, 0, 0]
    strips = []
    masks = []
    for top in range(window.top, window.bottom, _STRIP_HEIGHT * step):
        strip = window._replace(top=top, bottom=min(top + _STRIP_HEIGHT * step, window.bottom))
        pixels, valid = source.read(strip)
        strips.append(pixels[bands, ::step, ::step])
        masks.append(valid[::step, ::step].copy())
    valid = np.concatenate(masks)
    pixels = np.where(valid, np.concatenate(strips, axis=1), 0)
    if pixels.dtype != np.uint8 and valid.any():
        low, high = np.percentile(pixels[:, valid], _STRETCH_PERCENTILES)
        pixels = np.clip((pixels - low) * 255 / ((high - low) or 1), 0, 255)
    return np.dstack([*pixels, valid * 255]).astype(np.uint8)


def compute_step(window: Window, max_side: int) -> int:
    """Return the smallest decimation factor that reduces `window` to `max_side` pixels a side."""
    return -(-max(window.shape) // max_side)


_MAX_PLOT_SIDE = 2048
"""Pixels to draw along the longer side. More trade memory and drawing time for detail."""

_MAX_LEGEND_ROWS = 22
"""The legend entries that fit in the height of a default figure."""


def plot_map(map: MapLike, ax: Axes | None = None, bounds: Sequence[float] | None = None) -> Axes:
    """Draw a map in the coordinates of its CRS, with its colours and its legend.

    At most 2,048 pixels a side are drawn. A file is read from its overviews. A lazy array is
    computed in full, one chunk at a time.

    Parameters
    ----------
    map : str, path-like or xarray.DataArray
        A map file, or the classes from `predict`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, a new figure is created.
    bounds : sequence of float, optional
        Left, bottom, right and top of the part to draw, in the map's CRS.

    Returns
    -------
    matplotlib.axes.Axes
        `ax`, or the axes of the new figure.

    Raises
    ------
    InputError
        If `map` does not hold classes, or if `bounds` do not overlap it.

    Examples
    --------
    ::

        ax = mg.plot_map("map.tif")
        ax.figure.savefig("map.png")
    """
    from matplotlib.transforms import Affine2D

    class_map = ClassMap.open(map)
    window = (
        class_map.grid.window
        if bounds is None
        else open_area_of_interest(bounds, class_map.grid).window
    )
    grid = crop_grid(class_map.grid, window)
    indices = read_class_preview(class_map, window, _MAX_PLOT_SIDE)
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    height, width = grid.shape
    pixel_to_crs = Affine2D(np.reshape(tuple(grid.transform), (3, 3)))
    ax.imshow(
        render_classes(indices, class_map.legend),
        extent=(0, width, height, 0),
        transform=pixel_to_crs + ax.transData,
        interpolation="nearest",
    )
    x, y = pixel_to_crs.transform([(0, 0), (width, 0), (0, height), (width, height)]).T
    ax.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()))
    if grid.transform.is_identity:
        ax.invert_yaxis()
    ax.ticklabel_format(style="plain", useOffset=False)
    ax.locator_params(nbins=4)
    draw_legend(ax, class_map.legend, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def draw_legend(ax: Axes, legend: Legend, **position: Any) -> None:
    """Add the classes to `ax`, at the `position` that `Axes.legend` takes."""
    from matplotlib.patches import Patch

    artist = ax.legend(
        [Patch(color=colour) for colour in legend.hex_colours],
        [""] * len(legend),
        frameon=False,
        ncols=-(-len(legend) // _MAX_LEGEND_ROWS),
        **position,
    )
    # The names are set afterwards: in a label, a leading "_" hides it and "$" starts a formula.
    for text, name in zip(artist.get_texts(), legend.names, strict=True):
        text.set(text=name, parse_math=False)
