"""The model file: its stored keys, round trips, and the rejection of invalid paths."""

import io
import json
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mrhmm_geo as mg
from mrhmm_geo.model.model import is_model, read_model

STORED = Path(__file__).parents[1] / "stored"
VERSION_2 = STORED / "0.1.0"
MODEL = mg.Model.load(STORED / "0.2.0" / "drawn.npz")


@pytest.fixture
def model_path(tmp_path):
    MODEL.save(path := tmp_path / "model.npz")
    return path


def test_save_round_trips_without_pickle(model_path):
    loaded = mg.Model.load(model_path)
    assert loaded.digest == MODEL.digest
    assert loaded.to_dict() == MODEL.to_dict()
    assert loaded.training == MODEL.training
    with np.load(model_path, allow_pickle=False) as archive:
        assert all(archive[name].dtype != object for name in archive)


@pytest.mark.parametrize("kind", ["dense", "small", "paper"])
def test_save_writes_version_3_keys_and_arrays_plus_the_new_keys(tmp_path, kind):
    original_path = STORED / "0.2.0" / f"{kind}.npz"
    mg.Model.load(original_path).save(tmp_path / "model.npz")
    expected = read_entries(original_path)
    actual = read_entries(tmp_path / "model.npz")
    assert actual.keys() == expected.keys()
    for name in expected.keys() - {"header", "checksum"}:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)
    expected_header = json.loads(expected["header"].tobytes())
    expected_header["version"] = 5
    expected_header["parts"]["profile"]["rgb_numbers"] = None
    new_keys = "comparison", "initial_model", "agreement", "correction"
    expected_header["training"] |= dict.fromkeys(new_keys)
    assert json.loads(actual["header"].tobytes()) == expected_header


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dense", "2f84ae9d79616a2fbcbdc389b7a5892d"),
        ("paper", "61bcc64e96db3882267cfaa105ed3e97"),
    ],
)
def test_compute_digest_is_stable(name, expected):
    assert mg.Model.load(STORED / "0.2.0" / f"{name}.npz").digest == expected


def test_load_requires_the_checksum_of_the_current_version(model_path):
    arrays = read_entries(model_path)
    del arrays["checksum"]
    np.savez(model_path, **arrays)
    with pytest.raises(mg.InputError, match="damaged"):
        mg.Model.load(model_path)


@pytest.mark.parametrize("fraction", [0, 0.5, 0.999])
def test_load_rejects_a_truncated_file(model_path, fraction):
    model_path.write_bytes(model_path.read_bytes()[: int(model_path.stat().st_size * fraction)])
    with pytest.raises(mg.InputError, match="truncated"):
        mg.Model.load(model_path)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """The paths of a current model, of version 2 models, and for a damaged copy."""
    MODEL.save(path := tmp_path_factory.mktemp("damage") / "model.npz")
    return {"new": path, "copy": path.with_name("copy.npz")} | {
        kind: VERSION_2 / f"{kind}.npz" for kind in ("dense", "small", "paper")
    }


def read_entries(path):
    with np.load(path) as archive:
        return dict(archive)


def assert_rejected_or_unchanged(copy, original):
    try:
        loaded, expected = mg.Model.load(copy), mg.Model.load(original)
    except mg.InputError as error:
        assert copy.name in str(error)
    else:
        assert loaded.digest == expected.digest
        assert loaded.training == expected.training


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["new", "dense"])
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32), length=st.sampled_from([1, 8, 4096]), near_end=st.booleans())
def test_load_rejects_damage_unless_it_is_harmless(paths, kind, seed, length, near_end):
    rng = np.random.default_rng(seed)
    content = np.fromfile(paths[kind], np.uint8)
    run = content[rng.integers(len(content) - 2000 if near_end else 0, len(content)) :][:length]
    run[:] = rng.integers(256, size=len(run)) * rng.integers(2)
    content.tofile(paths["copy"])
    assert_rejected_or_unchanged(paths["copy"], paths[kind])


@pytest.mark.slow
@settings(max_examples=80)
@given(seed=st.integers(0, 2**32), in_header=st.booleans())
def test_load_rejects_any_flipped_bit(paths, seed, in_header):
    rng = np.random.default_rng(seed)
    arrays = read_entries(paths["new"])
    name = "header" if in_header else rng.choice([n for n in sorted(arrays) if arrays[n].size])
    array = arrays[name].reshape(-1).view(np.uint8)
    array[rng.integers(array.size)] ^= 1
    np.savez(paths["copy"], **arrays)
    with pytest.raises(mg.InputError, match=r"copy\.npz"):
        mg.Model.load(paths["copy"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "small", "paper"])
def test_load_rejects_invalid_arrays_without_a_checksum(paths, kind):
    arrays = read_entries(paths[kind])
    for name in arrays.keys() - {"header"}:
        array = arrays[name]
        out_of_range = array.copy()
        out_of_range.flat[-1] = np.nan if array.dtype.kind == "f" else 1000
        for edited in [array[:-1], array[None]] + [out_of_range] * (array.dtype != bool):
            np.savez(paths["copy"], **arrays | {name: edited})
            with pytest.raises(mg.InputError, match="damaged"):
                mg.Model.load(paths["copy"])


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("classifier", "rounds", -5),
        ("classifier", "sharpness", float("nan")),
        ("classifier", "levels", []),
        ("classifier", "paper", True),
        ("legend", "codes", [1, 1, 3]),
        ("legend", "names", ["water"]),
        ("profile", "names", [None]),
    ],
)
def test_load_rejects_an_invalid_header_without_a_checksum(paths, part, key, value):
    arrays = read_entries(paths["dense"])
    header = json.loads(arrays.pop("header").tobytes())
    header["parts"][part][key] = value
    np.savez(paths["copy"], header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    with pytest.raises(mg.InputError, match="damaged"):
        mg.Model.load(paths["copy"])


def test_load_rejects_a_newer_format(model_path):
    np.savez(model_path, header=np.frombuffer(json.dumps({"version": 99}).encode(), np.uint8))
    with pytest.raises(mg.InputError, match="Upgrade"):
        mg.Model.load(model_path)


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0", "current"])
def test_is_model_needs_no_extension(model_path, tmp_path, version):
    source = model_path if version == "current" else STORED / version / "dense.npz"
    assert is_model(shutil.copy(source, tmp_path / "model"))


@pytest.mark.parametrize("name", ["scene.tif", "store.zip", "missing", "."])
def test_is_model_is_false_for_other_paths(name):
    assert not is_model(VERSION_2 / name)


@pytest.mark.parametrize("signature", [b"II*\0", b"PK\x03\x04"])
def test_read_model_reads_only_the_signature_of_an_oversized_file(monkeypatch, signature):
    monkeypatch.setattr("mrhmm_geo.model.schema.MAX_MODEL_BYTES", 1000)
    read_sizes = []

    class RecordingFile(io.BytesIO):
        def read(self, size=-1):
            read_sizes.append(size)
            return super().read(size)

    with pytest.raises(mg.InputError, match="no model"):
        read_model(RecordingFile(signature + bytes(1000)), "large.tif")
    assert read_sizes == [len(signature)]


@pytest.mark.slow
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_load_rejects_an_archive_before_it_expands_past_the_limit(tmp_path, monkeypatch, method):
    monkeypatch.setattr("mrhmm_geo.model.schema.MAX_MODEL_BYTES", 1_000_000)
    with zipfile.ZipFile(path := tmp_path / "model.npz", "w", method) as archive:
        archive.writestr("header.npy", bytes(20_000_000))
    tracemalloc.start()
    try:
        with pytest.raises(mg.InputError, match="no model"):
            mg.Model.load(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5_000_000
