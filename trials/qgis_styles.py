"""Open every styled output in headless QGIS, check its legend, and render it.

It needs Debian's python3-qgis. The script writes the outputs, and then runs itself again with the
Python of QGIS:

    python trials/qgis_styles.py OUTPUT_DIRECTORY [--qgis-python /usr/bin/python3]
"""

import argparse
import json
import os
import subprocess
from pathlib import Path
from typing import Any

CLASS_NAMES = {0: "forêt", 1: "<b>R&D</b> \"a\" 'b'", 7: "[% 1 + 1 %]", 9: "water"}
"""Names that would be markup or an expression if they did not stay text."""

SHAPE = 192, 256
EXPECTATIONS_NAME = "expected.json"


def write_outputs(directory: Path) -> None:
    """Write each kind of output, and the legend that QGIS must show for it."""
    import numpy as np
    import rasterio
    from scipy.ndimage import gaussian_filter

    import mrhmm_geo as mg
    from mrhmm_geo.io.maps import read_legend
    from mrhmm_geo.maps import style_files, styles
    from mrhmm_geo.maps.metadata import OVERRIDDEN_CONFIDENCE

    rng = np.random.default_rng(0)
    indices = gaussian_filter(rng.normal(size=(4, *SHAPE)), (0, 10, 10)).argmax(axis=0)
    colours = rng.integers(60, 200, (3, 4))
    profile = {
        "height": SHAPE[0],
        "width": SHAPE[1],
        "dtype": "uint8",
        "crs": "EPSG:32617",
        "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 4e6),
    }
    codes = np.array(list(CLASS_NAMES))
    confidence_ramp = np.resize(np.arange(SHAPE[1]) % (OVERRIDDEN_CONFIDENCE + 1), SHAPE)
    for name, pixels in {
        "image.tif": np.clip(colours[:, indices] + rng.normal(0, 30, (3, *SHAPE)), 1, 254),
        "labels.tif": codes[indices][None],
        "overridden.tif": confidence_ramp[None],
    }.items():
        with rasterio.open(directory / name, "w", count=len(pixels), **profile) as dataset:
            dataset.write(pixels.astype(np.uint8))
    style = styles.build_confidence_style(has_overrides=True)
    (directory / "overridden.qml").write_bytes(style_files.serialize_style(style, ".tif"))
    rows = [f'{code},"{name.replace(chr(34), 2 * chr(34))}"' for code, name in CLASS_NAMES.items()]
    (directory / "legend.csv").write_text("\n".join(["code,name", *rows]), "utf-8")

    os.chdir(directory)
    options: dict[str, Any] = {"overwrite": True, "force": True, "workers": 1}
    model = mg.train("image.tif", "labels.tif", legend="legend.csv", step_count=30, workers=1)
    mg.classify("image.tif", model, "map.tif", confidence="confidence.tif", **options)
    mg.classify("image.tif", model, "sieved.tif", min_area=900, **options)
    mg.compare("sieved.tif", "map.tif", "change.tif", **options)
    mg.sample("map.tif", "sample.gpkg", per_class=5, **options)
    polygon_names = "map.gpkg", "cover.fgb", "parcels.shp"
    for name in polygon_names:
        mg.polygons("map.tif", name, **options)

    expected: dict[str, Any] = {}
    for name in "map.tif", "change.tif", *polygon_names:
        legend = read_legend(name if name.endswith(".tif") else "map.tif")
        expected[name] = {"labels": legend.names, "colours": legend.hex_colours}
    for name, bins in {
        "confidence.tif": styles.CONFIDENCE_BINS,
        "overridden.tif": (*styles.CONFIDENCE_BINS, styles.OVERRIDDEN_BIN),
    }.items():
        _, labels, bin_colours = zip(*bins, strict=True)
        expected[name] = {"labels": labels, "colours": bin_colours}
    expected["sample.gpkg"] = {"labels": ["To label", "Labelled"], "menu": model.legend.names}
    Path(EXPECTATIONS_NAME).write_text(json.dumps(expected))


def check_outputs(directory: Path) -> None:
    """Load each output as QGIS does by default. Raise AssertionError if its style is wrong."""
    from qgis import core

    application = core.QgsApplication([], False, str(directory / "qgis-profile"))
    application.initQgis()
    for name, expected in json.loads((directory / EXPECTATIONS_NAME).read_text()).items():
        layer_class = core.QgsRasterLayer if name.endswith(".tif") else core.QgsVectorLayer
        layer = core.QgsProject.instance().addMapLayer(layer_class(str(directory / name), name))
        labels = list_legend_labels(layer)
        assert labels == expected["labels"], f"{name} has the legend {labels}"
        colours = render_layer(layer, directory / f"{name}.png")
        assert colours, f"{name} renders nothing"
        if "colours" in expected:
            assert colours <= set(expected["colours"]), f"{name} has the colours {colours}"
        else:
            check_class_menu(layer, expected["menu"])
        print(f"{name}: {len(labels)} legend entries, {len(colours)} colours", flush=True)
    core.QgsProject.instance().clear()
    application.exitQgis()


def list_legend_labels(layer: Any) -> list[str]:
    """Return the labels of the layer's legend, with expressions evaluated as in a print layout."""
    from qgis import core

    root = core.QgsLayerTree()
    model = core.QgsLayerTreeModel(root)
    nodes = model.layerLegendNodes(root.addLayer(layer))
    labels = [node.data(0) for node in nodes if not isinstance(node, core.QgsSimpleLegendNode)]
    context = core.QgsExpressionContext()
    evaluated = (core.QgsExpression.replaceExpressionText(label, context) for label in labels)
    return [label.replace("\u200b", "") for label in evaluated]


def render_layer(layer: Any, path: Path) -> set[str]:
    """Save a picture of `layer` at `path`, and return the colours of its opaque pixels."""
    from qgis import core
    from qgis.PyQt.QtCore import QSize, Qt

    settings = core.QgsMapSettings()
    settings.setLayers([layer])
    settings.setExtent(layer.extent())
    settings.setOutputSize(QSize(2 * SHAPE[1], 2 * SHAPE[0]))
    settings.setBackgroundColor(Qt.transparent)
    settings.setFlag(core.QgsMapSettings.Antialiasing, False)
    job = core.QgsMapRendererSequentialJob(settings)
    job.start()
    job.waitForFinished()
    image = job.renderedImage()
    image.save(str(path))
    pixels = {image.pixel(x, y) for x in range(image.width()) for y in range(image.height())}
    return {f"#{pixel & 0xFFFFFF:06x}" for pixel in pixels if pixel >> 24 == 255}


def check_class_menu(layer: Any, class_names: list[str]) -> None:
    """Check that the field "reference" offers `class_names`, and that the design is protected."""
    fields = layer.fields()
    menu = layer.editorWidgetSetup(fields.indexOf("reference"))
    assert menu.type() == "ValueMap"
    assert menu.config()["map"][1:] == [{name: name} for name in class_names], menu.config()
    assert layer.editorWidgetSetup(fields.indexOf("design")).type() == "Hidden"
    assert layer.editFormConfig().readOnly(fields.indexOf("design"))
    assert not layer.editFormConfig().readOnly(fields.indexOf("reference"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=lambda text: Path(text).absolute())
    parser.add_argument("--qgis-python", default="/usr/bin/python3")
    parser.add_argument("--check-only", action="store_true", help="Run in the Python of QGIS.")
    arguments = parser.parse_args()
    directory = arguments.output_directory
    if arguments.check_only:
        check_outputs(directory)
        return
    command = [arguments.qgis_python, Path(__file__).absolute(), directory, "--check-only"]
    directory.mkdir(parents=True, exist_ok=True)
    write_outputs(directory)
    subprocess.run(command, env=os.environ | {"QT_QPA_PLATFORM": "offscreen"}, check=True)


if __name__ == "__main__":
    main()
