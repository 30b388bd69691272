"""Replacement of a file together with the sidecars that describe it.

No storage replaces two files at once. A previous sidecar is therefore emptied first, so that at no
time is a file next to the sidecar of another one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mrhmm_geo.storage import multipart
from mrhmm_geo.storage.filesystem import exists, read_files
from mrhmm_geo.storage.multipart import PendingFile
from mrhmm_geo.storage.provenance import read_signature


class PendingSidecar(NamedTuple):
    """The complete but uncommitted content of a sidecar."""

    file: PendingFile
    placeholder: bytes
    """Valid content that describes nothing."""


@contextmanager
def replace_sidecars(
    path: str, sidecars: Sequence[PendingSidecar], scratch_directory: Path
) -> Iterator[None]:
    """Commit `sidecars` in their order, after a `with` block that replaces the file at `path`.

    If the block raises and that file is unchanged, the previous sidecars are restored.
    """

    def write_sidecar(sidecar: PendingSidecar, content: bytes) -> None:
        with multipart.prepare_file(sidecar.file.path, content, scratch_directory) as file:
            file.commit()

    def read_file_signature() -> str | None:
        return read_signature(path) if exists(path) else None

    existing = [sidecar for sidecar in sidecars if exists(sidecar.file.path)]
    previous_contents = read_files([sidecar.file.path for sidecar in existing])
    previous_signature = read_file_signature() if existing else None
    try:
        for sidecar in reversed(existing):
            write_sidecar(sidecar, sidecar.placeholder)
        yield
    except BaseException:
        if existing and read_file_signature() == previous_signature:
            for sidecar, content in zip(existing, previous_contents, strict=True):
                write_sidecar(sidecar, content)
        raise
    for sidecar in sidecars:
        sidecar.file.commit()
