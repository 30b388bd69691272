"""Staged files and the work directory."""

import numpy as np
import pytest

from mrhmm_geo.legend import Legend
from mrhmm_geo.maps import cog, staging
from mrhmm_geo.maps.staging import WorkDirectory
from mrhmm_geo.window import Window

TILE = Window(0, 0, 8, 8)
NAME = "0_0.tile"


@pytest.fixture
def work_directory(tmp_path):
    work_directory = WorkDirectory(str(tmp_path), tmp_path)
    with work_directory.open():
        yield work_directory


@pytest.fixture
def packed():
    code_table = Legend.from_names({0: "a", 1: "b"}).code_table
    fragments = cog.compress_tile(np.eye(8, dtype=np.uint8), code_table, TILE, (9, 9), "deflate")
    return staging.pack_file(NAME, [fragments], {"pixels": 64})


def test_verify_tile_returns_the_file_and_its_metadata(work_directory, packed):
    file = work_directory.save(packed)
    assert staging.verify_tile(NAME, work_directory) == (file, {"pixels": 64})


def test_verify_tile_rejects_any_damaged_byte_or_truncation(work_directory, packed, tmp_path):
    content = packed.content
    for index, byte in enumerate(content):
        for damaged in content[:index], content[:index] + bytes([byte ^ 1]) + content[index + 1 :]:
            (tmp_path / NAME).write_bytes(damaged)
            assert staging.verify_tile(NAME, work_directory) == (None, None)


def test_verify_tile_rejects_the_content_of_another_tile(work_directory, packed, tmp_path):
    (tmp_path / "0_8.tile").write_bytes(packed.content)
    assert staging.verify_tile("0_8.tile", work_directory) == (None, None)


def test_verify_tile_rejects_another_format_version(work_directory, packed, monkeypatch):
    work_directory.save(packed)
    monkeypatch.setattr(staging, "_FORMAT_VERSION", staging._FORMAT_VERSION + 1)
    assert staging.verify_tile(NAME, work_directory) == (None, None)


def test_reads_fail_for_a_file_that_changed_after_it_was_staged(work_directory, packed, tmp_path):
    file = work_directory.save(packed)
    [table] = work_directory.iter_tables([file])
    (tmp_path / NAME).write_bytes(bytes(file.size))
    with pytest.raises(OSError, match="changed while the map was written"):
        work_directory.read_fragments(table)
    with pytest.raises(OSError, match="changed while the map was written"):
        list(work_directory.iter_tables([file]))


def test_save_fails_once_another_run_has_opened_the_directory(work_directory, packed, tmp_path):
    with WorkDirectory(str(tmp_path), tmp_path).open(), pytest.raises(OSError, match="another run"):
        work_directory.save(packed)
    assert list(tmp_path.iterdir()) == []


def test_for_output_is_next_to_a_map_in_s3_by_default(tmp_path):
    output = "s3://maps/2026/map.tif"
    assert WorkDirectory.for_output(output).path == f"{output}.work"
    assert WorkDirectory.for_output(output, "s3://scratch/").path.startswith(
        "s3://scratch/map.tif."
    )
    assert WorkDirectory.for_output(output, tmp_path).path.startswith(f"{tmp_path}/map.tif.")
