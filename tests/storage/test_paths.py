"""Resolution and redaction of paths, and the stability of digests."""

import pytest

from mrhmm_geo.storage.paths import compute_digest, redact_urls, resolve_path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://me:p@ss@host/a.tif?sig=x&y=1: gone", "see https://host/a.tif: gone"),
        ("'/vsicurl/https://host/a.tif?sig=x%3D' failed", "'/vsicurl/https://host/a.tif' failed"),
        ("/vsicurl?header.Authorization=x&url=https%3A%2F%2Fhost", "/vsicurl"),
        ("why? /data/me@home/a?.tif", "why? /data/me@home/a?.tif"),
    ],
)
def test_redact_removes_credentials_and_queries(text, expected):
    assert redact_urls(text) == expected


def test_resolve_path_normalizes_paths_and_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_path("b/../a.tif") == str(tmp_path / "a.tif")
    assert (
        resolve_path("/vsis3/bucket/a.tif")
        == resolve_path("s3:/bucket/a.tif")
        == "s3://bucket/a.tif"
    )


def test_compute_digest_keeps_the_encoding_of_stored_checksums():
    assert compute_digest("text", None, [1, 2]) == "5a3e5a702a5d987abd145a3a30c7ff56"
