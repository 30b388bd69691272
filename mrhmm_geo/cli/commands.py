"""The subcommands, each of which calls the public function of its name and prints the result.

A parameter has the name of the function's parameter that it is passed to. The flags for
`**options` are generated from the option groups in `mrhmm_geo.options`.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

import mrhmm_geo as mg
from mrhmm_geo.cli import console
from mrhmm_geo.errors import InputError
from mrhmm_geo.options import (
    AreasOptions,
    ClassifyOptions,
    CompareOptions,
    EvaluateOptions,
    FeaturizeOptions,
    GridOptions,
    JobOptions,
    Option,
    PolygonsOptions,
    ReviewOptions,
    SampleOptions,
    TrainOptions,
    WriteOptions,
    expand_signature,
    format_flag,
    get_choices,
    get_declarations,
    get_union_members,
)

# Paths are strings, because `Path` would collapse the two slashes of a URL.
Images = Annotated[
    list[str],
    typer.Argument(
        metavar="IMAGES...",
        help="The files, globs, directories or URLs of one mosaic, STAC JSON, or a store.",
    ),
]
Map = Annotated[str, typer.Argument(metavar="MAP.tif", help="A class map.")]
Output = Annotated[
    str, typer.Option("--output", "-o", metavar="PATH", help="The output path or bucket URL.")
]
Labels = Annotated[
    list[str],
    typer.Option(
        metavar="LABELS",
        help="A vector file or a label raster. If repeated, later ones override earlier ones.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_SCHEDULER_OPTION = Option(
    "The address of a Dask scheduler to run on. TLS settings come from Dask's configuration.",
    metavar="ADDRESS",
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def add_flags(group: type) -> Callable[[Callable], Callable]:
    """Return a decorator that replaces a command's `**options` with the flags of `group`."""
    declarations = get_declarations(group)
    if "client" in declarations:
        declarations["scheduler"] = str, _SCHEDULER_OPTION
    keywords = {
        name: (_build_annotation(name, declared_type, option), option.default)
        for name, (declared_type, option) in declarations.items()
        if option.metavar
    }

    def set_signature(command: Any) -> Callable:
        command.__signature__ = expand_signature(command, keywords)
        return command

    return set_signature


def _build_annotation(name: str, declared_type: Any, option: Option) -> Any:
    """Return an annotation with which typer parses booleans and integers, and passes on strings."""
    members = get_union_members(declared_type)
    if bool in members:
        return Annotated[bool, typer.Option(format_flag(name), help=option.help)]
    metavar = "|".join(get_choices(declared_type)) or option.metavar
    flag = typer.Option(format_flag(name), metavar=metavar, help=option.help)
    if option.is_repeatable:
        return Annotated[list[str] | None, flag]
    return Annotated[int | None if members == [int] else str | None, flag]


def _call_function(
    function: Callable, *arguments: Any, scheduler: str | None, **options: Any
) -> Any:
    """Call a public function, on the cluster at `scheduler` if that is given."""
    if scheduler is None:
        return function(*arguments, **options)
    if options["workers"] is not None:
        raise InputError("--workers sets the number of local threads. Pass it or --scheduler.")
    from mrhmm_geo.jobs.cluster import connect_scheduler

    with connect_scheduler(scheduler) as client:
        return function(*arguments, **options, client=client)


def _print_result(result: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        print(console.replace_keywords(str(result), console.get_command_name()))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mrhmm-geo {mg.__version__}")
        raise typer.Exit


@app.callback()
def apply_global_flags(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Log details and tracebacks.")] = False,
) -> None:
    """Classify very large georeferenced mosaics with a multiresolution hidden Markov model."""
    context.with_resource(console.configure_logging(debug))


@app.command()
@add_flags(WriteOptions)
def demo(
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIRECTORY", help="The output directory.")
    ] = "demo",
    **options: Any,
) -> None:
    """Generate a synthetic scene, train on half of it and classify all of it."""
    from mrhmm_geo.demo.run import run_demo

    _print_result(run_demo(output, **options), as_json=False)


@app.command()
@add_flags(GridOptions)
def info(
    images: Annotated[
        list[str],
        typer.Argument(metavar="MODEL | IMAGES...", help="A model, a mosaic or a feature store."),
    ],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Describe a model, a feature store, or a mosaic and any errors in its files."""
    from mrhmm_geo.api.info import describe_mosaic
    from mrhmm_geo.model.model import is_model

    if len(images) == 1 and is_model(images[0]):
        _print_result(mg.Model.load(images[0]), as_json)
        return
    description = describe_mosaic(images, **options)
    _print_result(description, as_json)
    if description.faults:
        raise typer.Exit(2)


@app.command()
@add_flags(TrainOptions)
def train(
    images: Images, labels: Labels, output: Output, as_json: Json = False, **options: Any
) -> None:
    """Train a model on imagery and labels."""
    model = _call_function(mg.train, images, labels, output, **options)
    _print_result(model, as_json)
    if not as_json:
        print(f"{output} is up to date." if model.up_to_date else f"Wrote {output}.")


@app.command()
@add_flags(ReviewOptions)
def review(
    images: Images, labels: Labels, output: Output, as_json: Json = False, **options: Any
) -> None:
    """Find likely label errors, and suggest areas to label next (active learning)."""
    _print_result(_call_function(mg.review, images, labels, output, **options), as_json)
    if options["save_model"] and not as_json:
        print(f"The model is in {options['save_model']}.")


@app.command()
@add_flags(FeaturizeOptions)
def featurize(
    images: Images,
    output: Output,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="A model whose bands and wavelet to use."),
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Compute a mosaic's features once, and write them to a Zarr store."""
    _print_result(_call_function(mg.featurize, images, output, model=model, **options), as_json)


@app.command()
@add_flags(ClassifyOptions)
def classify(
    images: Images,
    model: Annotated[
        str, typer.Option("--model", metavar="MODEL", help="A model file from `train`.")
    ],
    output: Output,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Classify a mosaic, and write the map as a Cloud Optimized GeoTIFF or as Zarr."""
    _print_result(_call_function(mg.classify, images, model, output, **options), as_json)


@app.command()
@add_flags(EvaluateOptions)
def evaluate(map: Map, labels: Labels, as_json: Json = False, **options: Any) -> None:
    """Score a map against reference labels."""
    _print_result(_call_function(mg.evaluate, map, labels, **options), as_json)


@app.command()
@add_flags(SampleOptions)
def sample(map: Map, output: Output, as_json: Json = False, **options: Any) -> None:
    """Draw stratified random points to label, from which `evaluate` estimates accuracy and area."""
    _print_result(_call_function(mg.sample, map, output, **options), as_json)


@app.command()
@add_flags(PolygonsOptions)
def polygons(map: Map, output: Output, as_json: Json = False, **options: Any) -> None:
    """Polygonize a map, and write a GeoPackage, FlatGeobuf, GeoParquet or Shapefile."""
    _print_result(_call_function(mg.polygons, map, output, **options), as_json)


@app.command()
@add_flags(CompareOptions)
def compare(
    old: Annotated[str, typer.Argument(metavar="OLD.tif", help="The earlier map.")],
    new: Annotated[str, typer.Argument(metavar="NEW.tif", help="The later map.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="CHANGE.tif", help="Write a change map.")
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(metavar="LABELS", help="Reference labels to score both maps against."),
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Tabulate the class changes between two maps, and optionally write a change map."""
    comparison = _call_function(mg.compare, old, new, output, labels=labels or None, **options)
    _print_result(comparison, as_json)


@app.command()
@add_flags(AreasOptions)
def areas(
    map: Map,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PATH", help="Write a .csv, .json or .gpkg file."),
    ] = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the result as CSV.")] = False,
    **options: Any,
) -> None:
    """Measure the area of each class of a map, in total or for each zone."""
    if as_json and as_csv:
        raise InputError("Pass --json or --csv, not both.")
    result = _call_function(mg.areas, map, output=output, **options)
    if as_csv:
        print(result.to_csv(), end="")
    else:
        _print_result(result, as_json)


@app.command()
@add_flags(JobOptions)
def run(
    job: Annotated[str, typer.Argument(metavar="JOB.toml", help="A job file.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run a job file, and recompute only the outputs whose inputs changed."""
    result = mg.run(job, **options)
    _print_result(result, as_json)
    if result.status == "held":
        raise typer.Exit(1)
