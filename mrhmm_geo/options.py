"""Declare each option once, for the Python functions, the command line and the job file.

An *option group* is a `TypedDict`, so that editors complete its keys as keyword arguments. Each key
is annotated with its type and an `Option`, which holds its help text, default and parser. This
module imports no heavy library, because `--help` reads it.
"""

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import wraps
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    ParamSpec,
    TypedDict,
    TypeVar,
    Union,
    get_args,
    get_origin,
    is_typeddict,
)

from mrhmm_geo import option_parsers as parsers
from mrhmm_geo.errors import InputError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
LabelsLike = Any
"""A path, a GeoDataFrame, a DataArray, or a sequence of them."""
Overwrite = bool | Literal["own"]

P = ParamSpec("P")
T = TypeVar("T")

_TYPE_DESCRIPTIONS = {
    bool: "a boolean (true or false, without quotes)",
    int: "an integer",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Sequence: "a list",
}

_SECTION_HEADER_PATTERN = re.compile(r"^([A-Z][A-Za-z ]+)\n-{3,}$", re.MULTILINE)
_OPTIONS_ENTRY_PATTERN = re.compile(r"^\*\*options.*(\n .*)*\n?", re.MULTILINE)
_DOCSTRING_WIDTH = 92


@dataclass(frozen=True)
class Option:
    """The description of one option, apart from its name and type."""

    help: str
    _: KW_ONLY
    metavar: str | None = "N"
    """The placeholder for the value in `--help`, or None if the command line lacks the option."""
    default: Any = None
    convert: Callable[[Any], Any] = lambda value: value
    """Parses a Python value or a command-line string. Its ValueError says what is expected."""
    is_path: bool = False
    """Whether a string value is a path, which a job file resolves against its own directory."""
    is_repeatable: bool = False
    """Whether the flag may be given several times, which makes its value a list of strings."""
    type_name: str | None = None
    """The type in docstrings, for an option of type `Any` whose class is slow to import."""


class FileOptions(TypedDict, total=False):
    """The options for reading files as one image."""

    bands: Annotated[
        Sequence[int] | None,
        Option(
            "Band numbers to read, counted from 1. Default: the model's bands, or else all.",
            metavar="1,2,3",
            convert=parsers.parse_bands,
        ),
    ]
    assets: Annotated[
        Sequence[str] | None,
        Option(
            "The STAC assets to read, in band order. Default: the model's, or the only raster.",
            metavar="A,B",
            convert=parsers.parse_assets,
        ),
    ]
    stack: Annotated[
        bool, Option("Stack the inputs as layers of bands, not as one mosaic.", default=False)
    ]
    resample: Annotated[
        bool,
        Option("Resample files that have another CRS, pixel grid or pixel size.", default=False),
    ]
    alpha: Annotated[
        Literal["auto", "mask", "data"],
        Option("Whether a band tagged as alpha is a validity mask or data.", default="auto"),
    ]
    nodata: Annotated[
        float | Literal["none"] | None,
        Option(
            "The nodata value, or none. It overrides both declared and detected nodata.",
            metavar="VALUE|none",
            convert=parsers.parse_nodata,
        ),
    ]
    mask: Annotated[
        Any,
        Option(
            "A band number, raster or vector file that marks pixels to exclude, such as clouds.",
            metavar="BAND|FILE|none",
            convert=parsers.parse_mask,
            type_name="int, path, DataArray, GeoDataFrame or shapely geometry",
            is_path=True,
        ),
    ]
    mask_values: Annotated[
        Sequence[float] | None,
        Option(
            "Mask values to exclude. Default: every value except 0.",
            metavar="2,4",
            convert=parsers.parse_mask_values,
        ),
    ]


class GridOptions(FileOptions, total=False):
    """The options for opening a mosaic without a model."""

    extent: Annotated[
        Sequence[float] | None,
        Option(
            "Fixed bounds of the mosaic's grid: left, bottom, right and top in its CRS.",
            metavar="L,B,R,T",
            convert=parsers.parse_bounds,
        ),
    ]


class MismatchOptions(TypedDict, total=False):
    """The option for imagery that does not match a model."""

    allow_mismatch: Annotated[
        bool,
        Option(
            "Accept imagery whose bit depth, value range, pixel size or band names differ from "
            "those of the training imagery.",
            default=False,
        ),
    ]


class ReadOptions(GridOptions, MismatchOptions):
    """The options for opening a mosaic for a model."""


class LegendOptions(TypedDict, total=False):
    """The option for a custom legend."""

    legend: Annotated[
        Any,
        Option(
            "A CSV file of class codes, names and colours. Classes that share a code are merged.",
            metavar="FILE.csv",
            convert=parsers.parse_legend,
            type_name="path, dict or DataFrame",
            is_path=True,
        ),
    ]


class LabelOptions(LegendOptions, total=False):
    """The options for reading labels."""

    field: Annotated[
        str | None,
        Option(
            "The vector field that holds the class, or 'layer' to use the layer names.",
            metavar="NAME",
        ),
    ]
    layer: Annotated[
        str | None,
        Option("The vector layers to read, if only some of them hold labels.", metavar="NAME"),
    ]
    unlabelled: Annotated[
        int | float | str | None,
        Option("The code, name or #rrggbb colour of unlabelled pixels.", metavar="VALUE"),
    ]


class FeatureOptions(TypedDict, total=False):
    """The options for feature extraction."""

    derived_bands: Annotated[
        Any,
        Option(
            "Further bands to compute, such as ndvi=(b4-b1)/(b4+b1). The model keeps them.",
            metavar="NAME=EXPRESSION",
            convert=parsers.parse_derived_bands,
            is_repeatable=True,
            type_name="str, list of str or dict",
        ),
    ]
    wavelet: Annotated[
        str | None,
        Option(
            "A PyWavelets wavelet. Default: that of the model or feature store, or else haar.",
            metavar="NAME",
        ),
    ]


class FitOptions(LabelOptions, FeatureOptions, total=False):
    """The options that determine a trained model, and the keys of a job's `[train]` table."""

    preset: Annotated[
        Literal["default", "paper"],
        Option(
            "The model type. 'paper' uses the features, training and refinement of Li and Gray.",
            default="default",
        ),
    ]
    levels: Annotated[
        int | None,
        Option("The number of block resolutions, 1 to 4. Default: chosen from the labels."),
    ]
    seed: Annotated[
        int, Option("The random seed. The same inputs and seed give the same model.", default=0)
    ]
    step_count: Annotated[
        int | None,
        Option(
            "The number of gradient descent steps. Default: up to 6000, or 900 for fine-tuning.",
            convert=parsers.parse_positive_integer,
        ),
    ]
    teacher: Annotated[
        Literal["classic", "pretrained"],
        Option(
            "What labels the imagery around sparse polygons. 'pretrained' uses a public neural "
            "network, in training only, and needs the extra of that name.",
            default="classic",
        ),
    ]
    teacher_weights: Annotated[
        PathLike | None,
        Option(
            "The pretrained teacher's directory, or hf://NAME for a model on Hugging Face. "
            "Default: hf://facebook/dinov2-small.",
            metavar="DIRECTORY|URL",
            is_path=True,
        ),
    ]
    initial_model: Annotated[
        Any,
        Option(
            "A model to fine-tune. Its classes, bands and scaling are kept.",
            metavar="MODEL",
            is_path=True,
            convert=parsers.parse_model,
            type_name="Model or path",
        ),
    ]
    label_kind: Annotated[
        Literal["auto", "map", "reference"],
        Option(
            "Whether the labels are a map, which is noisy and may be out of date. 'auto' assumes "
            "so for a map of mrhmm-geo, and for large label rasters in fine-tuning.",
            default="auto",
        ),
    ]
    omit_sample: Annotated[
        bool,
        Option("Store no crops of the training imagery in the model.", default=False),
    ]


class TileOptions(ReadOptions, total=False):
    """The options for reading a mosaic in tiles."""

    tile_size: Annotated[
        int | None,
        Option(
            "The side length of a tile in pixels. It affects memory and speed, not the result.",
            convert=parsers.parse_positive_integer,
        ),
    ]


class RadiometryOptions(TypedDict, total=False):
    """The option for radiometric normalization, which applies to the input of a trained model."""

    adapt: Annotated[
        Literal["auto", "off"],
        Option("Radiometric normalization to match the training imagery.", default="auto"),
    ]


class PredictOptions(RadiometryOptions, LegendOptions, TileOptions, total=False):
    """The options of `predict`."""

    decoder: Annotated[
        Literal["progressive", "joint"],
        Option(
            "'progressive' refines only uncertain blocks; 'joint' decodes all at every level.",
            default="progressive",
        ),
    ]
    effort: Annotated[
        Literal["fast", "balanced", "thorough"],
        Option("How early the progressive decoder stops refining a block.", default="balanced"),
    ]


class CompressOptions(TypedDict, total=False):
    """The option for writing a raster."""

    compress: Annotated[
        Literal["deflate", "zstd"],
        Option(
            "The GeoTIFF compression. ZSTD is smaller, but some programs cannot read it.",
            default="deflate",
        ),
    ]


class MapOptions(CompressOptions, PredictOptions, total=False):
    """The options that `classify` shares with the top level of a job file."""

    confidence: Annotated[
        PathLike | None,
        Option(
            "Also write a raster of each pixel's confidence, from 0 to 100, to this path.",
            metavar="FILE.tif",
            is_path=True,
        ),
    ]
    stac_item: Annotated[
        PathLike | None,
        Option("Also write a STAC item that describes the map.", metavar="FILE.json", is_path=True),
    ]
    aoi: Annotated[
        Any,
        Option(
            "The area of interest: left, bottom, right and top, or a vector file of polygons.",
            metavar="L,B,R,T|FILE",
            convert=parsers.parse_area_of_interest,
            type_name="sequence of float, path, GeoDataFrame or shapely geometry",
            is_path=True,
        ),
    ]
    min_area: Annotated[
        Any,
        Option(
            "The minimum mapping unit, below which regions are removed: up to 1,000 pixels, or "
            "square metres such as 20m2. Classes may have their own: 50,building=20m2,road=0.",
            metavar="N|Nm2|CLASS=N,...",
            default=0,
            convert=parsers.parse_class_min_areas,
            type_name="int, str or dict",
        ),
    ]
    overrides: Annotated[
        Any,
        Option(
            "A vector file or raster of known classes that replace the prediction. If repeated, "
            "later ones take precedence. Settings may follow: roads.gpkg,class=road,width=6.",
            metavar="FILE",
            convert=parsers.parse_overrides,
            type_name="path, GeoDataFrame, DataArray or list of them",
            is_path=True,
            is_repeatable=True,
        ),
    ]
    previous_map: Annotated[
        Any,
        Option(
            "An earlier map to use as a prior, so that a class changes only on real evidence.",
            metavar="OLD.tif",
            convert=parsers.parse_previous_map,
            type_name="path or DataArray",
            is_path=True,
        ),
    ]
    change_probability: Annotated[
        float,
        Option(
            "The prior probability of a change since `previous_map`. A higher one finds smaller "
            "changes, and more false ones.",
            metavar="P",
            default=0.05,
            convert=parsers.parse_change_probability,
        ),
    ]
    shift_tolerance: Annotated[
        int,
        Option(
            "The misregistration of `previous_map`, in pixels, that does not count as change.",
            default=2,
            convert=parsers.parse_shift_tolerance,
        ),
    ]
    work_dir: Annotated[
        PathLike | None,
        Option(
            "The directory for finished tiles, from which a run resumes. Default: next to the map.",
            metavar="DIRECTORY",
            is_path=True,
        ),
    ]
    hold_unusual: Annotated[
        bool,
        Option(
            "Do not publish the map if any file is an anomaly relative to the training imagery.",
            metavar=None,
            default=False,
        ),
    ]


class RunOptions(TypedDict, total=False):
    """The options that select where tasks run."""

    client: Annotated[
        Any,
        Option(
            "The Dask client to run on. Default: the current client, if any.",
            metavar=None,
            type_name="distributed.Client",
        ),
    ]
    workers: Annotated[
        int | None, Option("The number of local threads to run on. Default: one for each core.")
    ]
    timeout: Annotated[
        int,
        Option(
            "Fail if a cluster finishes no task for this many seconds.",
            default=1800,
            convert=parsers.parse_positive_integer,
        ),
    ]


class OverwriteOptions(TypedDict, total=False):
    """The option for replacing an output."""

    overwrite: Annotated[
        Overwrite,
        Option(
            "Replace an existing output. In Python, 'own' replaces only an unedited output of the "
            "same kind.",
            default=False,
        ),
    ]


class WriteOptions(OverwriteOptions, total=False):
    """The options of the overwrite policy in `storage.provenance`."""

    force: Annotated[bool, Option("Recompute the output even if it is up to date.", default=False)]


class PlanOptions(WriteOptions, total=False):
    """The write options of a function that supports a dry run."""

    dry_run: Annotated[
        bool, Option("Validate the inputs and count the tiles, but write nothing.", default=False)
    ]


class JobOptions(PlanOptions, total=False):
    """The options of `run`."""

    skip_gates: Annotated[
        bool, Option("Publish the map even if it fails a quality gate.", default=False)
    ]


class TrainOptions(
    RunOptions, WriteOptions, FileOptions, MismatchOptions, RadiometryOptions, FitOptions
):
    """The options of `train`."""


class ReviewOptions(TrainOptions, total=False):
    """The options of `review`."""

    count: Annotated[
        int,
        Option(
            "The number of query windows to suggest for labelling.",
            default=30,
            convert=parsers.parse_positive_integer,
        ),
    ]
    save_model: Annotated[
        PathLike | None,
        Option("Also write the trained model to this file.", metavar="MODEL", is_path=True),
    ]


class FeaturizeOptions(RunOptions, PlanOptions, TileOptions, FeatureOptions):
    """The options of `featurize`."""


class ClassifyOptions(RunOptions, PlanOptions, MapOptions, total=False):
    """The options of `classify`."""

    keep_tiles: Annotated[
        bool,
        Option(
            "Keep the finished tiles, so that a later run recomputes only those that changed.",
            default=False,
        ),
    ]


class ReferenceOptions(LabelOptions, total=False):
    """The options for reading reference labels, and the keys of a job's `[reference]` table."""

    stratified: Annotated[
        bool,
        Option(
            "Treat the labels as a random sample of points, stratified by mapped class.",
            default=False,
        ),
    ]
    interval_method: Annotated[
        Literal["mover", "wald"],
        Option(
            "The confidence intervals of a stratified sample. 'wald' gives the symmetric ones of "
            "Olofsson et al., which are too narrow for rare classes.",
            default="mover",
        ),
    ]
    objects: Annotated[
        bool,
        Option(
            "Also score each class by object. A match has an IoU over 0.5.",
            default=False,
        ),
    ]


class SampleDesignOptions(TypedDict, total=False):
    """The options that determine a sample, and the keys of a job's `[sample]` table."""

    per_class: Annotated[
        int,
        Option(
            "The number of points in each mapped class.",
            default=100,
            convert=parsers.parse_positive_integer,
        ),
    ]
    seed: Annotated[
        int, Option("The random seed. The same map and seed give the same points.", default=0)
    ]


class OutlineOptions(TypedDict, total=False):
    """The options that determine polygons, and the keys of a job's `[polygons]` table."""

    classes: Annotated[
        Sequence[int | str] | None,
        Option(
            "The classes to polygonize, by name or code. Default: all.",
            metavar="A,B",
            convert=parsers.parse_classes,
        ),
    ]
    simplify: Annotated[
        float,
        Option(
            "The tolerance in metres for simplifying polygon boundaries.",
            metavar="METRES",
            default=0.0,
            convert=parsers.parse_distance,
        ),
    ]
    regularize: Annotated[
        Sequence[int | str] | None,
        Option(
            "The classes whose outlines are squared, such as buildings, by name or code.",
            metavar="A,B",
            convert=parsers.parse_classes,
        ),
    ]


class ChangeOptions(TypedDict, total=False):
    """The options that select the changes to ignore, and the keys of a job's `[compare]` table."""

    min_area: Annotated[
        int | str,
        Option(
            "Ignore changed regions below this many pixels, or square metres such as 20m2.",
            metavar="N|Nm2",
            default=0,
            convert=parsers.parse_min_area,
        ),
    ]
    min_confidence: Annotated[
        int,
        Option(
            "Ignore changed pixels whose confidence in either map is below this, from 0 to 100.",
            default=0,
            convert=parsers.parse_min_confidence,
        ),
    ]
    old_confidence: Annotated[
        Any,
        Option(
            "The old map's confidence raster, or none. Default: the one written with that map.",
            metavar="FILE.tif|none",
            convert=parsers.parse_confidence_input,
            type_name="path or 'none'",
            is_path=True,
        ),
    ]


class ConfidenceInputOptions(TypedDict, total=False):
    """The option for reading the confidence of a map. A job uses its own confidence raster."""

    confidence: Annotated[
        Any,
        Option(
            "The (new) map's confidence raster, or none. Default: the one written with that map.",
            metavar="FILE.tif|none",
            convert=parsers.parse_confidence_input,
            type_name="path or 'none'",
            is_path=True,
        ),
    ]


class ZoneOptions(TypedDict, total=False):
    """The options for zonal statistics, and the keys of a job's `[areas]` table."""

    zones: Annotated[
        Any,
        Option(
            "A vector file of polygons, each of which is measured separately.",
            metavar="FILE",
            convert=parsers.parse_zones,
            type_name="path, GeoDataFrame or shapely geometry",
            is_path=True,
        ),
    ]
    id: Annotated[
        str | None,
        Option("The field that identifies a zone. Default: the feature id.", metavar="FIELD"),
    ]
    layer: Annotated[
        str | None,
        Option("The layer that holds the zones, if the file has several.", metavar="NAME"),
    ]


class EvaluateOptions(RunOptions, ReferenceOptions):
    """The options of `evaluate`."""


class SampleOptions(RunOptions, WriteOptions, SampleDesignOptions):
    """The options of `sample`."""


class PolygonsOptions(RunOptions, WriteOptions, ConfidenceInputOptions, OutlineOptions):
    """The options of `polygons`."""


class AreasOptions(RunOptions, WriteOptions, ZoneOptions):
    """The options of `areas`."""


class CompareOptions(
    RunOptions, WriteOptions, CompressOptions, LabelOptions, ConfidenceInputOptions, ChangeOptions
):
    """The options of `compare`."""


class ExploreOptions(FileOptions, LabelOptions):
    """The options of `explore_map`."""


class WriteMapOptions(RunOptions, OverwriteOptions, CompressOptions, LegendOptions):
    """The options of `write_map`."""


def get_declarations(group: type) -> dict[str, tuple[Any, Option]]:
    """Return the type and the `Option` of each option in `group`, by name."""
    return {name: get_args(annotation) for name, annotation in group.__annotations__.items()}


def list_groups() -> list[type]:
    """Return every option group."""
    return [value for value in globals().values() if is_typeddict(value)]


def get_choices(declared_type: Any) -> tuple[str, ...]:
    """Return the values of a `Literal` type, or () for any other type."""
    return get_args(declared_type) if get_origin(declared_type) is Literal else ()


def get_union_members(declared_type: Any) -> list[Any]:
    """Return the members of a union type except None, or else the type itself."""
    if get_origin(declared_type) not in (Union, UnionType):
        return [declared_type]
    return [member for member in get_args(declared_type) if member is not NoneType]


def format_flag(name: str) -> str:
    """Return the command-line flag for the keyword `name`, such as --tile-size for `tile_size`."""
    return f"--{name.replace('_', '-')}"


def check_path_characters(path: PathLike) -> None:
    """Raise InputError if `path` has a control character, which a Windows separator can cause."""
    if match := re.search(r"[\x00-\x1f\x7f]", os.fspath(path)):
        raise InputError(
            f"The path has the control character {match[0]!r}. In a quoted string, a backslash "
            "starts an escape sequence: separate directories with forward slashes."
        )


def parse_option(declared_type: Any, option: Option, value: Any) -> Any:
    """Convert `value` and check it against `declared_type`. A ValueError says what is expected."""
    if value is None:
        return option.default
    if declared_type is Any:
        return option.convert(value)
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        value = value.item()
    value = option.convert(value)
    members = get_union_members(declared_type)
    if bool in members and isinstance(value, int) and value in (0, 1):
        return bool(value)
    expected_values: list[str] = []
    for member in members:
        if choices := get_choices(member):
            if isinstance(value, str) and value in choices:
                return value
            expected_values += map(repr, choices)
        else:
            member_class = get_origin(member) or member
            if parsers.is_instance(value, member_class):
                return value
            expected_values.append(_TYPE_DESCRIPTIONS[member_class])
    raise ValueError(f"expected {' or '.join(expected_values)}")


def parse_options(group: type, values: Mapping[str, Any]) -> Any:
    """Return every option of `group`, parsed from `values` or else at its default.

    Other keys of `values` are ignored. Raise InputError for an invalid value.
    """
    options = {}
    for name, (declared_type, option) in get_declarations(group).items():
        value = values.get(name)
        try:
            options[name] = parse_option(declared_type, option, value)
        except ValueError as error:
            text = f"of type {type(value).__name__}" if "\n" in repr(value) else repr(value)
            raise InputError(f"`{name}` is {text}; {error}.") from None
    return options


def accept_options(group: type) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator for a public function whose `**options` are those of `group`.

    The function receives every option, parsed or at its default, and an unknown keyword raises
    TypeError. The options are added to its signature and to its docstring's Parameters section.
    """
    declarations = get_declarations(group)
    keywords = {
        name: (declared_type, option.default)
        for name, (declared_type, option) in declarations.items()
    }

    def wrap_function(function: Callable[P, T]) -> Callable[P, T]:
        signature = expand_signature(function, keywords)

        @wraps(function)
        def call_with_options(*args: Any, **kwargs: Any) -> T:
            signature.bind(*args, **kwargs)
            return function(*args, **kwargs | parse_options(group, kwargs))

        call_with_options.__doc__ = _expand_docstring(inspect.getdoc(function) or "", declarations)
        call_with_options.__signature__ = signature  # type: ignore[attr-defined]
        return call_with_options

    return wrap_function


def expand_signature(function: Callable, keywords: dict[str, tuple[Any, Any]]) -> inspect.Signature:
    """Return the signature of `function` with `**options` replaced by keyword-only parameters.

    `keywords` holds the annotation and the default of each new parameter, by name.
    """
    signature = inspect.signature(function)
    *named_parameters, _ = signature.parameters.values()
    keyword_parameters = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default
        )
        for name, (annotation, default) in keywords.items()
    ]
    return signature.replace(parameters=[*named_parameters, *keyword_parameters])


def _expand_docstring(docstring: str, declarations: dict[str, tuple[Any, Option]]) -> str:
    """Add the options to the numpydoc Parameters section, in place of any `**options` entry.

    An option that the section already describes keeps that description.
    """
    headers = list(_SECTION_HEADER_PATTERN.finditer(docstring))
    boundaries = [*(header.start() for header in headers), len(docstring)]
    summary = docstring[: boundaries[0]]
    sections = {
        header[1]: docstring[header.start() : end]
        for header, end in zip(headers, boundaries[1:], strict=True)
    }
    parameters = sections.pop("Parameters", "Parameters\n----------")
    entries = [_OPTIONS_ENTRY_PATTERN.sub("", parameters).rstrip()]
    for name, (declared_type, option) in declarations.items():
        if not re.search(rf"^{name}( :|$)", parameters, re.MULTILINE):
            entries.append(_format_parameter(name, declared_type, option))
    return "\n\n".join(part.rstrip() for part in (summary, "\n".join(entries), *sections.values()))


def _format_parameter(name: str, declared_type: Any, option: Option) -> str:
    """Return the numpydoc entry of one option."""
    type_text = option.type_name or " or ".join(map(_format_type, get_union_members(declared_type)))
    default_text = "optional" if option.default is None else f"default={option.default!r}"
    description = textwrap.indent(textwrap.fill(option.help, _DOCSTRING_WIDTH), "    ")
    return f"{name} : {type_text}, {default_text}\n{description}"


def _format_type(member: Any) -> str:
    if choices := get_choices(member):
        return " or ".join(map(repr, choices))
    if get_origin(member) is Sequence:
        item_types = get_union_members(get_args(member)[0])
        return f"sequence of {' or '.join(map(_format_type, item_types))}"
    return (get_origin(member) or member).__name__
