"""Expand paths, directories, glob patterns and URLs into files, and classify files by suffix.

A *sidecar* is a file that describes a raster of the same name, such as a world file or overviews.
"""

import glob
import os
import re
import zipfile
import zlib
from collections.abc import Iterable
from os.path import basename, isdir  # `Path` costs ten times as much for each file
from pathlib import Path
from typing import NamedTuple

from mrhmm_geo.errors import InputError
from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.options import Paths
from mrhmm_geo.storage.filesystem import get_filesystem
from mrhmm_geo.storage.paths import is_object_url, is_remote, redact_urls, resolve_path

RASTER_SUFFIXES = (
    *(".tif", ".tiff", ".gtif", ".gtiff", ".geotiff", ".btf", ".cog", ".jp2", ".j2k", ".jpg"),
    *(".jpeg", ".png", ".webp", ".bmp", ".gif", ".img", ".bil", ".bip", ".bsq", ".ntf", ".vrt"),
    *(".nitf", ".ecw", ".sid", ".jpx", ".jxl", ".pix", ".ers", ".kea", ".rst"),
)
_SIDECAR_SUFFIXES = (
    *(".xml", ".aux", ".ovr", ".rrd", ".msk", ".prj", ".hdr", ".rpb", ".imd", ".txt", ".md"),
    *(".tfw", ".tifw", ".jgw", ".jpw", ".pgw", ".j2w", ".wld", ".json", ".csv", ".pdf", ".qml"),
)
KML_SUFFIXES = ".kml", ".kmz"
TABLE_SUFFIXES = ".csv", ".tsv", ".txt"
JSON_SUFFIXES = ".geojson", ".json"
PARQUET_SUFFIXES = ".parquet", ".geoparquet"
ARCHIVE_SUFFIXES = ".zip", ".tar", ".tar.gz", ".tgz"
VECTOR_SUFFIXES = (
    *(".gpkg", ".shp", ".fgb", ".gml", ".sqlite", ".gdb", ".tab", ".mif", ".geojsonl"),
    *(".geojsons", *JSON_SUFFIXES, *KML_SUFFIXES, *TABLE_SUFFIXES, *ARCHIVE_SUFFIXES),
    *PARQUET_SUFFIXES,
)
_AMBIGUOUS_SUFFIXES = ".json", *TABLE_SUFFIXES, *ARCHIVE_SUFFIXES
"""The vector formats that are also used for notes and metadata."""


class Listing(NamedTuple):
    """The entries of a directory, or the matches of a glob pattern."""

    paths: list[str]
    """Unsorted paths or URLs, including subdirectories and hidden files."""
    is_pattern: bool


def resolve_paths(paths: Paths) -> list[str]:
    """Return one path or a sequence of paths as a list of absolute paths and URLs."""
    is_single = isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable)
    return [resolve_path(path) for path in ([paths] if is_single else paths)]  # type: ignore


def resolve_arguments(paths: Paths, sidecar_suffixes: tuple[str, ...]) -> list[str]:
    """Resolve `paths` and drop duplicates, and sidecars unless there is nothing else.

    A shell that expands `directory/*` passes the sidecars too.
    """
    arguments = list(dict.fromkeys(resolve_paths(paths)))
    return [path for path in arguments if not has_suffix(path, *sidecar_suffixes)] or arguments


def expand_path(path: str, file_suffixes: tuple[str, ...]) -> Listing | None:
    """List the directory or the glob pattern at the resolved `path`, locally or in S3.

    Return None if `path` is a single file. An S3 URL with one of `file_suffixes` is taken to be a
    file without a request. The listing is empty if nothing exists at `path`.
    """
    if isinstance(path, MemoryPath):
        return None
    if is_object_url(path):
        return _expand_object_url(path, file_suffixes)
    if is_remote(path) or path.startswith("/vsi") or Path(path).is_file():
        return None
    if Path(path).is_dir():
        return Listing([entry.path for entry in os.scandir(path)], is_pattern=False)
    # Brackets are either a character class or part of a directory's name.
    for pattern in path, path.replace("[", "[[]"):
        matches = glob.glob(pattern, recursive=True)  # noqa: PTH207 (the pattern is absolute)
        if not all(Path(match).is_dir() for match in matches):
            break
    return Listing(matches, is_pattern=True)


def _expand_object_url(url: str, file_suffixes: tuple[str, ...]) -> Listing | None:
    is_pattern = "*" in url or "?" in url
    if not is_pattern and url.lower().endswith(file_suffixes):
        return None
    try:
        file_system = get_filesystem(url)
        keys = file_system.glob(url) if is_pattern else file_system.ls(url, detail=False)
    except FileNotFoundError:
        keys = []
    except InputError:
        raise
    except Exception as error:  # each storage library has its own exception types
        raise InputError(
            f"{redact_urls(url)} cannot be listed: {redact_urls(error).rstrip('.')}. Check the "
            "endpoint and the credentials."
        ) from None
    scheme = url.partition("://")[0]
    urls = [f"{scheme}://{key}" for key in keys]
    return None if urls == [url] else Listing(urls, is_pattern)


def find_rasters(paths: Paths) -> list[str]:
    """Return the distinct rasters that the files, patterns, directories and URLs in `paths` name.

    Arguments keep their order. The files of one argument are in natural order, B2 before B10.
    """
    arguments = resolve_arguments(paths, _SIDECAR_SUFFIXES)
    if not arguments:
        raise InputError("No rasters were given. Name a file, a directory, a glob or a URL.")
    rasters = {path: sorted(_list_rasters(path), key=_get_natural_sort_key) for path in arguments}
    if unmatched := [f"  {redact_urls(path)}" for path, files in rasters.items() if not files]:
        raise InputError(
            "No raster was found at:\n" + "\n".join(unmatched) + "\nCheck the path. A directory is "
            "searched for .tif, .jp2, .jpg, .png and the like; include subdirectories with a glob "
            "such as 'directory/**/*.tif'."
        )
    return list(dict.fromkeys(file for files in rasters.values() for file in files))


def find_imagery(paths: Paths) -> list[str]:
    """Like `find_rasters`, but a local zip archive stands for the rasters in it."""
    return [member for path in find_rasters(paths) for member in _list_zipped_rasters(path)]


def _list_zipped_rasters(path: str) -> list[str]:
    if not path.lower().endswith(".zip") or not Path(path).is_file():
        return [path]
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated, or is no zip archive. Copy or download it again.")
    with zipfile.ZipFile(path) as archive:
        names = sorted(_select_rasters(archive.namelist()), key=_get_natural_sort_key)
    return [f"/vsizip/{path}/{name}" for name in names] or [path]


def verify_zipped_file(path: str) -> None:
    """Raise OSError if `path` is in a local zip archive and fails its CRC, which GDAL ignores."""
    match = re.fullmatch(r"/vsizip/(?!/vsi)(.+?\.zip)/(.+)", path, re.IGNORECASE)
    if not match or not zipfile.is_zipfile(match[1]):
        return
    try:
        with zipfile.ZipFile(match[1]) as archive, archive.open(match[2]) as member:
            while member.read(1 << 20):
                pass
    except (KeyError, NotImplementedError):  # GDAL accepts other spellings, and Deflate64
        return
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise OSError(f"{path} is damaged: {error}") from None


def _list_rasters(path: str) -> list[str]:
    listing = expand_path(path, RASTER_SUFFIXES)
    if listing is None:
        return [path]
    files = [entry for entry in listing.paths if is_remote(entry) or not isdir(entry)]  # noqa: PTH112
    rasters = _select_rasters(files)
    if listing.is_pattern and not rasters:  # it may match a format that is not in RASTER_SUFFIXES
        return [file for file in files if not file.lower().endswith(_SIDECAR_SUFFIXES)]
    return rasters


def _select_rasters(files: list[str]) -> list[str]:
    visible_files = [file for file in files if not basename(file).startswith(".")]  # noqa: PTH119
    # An ENVI data file may have any suffix or none, so it is recognized by its header file.
    envi_stems = {file[:-4] for file in visible_files if file.lower().endswith(".hdr")}
    rasters = [
        file
        for file in visible_files
        if file.lower().endswith(RASTER_SUFFIXES)
        or file in envi_stems
        or re.sub(r"(?i)\.(dat|raw|bin|envi)$", "", file) in envi_stems
    ]
    # A VRT in a directory with other rasters is an index of them.
    return [file for file in rasters if not file.lower().endswith(".vrt")] or rasters


def _get_natural_sort_key(path: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path), path


def has_suffix(path: str, *suffixes: str) -> bool:
    """Return whether `path` ends in one of `suffixes`, ignoring case and the query of a URL."""
    return redact_urls(path).lower().endswith(suffixes)


def is_vector(path: str) -> bool:
    """Return whether `path` has the suffix of a vector format or of an archive."""
    if isinstance(path, MemoryPath):
        return not isinstance(path.content, bytes)
    return has_suffix(path, *VECTOR_SUFFIXES)


def is_unambiguous_vector(path: str) -> bool:
    """Return whether `path` has the suffix of a format that is used for vector features only."""
    return is_vector(path) and not has_suffix(path, *_AMBIGUOUS_SUFFIXES)


def select_vectors(paths: list[str]) -> list[str]:
    """Return the sorted vector files among `paths`, without the notes that accompany them."""
    vectors = sorted(filter(is_vector, paths))
    unambiguous = [path for path in vectors if is_unambiguous_vector(path)]
    return unambiguous or [path for path in vectors if not has_suffix(path, ".txt")] or vectors
