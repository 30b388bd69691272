"""Output paths, atomic writes and locks on the local file system."""

import pytest

from mrhmm_geo.errors import InputError
from mrhmm_geo.storage.filesystem import lock_output, resolve_output_path, write_atomically


def test_resolve_output_path_rejects_a_control_character():
    with pytest.raises(InputError, match="backslash"):
        resolve_output_path("maps\new.tif")


def test_write_atomically_keeps_the_previous_file_after_a_failure(tmp_path):
    path = tmp_path / "map.tif"
    path.write_text("previous")
    with pytest.raises(RuntimeError), write_atomically(path) as partial_path:
        partial_path.write_text("incomplete")
        raise RuntimeError
    assert path.read_text() == "previous"
    assert list(tmp_path.iterdir()) == [path]


def test_write_atomically_replaces_the_file_instead_of_modifying_it(tmp_path):
    path = tmp_path / "map.tif"
    path.write_text("previous")
    with path.open() as reader:
        with write_atomically(path) as partial_path:
            partial_path.write_text("new")
        assert reader.read() == "previous"
    assert path.read_text() == "new"


def test_lock_output_rejects_a_second_writer(tmp_path):
    lock_path = tmp_path / "map.lock"
    with (
        lock_output(lock_path, "map.tif"),
        pytest.raises(InputError, match=r"Another run.*map\.lock.*stale"),
        lock_output(lock_path, "map.tif"),
    ):
        pass
    assert not lock_path.exists()
