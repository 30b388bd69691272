"""The public function `plot_model`, which draws the tables that a model has learned."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mrhmm_geo.legend import Legend
from mrhmm_geo.model.model import Model
from mrhmm_geo.options import PathLike
from mrhmm_geo.prediction.inputs import load_model
from mrhmm_geo.report.plot import draw_legend

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL_INCHES = 3.3

_MAX_LABELLED_TICKS = 24
"""States that are numbered on an axis. More would overlap."""


def plot_model(model: Model | PathLike) -> Figure:
    """Draw each level's state compositions, Gaussian means and transition tables.

    Each row is a level, from the coarsest to the finest. States are sorted by their most frequent
    class, and numbered as in `Model.to_xarray` and `predict(output="states")`.

    Parameters
    ----------
    model : Model or path
        The trained model.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    ::

        mg.plot_model("model.npz").savefig("model.png")
    """
    from matplotlib import pyplot

    model = load_model(model)
    levels = [node.to_dataset() for node in model.to_xarray().children.values()][::-1]
    figure, rows = pyplot.subplots(
        len(levels),
        5,
        figsize=(5 * _PANEL_INCHES + 2, len(levels) * _PANEL_INCHES + 0.5),
        layout="constrained",
        squeeze=False,
    )
    parent_order = None
    for level, (composition_ax, mean_ax, prior_ax, *neighbour_axes) in zip(
        levels, rows, strict=True
    ):
        composition = level["composition"].values
        order = np.lexsort((-composition.max(axis=1), composition.argmax(axis=1)))
        level = level.isel(state=order)
        _draw_composition(composition_ax, level, model.legend)
        means = level["mean"] - level["mean"].mean("state")
        _draw_table(mean_ax, means.T, "Gaussian means, minus their average", is_signed=True)
        if parent_order is None:
            prior_ax.set_axis_off()
        else:
            prior = level["prior"].isel(parent_state=parent_order)
            _draw_table(prior_ax, prior, "P(state | parent state)", is_signed=False)
        _draw_neighbour_tables(neighbour_axes, level, order)
        parent_order = order
    draw_legend(rows[0][2], model.legend, loc="center", bbox_to_anchor=(0.5, 0.5))
    return figure


def _draw_composition(ax: Axes, level: xr.Dataset, legend: Legend) -> None:
    fractions = level["composition"].values
    bottoms = fractions.cumsum(axis=1) - fractions
    for heights, bottom, colour in zip(fractions.T, bottoms.T, legend.hex_colours, strict=True):
        ax.bar(np.arange(len(heights)), heights, 1, bottom, color=colour)
    ax.set(xlim=(-0.5, len(fractions) - 0.5), ylim=(0, 1), xlabel="state")
    ax.set_title(f"{level.attrs['block_side']} px blocks: P(class | state)", fontsize="medium")
    ax.set_xticks(*_select_ticks(level["state"].values), fontsize="x-small", rotation=90)


def _draw_neighbour_tables(axes: list[Axes], level: xr.Dataset, order: np.ndarray) -> None:
    if "neighbours" in level:
        tables = level["neighbours"].isel(neighbour_state=order).sum("round")
        for ax, direction in zip(axes, ("horizontal", "vertical"), strict=True):
            title = f"{direction.capitalize()} log-potentials"
            _draw_table(ax, tables.sel(direction=direction), title, is_signed=True)
        return
    transitions = level["transitions"].mean("parent_state")
    groups = list(dict.fromkeys(level["group"].values.tolist()))
    for ax, (shown, other) in zip(axes, (("left", "above"), ("above", "left")), strict=True):
        table = transitions.mean(other).isel({shown: groups}).assign_coords({shown: groups})
        _draw_table(ax, table, f"Mean P(state | {shown})", is_signed=False)


def _draw_table(ax: Axes, table: xr.DataArray, title: str, *, is_signed: bool) -> None:
    """Draw `table`, whose last dimension is the state, as a heat map."""
    limit = float(np.percentile(abs(table), 98)) if is_signed else float(table.max())
    image = ax.imshow(
        table.values,
        aspect="auto",
        cmap="RdBu_r" if is_signed else "viridis",
        vmin=-limit if is_signed else 0,
        vmax=limit,
    )
    row_name = str(table.dims[0])
    ax.set(xlabel="state", ylabel=row_name.replace("_", " "))
    ax.set_title(title, fontsize="medium")
    ax.set_xticks(*_select_ticks(table["state"].values), fontsize="x-small", rotation=90)
    ax.set_yticks(*_select_ticks(table[row_name].values), fontsize="x-small")
    ax.figure.colorbar(image, ax=ax, pad=0.02)


def _select_ticks(labels: np.ndarray) -> tuple[range, list[str]]:
    positions = range(0, len(labels), -(-len(labels) // _MAX_LABELLED_TICKS))
    return positions, [str(labels[position]) for position in positions]
