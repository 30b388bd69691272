"""What a run has read of its input files, kept for the next run in the work directory.

The cache maps keys to bytes. A key is a digest of everything that its value depends on, including
the signatures of the files, so an entry cannot become stale: a change gives another key.

It is stored as a NumPy archive without pickles, which `docs/formats.md` describes.
"""

import io
import os

import numpy as np
import rasterio
from rasterio.env import getenv, hasenv

from mrhmm_geo import _version
from mrhmm_geo.storage.paths import compute_digest

FORMAT_VERSION = 1

_SETTING_PREFIXES = "GDAL_", "GTIFF_", "OSR_", "PROJ_"
"""The environment variables that can change how GDAL interprets a file."""


class InputCache:
    """The entries of `content`, which is ignored if it is damaged or from other software."""

    def __init__(self, content: bytes | None = None) -> None:
        self._software_digest = _compute_software_digest()
        self._stored = self._parse_content(content) if content else {}
        self._used: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if there is none."""
        if key not in self._used and key in self._stored:
            self._used[key] = self._stored[key]
        return self._used.get(key)

    def put(self, key: str, value: bytes) -> None:
        """Set the value of `key`, which is a result of `compute_digest`."""
        self._used[key] = value

    def serialize(self) -> bytes | None:
        """Return the entries that this run has used, or None if they are the stored ones."""
        if self._used.keys() == self._stored.keys():
            return None
        buffer = io.BytesIO()
        np.savez(
            buffer,
            format=FORMAT_VERSION,
            software=self._software_digest,
            keys=np.array(list(self._used), bytes),
            sizes=np.array(list(map(len, self._used.values())), np.int64),
            values=np.frombuffer(b"".join(self._used.values()), np.uint8),
        )
        return buffer.getvalue()

    def _parse_content(self, content: bytes) -> dict[str, bytes]:
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as archive:
                if (
                    archive["format"] != FORMAT_VERSION
                    or archive["software"] != self._software_digest
                ):
                    return {}
                keys = archive["keys"].astype(str).tolist()
                values = io.BytesIO(archive["values"])
                return dict(zip(keys, map(values.read, archive["sizes"].tolist()), strict=True))
        except Exception:  # the archive has checksums, but its parsers raise many types
            return {}


def _compute_software_digest() -> str:
    """Return a digest of the versions and settings that determine what is read from a file."""
    settings = dict(os.environ) | (getenv() if hasenv() else {})
    return compute_digest(
        _version.VERSION,
        rasterio.__gdal_version__,
        rasterio.__proj_version__,
        sorted(
            (name, str(value))
            for name, value in settings.items()
            if name.startswith(_SETTING_PREFIXES)
        ),
    )
