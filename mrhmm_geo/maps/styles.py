"""QGIS styles (QML documents) for maps, confidence rasters, polygons and points to be labelled.

A class name is only ever the value of an XML attribute, and never part of an expression.
"""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from mrhmm_geo.legend import Legend
from mrhmm_geo.maps.metadata import OVERRIDDEN_CONFIDENCE

_QGIS_VERSION = "3.22"
_QGIS_NULL = "{2839923C-8B7D-419E-B84B-CA2FE9B80EC7}"
"""The value that stands for NULL in a QGIS drop-down list."""


class ConfidenceBin(NamedTuple):
    """A legend entry of a confidence raster."""

    max_value: int
    label: str
    colour: str


CONFIDENCE_BINS = (
    ConfidenceBin(49, "0 to 49%", "#7f0000"),
    ConfidenceBin(64, "50 to 64%", "#d7301f"),
    ConfidenceBin(79, "65 to 79%", "#fc8d59"),
    ConfidenceBin(89, "80 to 89%", "#fdd49e"),
    ConfidenceBin(100, "90 to 100%", "#fff7ec"),
)
OVERRIDDEN_BIN = ConfidenceBin(OVERRIDDEN_CONFIDENCE, "Overridden", "#2171b5")


class StyleRule(NamedTuple):
    """A legend entry of a layer that is drawn as outlines."""

    condition: str
    """A QGIS expression."""
    title: str
    rgb: str
    line_width: float
    """In millimetres."""


def build_map_style(legend: Legend) -> Element:
    """Return the style of a map or a change map, with one entry for each class."""
    root, renderer = _build_raster_style("paletted")
    palette = SubElement(renderer, "colorPalette")
    for code, label, colour in _list_entries(legend):
        SubElement(palette, "paletteEntry", value=code, label=label, color=colour, alpha="255")
    return root


def build_confidence_style(has_overrides: bool) -> Element:
    """Return the style of a confidence raster, in which low confidence is dark."""
    root, renderer = _build_raster_style("singlebandpseudocolor")
    bins = (*CONFIDENCE_BINS, OVERRIDDEN_BIN) if has_overrides else CONFIDENCE_BINS
    renderer.attrib |= {"classificationMin": "0", "classificationMax": str(bins[-1].max_value)}
    shader = SubElement(renderer, "rastershader")
    ramp = SubElement(shader, "colorrampshader", colorRampType="DISCRETE", clip="0")
    for max_value, label, colour in bins:
        SubElement(ramp, "item", value=str(max_value), label=label, color=colour, alpha="255")
    return root


def build_polygon_style(legend: Legend) -> Element:
    """Return the style of polygons that have the codes of `legend` in their field "code"."""
    root = Element("qgis", version=_QGIS_VERSION)
    renderer = SubElement(root, "renderer-v2", type="categorizedSymbol", attr="code")
    categories = SubElement(renderer, "categories")
    symbols = SubElement(renderer, "symbols")
    for code, label, colour in _list_entries(legend):
        SubElement(categories, "category", value=code, label=label, symbol=code, render="true")
        _add_symbol(symbols, code, "fill", {"color": colour, "outline_style": "no"})
    return root


def build_sample_style(class_names: Sequence[str]) -> Element:
    """Return the style of a sample, with a menu of `class_names` for its field "reference".

    It shows whether a point has a label, and nothing of the mapped class.
    """
    rules = build_labelling_rules("reference")
    root = build_outline_style(rules, 0, 'coalesce("reference", "point")')
    add_class_menu(root, "reference", class_names)
    _add_edit_widget(root, "design", "Hidden")
    editable = SubElement(root, "editable")
    for field_name in "point", "design":
        SubElement(editable, "field", name=field_name, editable="0")
    return root


def build_labelling_rules(field_name: str) -> tuple[StyleRule, StyleRule]:
    """Return the rules for features without and with a value in the field `field_name`."""
    return (
        StyleRule(f'"{field_name}" IS NULL', "To label", "255,255,0", 0.8),
        StyleRule(f'"{field_name}" IS NOT NULL', "Labelled", "255,255,255", 0.4),
    )


def build_outline_style(rules: Sequence[StyleRule], dimension: int, caption: str) -> Element:
    """Return a style that labels features of `dimension` with the expression `caption`.

    It draws only outlines, so that the imagery stays visible.
    """
    root = Element("qgis", version=_QGIS_VERSION, labelsEnabled="1")
    renderer = SubElement(root, "renderer-v2", type="RuleRenderer")
    rule_list = SubElement(renderer, "rules", key="all")
    symbols = SubElement(renderer, "symbols")
    symbol_type = ("marker", "line", "fill")[dimension]
    prefix = "line" if symbol_type == "line" else "outline"
    for index, rule in enumerate(rules):
        key = str(index)
        SubElement(rule_list, "rule", key=key, symbol=key, filter=rule.condition, label=rule.title)
        options = {f"{prefix}_color": f"{rule.rgb},255", f"{prefix}_width": str(rule.line_width)}
        if symbol_type != "line":
            options |= {"color": "0,0,0,0", "size": "3"}
        _add_symbol(symbols, key, symbol_type, options)
    settings = SubElement(SubElement(root, "labeling", type="simple"), "settings")
    font = {"fontSize": "11", "fontWeight": "75", "textColor": "255,255,255,255"}
    text_style = SubElement(settings, "text-style", font, fieldName=caption, isExpression="1")
    SubElement(text_style, "text-buffer", bufferDraw="1", bufferSize="0.7", bufferColor="0,0,0,255")
    # These are QGIS's codes for around a point, along a line, and outside a polygon.
    placement = ("0", "2", "8")[dimension]
    SubElement(settings, "placement", placement=placement, dist="1" if dimension else "2.5")
    SubElement(settings, "rendering", drawLabels="1")
    return root


def add_class_menu(style: Element, field_name: str, class_names: Sequence[str]) -> None:
    """Make the field `field_name` a drop-down list of `class_names`, with an entry for NULL."""
    config = SubElement(_add_edit_widget(style, field_name, "ValueMap"), "config")
    items = SubElement(SubElement(config, "Option", type="Map"), "Option", name="map", type="List")
    _add_options(items, {"(skip)": _QGIS_NULL})
    for name in class_names:
        _add_options(items, {name: name})


def _list_entries(legend: Legend) -> list[tuple[str, str, str]]:
    """Return the code, legend label and colour of each class, in the order of the codes.

    A print layout evaluates `[% ... %]` in a label, which a zero-width space prevents.
    """
    classes = sorted(zip(legend.codes, legend.names, legend.hex_colours, strict=True))
    return [(str(code), name.replace("[%", "[\u200b%"), colour) for code, name, colour in classes]


def _build_raster_style(renderer_type: str) -> tuple[Element, Element]:
    """Return the root of a raster's style, and its renderer."""
    root = Element("qgis", version=_QGIS_VERSION)
    pipe = SubElement(root, "pipe")
    return root, SubElement(pipe, "rasterrenderer", type=renderer_type, band="1", opacity="1")


def _add_edit_widget(style: Element, field_name: str, widget_type: str) -> Element:
    fields = style.find("fieldConfiguration")
    if fields is None:
        fields = SubElement(style, "fieldConfiguration")
    return SubElement(SubElement(fields, "field", name=field_name), "editWidget", type=widget_type)


def _add_symbol(symbols: Element, name: str, symbol_type: str, options: dict[str, str]) -> None:
    symbol = SubElement(symbols, "symbol", name=name, type=symbol_type)
    _add_options(SubElement(symbol, "layer", {"class": f"Simple{symbol_type.title()}"}), options)


def _add_options(parent: Element, options: dict[str, str]) -> None:
    group = SubElement(parent, "Option", type="Map")
    for name, value in options.items():
        SubElement(group, "Option", name=name, value=value, type="QString")
