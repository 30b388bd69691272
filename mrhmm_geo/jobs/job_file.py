"""Read and validate a job file, whose keys `docs/jobs.md` describes.

Each TOML table is a pydantic model. Keys that are also options of a function are generated from
its option group, so that they have the same types and defaults.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, Field, StrictInt, ValidationInfo, model_validator

from mrhmm_geo.errors import InputError
from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.options import (
    ChangeOptions,
    FitOptions,
    MapOptions,
    Option,
    OutlineOptions,
    PathLike,
    ReferenceOptions,
    SampleDesignOptions,
    ZoneOptions,
    check_path_characters,
    get_declarations,
    parse_option,
)
from mrhmm_geo.storage.filesystem import is_zarr_path
from mrhmm_geo.storage.paths import resolve_path

MAX_JOB_BYTES = 16 << 20
"""The size limit of a job file, so that a raster passed by mistake is not read into memory."""

_BACKSLASH_HINT = (
    " Inside double quotes, a backslash starts an escape sequence: separate directories with "
    "forward slashes."
)


def _resolve_job_path(path: Any, info: ValidationInfo) -> Any:
    """Resolve `path` against the job's directory, `info.context`. Other types pass unchanged."""
    if isinstance(path, MemoryPath) or not isinstance(path, str | os.PathLike):
        return path
    if not (text := os.fspath(path)):
        raise ValueError("the path is empty")
    check_path_characters(text)
    if os.name != "nt" or "://" in text:
        if "\\" in text:
            raise ValueError("the path has a backslash; separate directories with forward slashes")
        if re.match("[A-Za-z]:/", text):
            raise ValueError("the path has a Windows drive letter, but this system is not Windows")
    if "://" in text:
        return text
    return resolve_path(text if text.startswith(("~", "/")) else Path(info.context or ".", text))


def _ensure_list(paths: Any) -> Any:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


JobPath = Annotated[str, BeforeValidator(_resolve_job_path)]
JobPaths = Annotated[list[JobPath], BeforeValidator(_ensure_list), Field(min_length=1)]
PositiveInteger = Annotated[StrictInt, Field(gt=0)]


class _Table(pydantic.BaseModel, extra="forbid"):
    """A TOML table that rejects an unknown key, and suggests the closest valid one."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        errors = []
        for key in table if isinstance(table, Mapping) else ():
            if key in valid_keys:
                continue
            if key in ("workers", "scheduler", "timeout"):
                errors.append(f"unknown key {key!r}; it belongs in the table [cluster]")
            elif matches := difflib.get_close_matches(str(key).lower(), valid_keys, 1):
                errors.append(f"unknown key {key!r}; did you mean {matches[0]!r}?")
            else:
                errors.append(f"unknown key {key!r}; choose from {', '.join(valid_keys)}")
        if errors:
            raise ValueError("\n  ".join(errors))
        return table

    def get_values(self, *names: str) -> list[Any]:
        """Return the values of those of the keys `names` that are set."""
        return [value for name in names if (value := getattr(self, name))]


def _create_table_class(group: type) -> Any:
    """Return a subclass of `_Table` whose keys are the options of `group`."""

    def create_field(declared_type: Any, option: Option) -> Any:
        def parse_value(value: Any, info: ValidationInfo) -> Any:
            value = parse_option(declared_type, option, value)
            if option.is_path and option.is_repeatable and value:
                return [_resolve_job_path(path, info) for path in value]
            return _resolve_job_path(value, info) if option.is_path else value

        return Annotated[declared_type, BeforeValidator(parse_value)], option.default

    fields = {
        name: create_field(declared_type, option)
        for name, (declared_type, option) in get_declarations(group).items()
    }
    return pydantic.create_model(group.__name__, __base__=_Table, **fields)


class Reference(_create_table_class(ReferenceOptions)):  # type: ignore[misc]
    """The `[reference]` table: labels that each new map is scored against."""

    labels: JobPaths


class Train(_create_table_class(FitOptions)):  # type: ignore[misc]
    """The `[train]` table. Without `images`, the model is trained on the job's imagery."""

    labels: JobPaths
    images: JobPaths | None = None


class Sample(_create_table_class(SampleDesignOptions)):  # type: ignore[misc]
    """The `[sample]` table: the arguments of `sample`."""

    output: JobPath


class Polygons(_create_table_class(OutlineOptions)):  # type: ignore[misc]
    """The `[polygons]` table: the arguments of `polygons`."""

    output: JobPath


class Areas(_create_table_class(ZoneOptions)):  # type: ignore[misc]
    """The `[areas]` table: the arguments of `areas` for zonal statistics."""

    zones: JobPath
    output: JobPath


class Compare(_create_table_class(ChangeOptions)):  # type: ignore[misc]
    """The `[compare]` table: the arguments of `compare`, whose new map is the job's."""

    old: JobPath
    output: JobPath | None = None

    @model_validator(mode="after")
    def _check_key_combination(self) -> Self:
        if self.old_confidence and not self.min_confidence:
            raise ValueError("old_confidence needs min_confidence")
        return self


class Tls(_Table):
    """The `[cluster.tls]` table: the client's certificate files."""

    ca_file: JobPath
    cert: JobPath
    key: JobPath | None = None


class Cluster(_Table):
    """The `[cluster]` table: local threads, a running scheduler, or a cluster class to start."""

    workers: PositiveInteger | None = None
    scheduler: str | None = None
    tls: Tls | None = None
    class_name: str | None = Field(default=None, alias="class")
    arguments: dict[str, Any] = {}
    scale: PositiveInteger | None = None
    timeout: PositiveInteger | None = None

    @model_validator(mode="after")
    def _check_key_combination(self) -> Self:
        if len(self.get_values("workers", "scheduler", "class_name")) > 1:
            raise ValueError("give only one of workers, scheduler and class")
        if self.tls and not (self.scheduler or "").startswith("tls://"):
            raise ValueError("tls needs a scheduler whose address starts with tls://")
        if (self.arguments or self.scale) and not self.class_name:
            raise ValueError("arguments and scale need a class")
        return self


class Job(_create_table_class(MapOptions)):  # type: ignore[misc]
    """The top level of a job file, with every path resolved."""

    images: JobPaths
    model: JobPath
    output: JobPath
    store: JobPath | None = None
    max_loss: Annotated[float, Field(ge=0, le=1, strict=True)] = 0.1
    max_class_shift: Annotated[float, Field(gt=0, le=1, strict=True)] = 0.22
    summary: Annotated[JobPath, Field(pattern=r"\.json$")] | None = None
    report: Annotated[JobPath, Field(pattern=r"\.html?$")] | None = None

    train: Train | None = None
    reference: Reference | None = None
    sample: Sample | None = None
    polygons: Polygons | None = None
    areas: Areas | None = None
    compare: Compare | None = None
    cluster: Cluster = Cluster()

    @model_validator(mode="after")
    def _check_output_format(self) -> Self:
        if is_zarr_path(self.output):
            raise ValueError("output: a job's gates and report need a GeoTIFF; give a .tif path")
        return self

    @model_validator(mode="after")
    def _check_confidence_output(self) -> Self:
        if self.compare and self.compare.min_confidence and not self.confidence:
            raise ValueError("compare.min_confidence needs the top-level key confidence")
        return self

    @property
    def summary_path(self) -> str:
        """The path of the JSON summary, which defaults to a sibling of the map."""
        return self.summary or self._replace_output_suffix(".summary.json")

    @property
    def report_path(self) -> str:
        """The path of the HTML report, which defaults to a sibling of the map."""
        return self.report or self._replace_output_suffix(".report.html")

    def _replace_output_suffix(self, suffix: str) -> str:
        return self.output.removesuffix(Path(self.output).suffix) + suffix


def load_job(job: PathLike | Mapping[str, Any]) -> Job:
    """Return the validated job from a TOML file or from a mapping of its keys.

    Relative paths start at the file's directory, or at the working directory for a mapping.
    Raise InputError, which lists every invalid key.
    """
    if isinstance(job, Mapping):
        return _validate_job(job, "The job", Path.cwd())
    path = Path(resolve_path(job))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JOB_BYTES + 1)
        if len(content) > MAX_JOB_BYTES:
            raise InputError(
                f"{path} is larger than {MAX_JOB_BYTES >> 20} MiB, the limit for a job file. "
                "Give the path of a TOML job file."
            )
        keys = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"The job file {job} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = _BACKSLASH_HINT if b"\\" in content else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    return _validate_job(keys, str(path), path.parent)


def _validate_job(keys: Mapping[str, Any], job_name: str, base_directory: Path) -> Job:
    try:
        return Job.model_validate(keys, context=base_directory)
    except pydantic.ValidationError as error:
        lines = "".join(f"\n  {_format_error(details)}" for details in error.errors())
        raise InputError(f"{job_name} needs changes:{lines}") from None


def _format_error(details: Any) -> str:
    """Return one pydantic error as "key: message". The value is omitted, as it may be a secret."""
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    is_missing = details["type"] == "missing"
    message = "missing" if is_missing else details["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message
