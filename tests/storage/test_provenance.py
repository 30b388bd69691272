"""The overwrite policy, for each state of the existing file."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from mrhmm_geo.errors import InputError
from mrhmm_geo.storage.provenance import Provenance, check_marked_file, check_output, protect_inputs

PROVENANCE = Provenance(seed=0)
RECORDS = {
    "current": {"kind": "map", **PROVENANCE.to_record()},
    "stale": {"kind": "map", **Provenance(seed=1).to_record()},
    "other kind": {"kind": "model", **PROVENANCE.to_record()},
    "no record": None,
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "output").write_text("content")
    return str(tmp_path / "output")


def check_map(path, state, overwrite=False, force=False, verify=None):
    options = {"overwrite": overwrite, "force": force}
    return check_output(path, "map", PROVENANCE, RECORDS[state], options, verify)


@pytest.mark.parametrize("overwrite", [False, "own", True])
def test_check_output_reuses_a_current_file_unless_forced(path, overwrite):
    assert check_map(path, "current", overwrite).up_to_date
    assert not check_map(path, "current", overwrite, force=True).up_to_date


@pytest.mark.parametrize(
    ("state", "overwrite"),
    [("stale", "own"), ("stale", True), ("other kind", True), ("no record", True)],
)
def test_check_output_allows_a_replacement(path, state, overwrite):
    status = check_map(path, state, overwrite)
    assert not status.up_to_date
    assert status.record == RECORDS["current"]


@pytest.mark.parametrize(
    ("state", "overwrite", "message"),
    [
        ("stale", False, "the seed changed"),
        ("other kind", "own", "no map"),
        ("no record", "own", "no map"),
    ],
)
def test_check_output_rejects_a_replacement_even_if_forced(path, state, overwrite, message):
    with pytest.raises(InputError, match=f"{message}.*overwrite=True"):
        check_map(path, state, overwrite, force=True)


def test_check_output_accepts_a_new_path(tmp_path):
    assert not check_map(str(tmp_path / "new"), "no record").up_to_date


def test_check_output_never_replaces_a_directory(tmp_path):
    with pytest.raises(InputError, match="is a directory"):
        check_map(str(tmp_path), "no record", overwrite=True)


def test_check_output_does_not_reuse_a_modified_file(path):
    assert not check_map(path, "current", True, verify=Mock(return_value=False)).up_to_date


@pytest.mark.parametrize(("overwrite", "call_count"), [("own", 1), (True, 0)])
def test_check_output_verifies_a_stale_file_only_if_edits_matter(path, overwrite, call_count):
    verify = Mock(return_value=True)
    check_map(path, "stale", overwrite, verify=verify)
    assert verify.call_count == call_count


def test_check_marked_file_requires_the_marker_or_overwrite(path):
    check_marked_file(path, b"tent", "own")
    check_marked_file(path, b"marker", True)
    with pytest.raises(InputError, match="overwrite=True"):
        check_marked_file(path, b"marker", "own")
    with pytest.raises(InputError, match="is a directory"):
        check_marked_file(str(Path(path).parent), b"marker", True)


@pytest.mark.parametrize("names", [["in/a.zarr"], ["in/a.zarr/map.tif"], ["in"], ["out", "out"]])
def test_protect_inputs_rejects_overlapping_paths(tmp_path, names):
    with pytest.raises(InputError, match="would overwrite"):
        protect_inputs([str(tmp_path / name) for name in names], [str(tmp_path / "in/a.zarr")])


@pytest.mark.parametrize("name", ["link.tif", "linked_directory/a.tif"])
def test_protect_inputs_follows_links(tmp_path, name):
    (tmp_path / "link.tif").symlink_to(tmp_path / "in/a.tif")
    (tmp_path / "linked_directory").symlink_to(tmp_path / "in")
    with pytest.raises(InputError, match="would overwrite"):
        protect_inputs([str(tmp_path / "in/a.tif")], [str(tmp_path / name)])
