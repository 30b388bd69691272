"""After damage or a change, a run gives the correct map, or fails and keeps the previous one."""

import os
import shutil
import stat
from dataclasses import replace

import numpy as np
import pytest
import zarr
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from mosaics import (
    assert_expected_map,
    get_expected_map,
    get_mosaic_model,
    get_mosaic_pixels,
    read_first_band,
    replace_mosaic_file,
    write_mosaic,
    write_mosaic_file,
)

import mrhmm_geo as mg
from mrhmm_geo.execution import progress
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.feature_store import writer
from mrhmm_geo.storage.filesystem import write_atomically

DAMAGE_KINDS = st.sampled_from(["zeros", "bit flip", "truncation", "another file"])
FILE_FRACTIONS = st.floats(0, 0.999)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A directory with a feature store, its map and the map's staged tiles."""
    directory = tmp_path_factory.mktemp("finished")
    store = directory / "store.zarr"
    mg.featurize(write_mosaic(directory / "ortho"), store, tile_size=384)
    mg.classify(store, get_mosaic_model(), directory / "map.tif", tile_size=256, keep_tiles=True)
    return directory


def inject_damage(path, kind, fraction):
    """Damage the file at `fraction` of its length, and return whether its bytes changed."""
    original = path.read_bytes()
    data = bytearray(original)
    offset = int(fraction * len(data))
    if kind == "zeros":
        data[offset : offset + 4096] = bytes(len(data[offset : offset + 4096]))
    elif kind == "bit flip":
        data[offset] ^= 1
    elif kind == "truncation":
        del data[offset:]
    elif siblings := sorted(set(filter(os.path.isfile, path.parent.iterdir())) - {path}):
        data = siblings[0].read_bytes()
    path.write_bytes(data)
    return data != original


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    ["store.zarr/*/*/c/**/*", "store.zarr/ledger/c/0/0/0", "store.zarr/zarr.json", "*.work/*"],
)
@given(kind=DAMAGE_KINDS, fraction=FILE_FRACTIONS, file_index=st.integers(0, 99))
def test_classify_is_correct_or_fails_with_a_damaged_store_or_work_directory(
    finished_run, tmp_path_factory, pattern, kind, fraction, file_index
):
    directory = shutil.copytree(finished_run, tmp_path_factory.mktemp("damage") / "copy")
    files = sorted(path for path in directory.glob(pattern) if path.is_file())
    inject_damage(files[file_index % len(files)], kind, fraction)
    if "work" not in pattern:
        shutil.rmtree(directory / "map.tif.work")
    output = directory / "map.tif"
    output.write_text("previous")
    try:
        mg.classify(directory / "store.zarr", get_mosaic_model(), output, overwrite=True)
    except (OSError, mg.InputError) as error:
        assert "store.zarr" in str(error)
        assert output.read_text() == "previous"
    else:
        assert_expected_map(output)


def assert_areas_are_correct_or_fail(path, original):
    try:
        areas = mg.areas(path)
    except (OSError, mg.InputError) as error:
        assert path.name in str(error)
    else:
        assert areas.pixels == mg.areas(original).pixels


@pytest.mark.slow
@given(kind=DAMAGE_KINDS, fraction=FILE_FRACTIONS)
def test_classify_does_not_report_a_damaged_map_as_up_to_date(
    finished_run, tmp_path_factory, kind, fraction
):
    directory = shutil.copytree(finished_run, tmp_path_factory.mktemp("damage") / "copy")
    output = directory / "map.tif"
    arguments = directory / "store.zarr", get_mosaic_model(), output
    assert mg.classify(*arguments).up_to_date
    assume(inject_damage(output, kind, fraction))
    damaged = output.read_bytes()
    assert_areas_are_correct_or_fail(output, finished_run / "map.tif")

    with pytest.raises(mg.InputError, match=r"map\.tif .*overwrite=True"):
        mg.classify(*arguments)
    assert output.read_bytes() == damaged

    summary = mg.classify(*arguments, overwrite=True)
    assert not summary.up_to_date
    assert summary.published
    assert_expected_map(output)
    assert mg.classify(*arguments).up_to_date


@pytest.mark.slow
@settings(max_examples=10)
@given(kind=DAMAGE_KINDS, fraction=FILE_FRACTIONS)
def test_classify_needs_no_overwrite_after_damage_to_the_sidecar(
    finished_run, tmp_path_factory, kind, fraction
):
    directory = shutil.copytree(finished_run, tmp_path_factory.mktemp("damage") / "copy")
    output = directory / "map.tif"
    inject_damage(directory / "map.tif.aux.xml", kind, fraction)
    assert_areas_are_correct_or_fail(output, finished_run / "map.tif")
    assert mg.classify(directory / "store.zarr", get_mosaic_model(), output).published
    assert_expected_map(output)


@pytest.mark.slow
def test_featurize_repairs_a_zeroed_manifest(ortho, tmp_path):
    store = tmp_path / "store.zarr"
    mg.featurize(ortho, store, tile_size=256)
    zarr.open_array(store / "ledger")[0] = 0
    with pytest.raises(mg.InputError, match="damaged"):
        mg.classify(store, get_mosaic_model(), tmp_path / "map.tif")
    assert not mg.featurize(ortho, store).up_to_date
    assert_expected_map(mg.classify(store, get_mosaic_model(), tmp_path / "map.tif").output)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    route=st.sampled_from(["files", "store", "featurize"]),
    change=st.sampled_from(["replace", "remove", "add"]),
    file_index=st.integers(0, 5),
    task_index=st.integers(0, 9),
)
def test_run_fails_if_an_input_changes_meanwhile(
    tmp_path_factory, route, change, file_index, task_index
):
    directory = tmp_path_factory.mktemp("change")
    ortho = write_mosaic(directory / "ortho")
    store = directory / "store.zarr"
    output = directory / "map.tif"
    output.write_text("previous")
    is_changed = False

    def inject_change(description, done, total):
        nonlocal is_changed
        if done != task_index or is_changed:
            return
        is_changed = True
        if change == "replace":
            replace_mosaic_file(ortho, file_index)
        elif change == "remove":
            (ortho / f"{file_index}.tif").unlink()
        else:
            write_mosaic_file(ortho / "new.tif", get_mosaic_pixels()[:, -99:, -99:], 0, 700)
        if route == "store":
            mg.featurize(ortho, store, overwrite=True)

    def run_route():
        if route == "featurize":
            mg.featurize(ortho, store, tile_size=256, overwrite=True)
        images = ortho if route == "files" else store
        mg.classify(images, get_mosaic_model(), output, tile_size=256, overwrite=True, workers=1)

    if route == "store":
        mg.featurize(ortho, store, tile_size=256)
    with (
        progress.register_listener(inject_change),
        pytest.raises(OSError, match=r"\.tif|store\.zarr"),
    ):
        run_route()
    assert output.read_text() == "previous"
    run_route()
    full_run = mg.classify(ortho, get_mosaic_model(), directory / "full.tif")
    np.testing.assert_array_equal(read_first_band(output), read_first_band(full_run.output))


@pytest.mark.slow
def test_force_recomputes_an_output_that_is_up_to_date(ortho, tmp_path):
    labels = write_mosaic_file(
        tmp_path / "labels.tif", get_expected_map()[0][None, 400:, :200], 400, 0
    )
    for function, arguments, options in [
        (mg.train, (labels, tmp_path / "model.npz"), {"preset": "paper", "unlabelled": 255}),
        (mg.featurize, (tmp_path / "store.zarr",), {}),
        (mg.classify, (get_mosaic_model(), tmp_path / "map.tif"), {"keep_tiles": True}),
    ]:
        results = [
            function(ortho, *arguments, **options, force=force) for force in (False, False, True)
        ]
        assert [result.up_to_date for result in results] == [False, True, False]
        assert not getattr(results[2], "tiles_reused", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_bands", "store_bands"), [((3, 2, 1), [1, 2, 3]), (None, [3, 1, 2])]
)
def test_predict_selects_the_same_bands_from_a_store_as_from_its_files(
    ortho, tmp_path, model_bands, store_bands
):
    selecting = replace(
        get_mosaic_model(), profile=replace(get_mosaic_model().profile, selection=model_bands)
    )
    store = tmp_path / "store.zarr"
    mg.featurize(ortho, store, bands=store_bands)
    np.testing.assert_array_equal(mg.predict(store, selecting), mg.predict(ortho, selecting))
    mg.featurize(ortho, store, model=selecting, bands=store_bands, overwrite=True)
    from_files = mg.predict(ortho, selecting, bands=store_bands)
    np.testing.assert_array_equal(mg.predict(store, selecting), from_files)


@pytest.mark.slow
def test_featurize_fails_if_workers_write_to_another_disk(ortho, tmp_path, monkeypatch):
    store = tmp_path / "store.zarr"
    write_chunk = writer.write_chunk
    with monkeypatch.context() as patch, pytest.raises(OSError, match="are missing from"):
        patch.setattr(writer, "write_chunk", lambda _, *rest: write_chunk(tmp_path / "b", *rest))
        mg.featurize(ortho, store)
    with pytest.raises(mg.InputError, match="unfinished"):
        mg.predict(store, get_mosaic_model())
    mg.featurize(ortho, store)
    np.testing.assert_array_equal(mg.predict(store, get_mosaic_model()), get_expected_map()[0])


@pytest.mark.slow
def test_featurize_keeps_a_store_that_the_workers_cannot_see(ortho, tmp_path, monkeypatch):
    store = tmp_path / "store.zarr"
    mg.featurize(ortho, store)

    def reject_store(executor, paths=()):
        if str(store) in paths:
            raise mg.InputError("A worker cannot see it.")

    monkeypatch.setattr(Executor, Executor.check_workers.__name__, reject_store)
    with pytest.raises(mg.InputError, match="cannot see"):
        mg.featurize(ortho, store, wavelet="db2", overwrite=True)
    np.testing.assert_array_equal(mg.predict(store, get_mosaic_model()), get_expected_map()[0])


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_atomic_write_keeps_the_permissions_of_the_previous_output(tmp_path, mode):
    path = tmp_path / "map.tif"
    path.touch()
    path.chmod(mode)
    with write_atomically(path) as temporary:
        temporary.write_text("new")
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_atomic_write_names_the_output_if_the_disk_is_full(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space left.*map\.tif"),
        write_atomically(tmp_path / "map.tif"),
    ):
        raise OSError(28, os.strerror(28))
