"""Run the manual's code and the examples in a small copy of the demo's directory."""

import inspect
import os
import re
import runpy
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pytest
import rasterio
from typer.main import get_command

import mrhmm_geo as mg
from mrhmm_geo.cli.commands import app
from mrhmm_geo.demo.run import DemoDirectory, write_scene
from mrhmm_geo.jobs.job_file import (
    Areas,
    Cluster,
    Compare,
    Job,
    Polygons,
    Reference,
    Sample,
    Tls,
    Train,
    load_job,
)

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
}
HIGH_ACCURACY = r"Accuracy:? (8|9|10)\d\.\d+%"


class CodeBlock(NamedTuple):
    language: str
    file_name: str
    """The file that the reader saves the block as, from the fence's title. It may be empty."""
    code: str


class Expectation(NamedTuple):
    """The results of a page's code, or of an example."""

    stdout_patterns: tuple[str, ...] = ()
    demo_maps: tuple[str, ...] = ()
    """New maps that must equal the demo's classes.tif, pixel for pixel."""
    other_files: tuple[str, ...] = ()


PAGE_EXPECTATIONS = {
    "README.md": Expectation((HIGH_ACCURACY,), ("map.tif", "mine.tif")),
    "accuracy.md": Expectation(
        (HIGH_ACCURACY, "Intervals are 95%"), (), ("points.gpkg", "labelled.gpkg")
    ),
    "active-learning.md": Expectation((r"(?i)recall",), (), ("sketch.npz", "round1.gpkg")),
    "analysis.md": Expectation(
        (r"code,name,pixels,square_metres,share\n1,building,[1-9]",),
        (),
        ("zones.gpkg", "cover.gpkg", "water.fgb", "change.tif", "change-points.gpkg"),
    ),
    "classification.md": Expectation((), ("nightly.tif",), ("sieved.tif", "sieved-confidence.tif")),
    "clusters.md": Expectation((r"on-dask\.tif",), ("on-dask.tif",)),
    "ecosystem.md": Expectation(
        ("precision", "square_metres", "composition"),
        (),
        ("classes.zarr/zarr.json", "classes.json", "edited.tif", "classes.html", "model.png"),
    ),
    "fine-tuning.md": Expectation((r"Agreement with the map.*: 9\d",), (), ("public.npz",)),
    "formats.md": Expectation(
        ("'building', 'field', 'forest', 'grass', 'road', 'water'", "EPSG:32632"),
        (),
        ("ortho.zarr/zarr.json",),
    ),
    "jobs.md": Expectation(
        (r"Tiles: 1 run, 0 reused",), ("nightly/classes.tif",), ("nightly/classes.summary.json",)
    ),
    "labels.md": Expectation((HIGH_ACCURACY,)),
    # The page multiplies the values by 0.75, so each gain is near 1.33.
    "radiometry.md": Expectation(
        (r"'gain': [\[(]1\.[234]\d*, 1\.[234]\d*, 1\.[234]",), (), ("hazy.tif",)
    ),
    "renewal.md": Expectation(
        (r"Overridden by training.gpkg: [1-9]", "Changed from .*: 0.0%"),
        ("renewed.tif",),
        ("corrected.tif",),
    ),
    "training.md": Expectation(("building", "water")),
    "tutorial.md": Expectation(
        ("EPSG:32632", HIGH_ACCURACY, r"\n1,building,[1-9]", "class_name"),
        ("mine.tif", "from-store.tif", "from-python.tif", "nightly/classes.tif"),
        ("confidence.tif", "from-python.png", "nightly/classes.report.html"),
    ),
    "xarray.md": Expectation((r"EPSG:32632 \(200, 512\)", "building")),
}
EXAMPLE_EXPECTATIONS = {
    "api_on_a_cluster.py": Expectation((HIGH_ACCURACY,), ("from-cluster.tif",), ("predicted.png",)),
    "demo_catalog.py": Expectation(other_files=("catalog/catalog.json",)),
    "feature_store.py": Expectation((HIGH_ACCURACY,), ("progressive.tif",), ("joint.tif",)),
    "scheduled_job.py": Expectation((HIGH_ACCURACY,), ("scheduled/classes.tif",)),
}


def read_page(name):
    return PAGES[name].read_text("utf-8")


def find_code_blocks(page_name):
    pattern = r'^```(\w+)(?: title="([^"\n]+)")?\n(.*?)^```'
    return [CodeBlock(*match) for match in re.findall(pattern, read_page(page_name), re.M | re.S)]


def read_raster(path):
    with rasterio.open(path) as dataset:
        return dataset.read()


def run_shell(code):
    """Run `code` in bash with this environment's `mrhmm-geo` on the PATH, and return its stdout."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        ["bash", "-euc", code],
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def accept_predicted_classes(review_path):
    """Answer each query window with its predicted class, in place of the manual's step in QGIS."""
    with closing(sqlite3.connect(review_path)) as connection, connection:
        # The spatial index's triggers need these functions, but not for an unchanged geometry.
        for name in "ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY":
            connection.create_function(name, 1, lambda geometry: None)
        connection.execute('UPDATE "next" SET class = mapped')


def assert_results(expected, stdout):
    for pattern in expected.stdout_patterns:
        assert re.search(pattern, stdout), f"{pattern!r} is not in:\n{stdout}"
    for name in expected.demo_maps:
        np.testing.assert_array_equal(read_raster(name), read_raster("classes.tif"), name)
    for name in expected.other_files:
        assert Path(name).is_file(), name


def assert_parsed(parsed, expected, directory):
    """Assert that `parsed` has the TOML value `expected`, with paths resolved in `directory`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_parsed(parsed[key], value, directory)
    elif isinstance(parsed, list | tuple):
        expected_items = expected if isinstance(expected, list) else [expected]
        for parsed_item, expected_item in zip(parsed, expected_items, strict=True):
            assert_parsed(parsed_item, expected_item, directory)
    elif isinstance(expected, str) and re.fullmatch(
        r"[\w/]+(/|\.(gpkg|tif|npz|csv|pem|key))", expected
    ):
        assert Path(parsed) == directory / expected
    else:
        assert parsed == expected


@pytest.fixture(scope="module")
def demo_snapshot(tmp_path_factory):
    """A small scene with the demo's labels, model and map, built in the sibling directory demo/.

    Its mine.npz is up to date for that path, so pages that train this model do not fit it again.
    """
    directory = tmp_path_factory.mktemp("docs") / "demo"
    write_scene(DemoDirectory(directory), (320, 512))
    images = directory / "ortho"
    model = mg.train(images, directory / "training.gpkg", directory / "model.npz", field="name")
    mg.classify(images, model, directory / "classes.tif")
    shutil.copy(directory / "model.npz", directory / "mine.npz")
    return shutil.copytree(directory, directory.with_name("snapshot"))


@pytest.fixture
def demo_directory(demo_snapshot, monkeypatch):
    """Restore demo/ from `demo_snapshot`, and make it the working directory."""
    matplotlib.use("agg")
    directory = demo_snapshot.with_name("demo")
    shutil.rmtree(directory)
    monkeypatch.chdir(shutil.copytree(demo_snapshot, directory))


@pytest.mark.slow
@pytest.mark.usefixtures("demo_directory")
@pytest.mark.parametrize("page_name", PAGE_EXPECTATIONS)
def test_page_code_gives_expected_results(page_name, capsys):
    namespace = {}
    for index, block in enumerate(find_code_blocks(page_name), 1):
        if block.file_name:
            Path(block.file_name).write_text(block.code)
        elif block.language == "python":
            exec(compile(block.code, f"{page_name}, block {index}", "exec"), namespace)
        elif block.language == "sh":
            print(run_shell(block.code))
            if "mrhmm-geo review" in block.code:
                accept_predicted_classes("round1.gpkg")
    assert_results(PAGE_EXPECTATIONS[page_name], capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.usefixtures("demo_directory")
@pytest.mark.parametrize("script_name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_example_gives_expected_results(script_name, capsys):
    runpy.run_path(str(ROOT / "examples" / script_name), run_name="__main__")
    assert_results(EXAMPLE_EXPECTATIONS[script_name], capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.usefixtures("demo_directory")
def test_notebook_gives_expected_results():
    import nbclient
    import nbformat

    runpy.run_path(str(ROOT / "examples/demo_catalog.py"))
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/stac_to_map.ipynb", 4), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    expected = Expectation(
        ("<th>square_metres", "<iframe"), ("from-stac.tif",), ("from-stac.json",)
    )
    assert_results(expected, html)


def test_page_expectations_cover_every_page_with_code():
    pages_with_code = {
        name
        for name in PAGES.keys() - {"benchmarks.md"}  # its commands need the benchmark data
        if any(block.language in ("python", "sh") for block in find_code_blocks(name))
    }
    assert pages_with_code == PAGE_EXPECTATIONS.keys()


def test_load_job_parses_the_deployment_template():
    path = ROOT / "deploy/job.toml"
    parsed = load_job(path).model_dump(by_alias=True)
    assert_parsed(parsed, tomllib.loads(path.read_text("utf-8")), path.parent)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(block.code, id=f"{name}-{index}")
        for name in sorted(PAGES)
        for index, block in enumerate(find_code_blocks(name), 1)
        if block.language == "toml"
    ],
)
def test_load_job_parses_a_documented_job(text):
    required_keys = {"images": "ortho/", "model": "model.npz", "output": "map.tif"}
    job = required_keys | tomllib.loads(text)
    assert_parsed(load_job(job).model_dump(by_alias=True), job, Path.cwd())


def test_jobs_page_lists_every_job_key():
    text = read_page("jobs.md")
    for table in Job, Reference, Train, Sample, Polygons, Areas, Compare, Cluster, Tls:
        for name, field in table.model_fields.items():
            assert re.search(rf"[`\[]{field.alias or name}[`\]]", text), name


def test_reference_page_lists_every_command_and_flag():
    text = read_page("reference.md")
    for name, command in get_command(app).commands.items():
        assert f"`{name}" in text
        flags = [flag for option in command.params for flag in option.opts if flag.startswith("--")]
        for flag in flags:
            assert flag in text


def test_reference_page_lists_every_public_function():
    text = read_page("reference.md")
    names = [name for name in mg.__all__ if inspect.isfunction(getattr(mg, name))]
    assert [name for name in names if f"`{name}(" not in text] == []


def test_architecture_page_names_existing_modules():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", read_page("architecture.md"))
    assert [path for path in paths if not (ROOT / "mrhmm_geo" / path).exists()] == []


@pytest.mark.parametrize("page_name", sorted(PAGES))
def test_page_links_resolve(page_name):
    page = PAGES[page_name]
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", read_page(page_name)):
        target_path = page.parent / target if target else page
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs
