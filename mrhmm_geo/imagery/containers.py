"""Opening Zarr and NetCDF imagery by its path, as an xarray Dataset with a file signature."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from mrhmm_geo.errors import InputError
from mrhmm_geo.objects import import_extra
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.gdal import read_raster
from mrhmm_geo.storage.listing import has_suffix
from mrhmm_geo.storage.paths import compute_digest, is_remote, redact_urls
from mrhmm_geo.storage.provenance import format_remote_signature, make_changed_error, read_signature

if TYPE_CHECKING:
    import xarray as xr

_NETCDF_SUFFIXES = ".nc", ".nc4"


class Container(NamedTuple):
    """A Zarr store or a NetCDF file, with the signature that it had when it was opened."""

    path: str
    signature: str

    def verify(self) -> None:
        """Raise OSError if the content has changed."""
        if _read_container_signature(self.path) != self.signature:
            raise make_changed_error(self.path)


def is_container(path: str) -> bool:
    """Return whether `path` is named as Zarr, or is NetCDF that GDAL cannot read as one raster."""
    if not has_suffix(path, *_NETCDF_SUFFIXES):
        return filesystem.is_zarr_path(path)
    try:
        return not read_raster(path, lambda dataset: dataset.count, sidecars=False)
    except OSError:  # GDAL reads no remote NetCDF, and a glob pattern is no file
        return is_remote(path)


def open_container(path: str) -> tuple[xr.Dataset, Container]:
    """Open the Zarr group or the NetCDF file at the resolved `path` lazily."""
    import xarray as xr

    from mrhmm_geo.imagery.array_layout import DEFAULT_CHUNK_SIDE

    if has_suffix(path, *_NETCDF_SUFFIXES):
        import_extra("h5netcdf", "netcdf", "NetCDF imagery")
        target = filesystem.open_bytes(path) if is_remote(path) else path
        options = {}
    else:
        target = filesystem.get_zarr_store(path, to_write=False)
        options = {"engine": "zarr", "consolidated": False}
    try:
        container = Container(path, _read_container_signature(path))
        dataset = xr.open_dataset(target, decode_coords="all", **options)  # type: ignore[arg-type]
    except (FileNotFoundError, LookupError, ValueError) as error:
        raise InputError(
            f"{redact_urls(path)} cannot be opened with xarray: {redact_urls(error).rstrip('.')}. "
            "Check the path, or open it yourself and pass the array."
        ) from None
    if not dataset.data_vars:
        raise InputError(f"{redact_urls(path)} is not a feature store, and holds no imagery.")
    if (date_count := dataset.sizes.get("time", 1)) > 1:
        raise InputError(
            f"{redact_urls(path)} has {date_count} time steps. Open it with xarray, and pass one "
            "date, as in data.isel(time=0), or a composite."
        )
    chunked = dataset.chunk(DEFAULT_CHUNK_SIDE, token=compute_digest(tuple(container)))
    chunked.set_close(dataset.close)  # marks the variables' order as the store's, not a user's
    return chunked, container


def _read_container_signature(path: str) -> str:
    if has_suffix(path, *_NETCDF_SUFFIXES):
        return read_signature(path)
    entries = filesystem.get_filesystem(path).find(path, detail=True)
    return compute_digest(
        [
            (name, entry["size"], format_remote_signature(entry) or entry.get("mtime"))
            for name, entry in sorted(entries.items())
        ]
    )
