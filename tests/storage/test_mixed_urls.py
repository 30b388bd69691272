"""Credentials for an HTTP server must not reach object storage."""

import pytest

from mrhmm_geo.storage.connection import AccessError, get_gdal_options


def test_get_gdal_options_rejects_http_credentials_with_both_kinds_of_url(monkeypatch):
    urls = ["http://127.0.0.1:1/a.tif", "s3://bucket/b.tif"]
    assert get_gdal_options(urls, is_signed=False)["AWS_NO_SIGN_REQUEST"] == "YES"
    monkeypatch.setenv("GDAL_HTTP_USERPWD", "me:hunter2")
    with pytest.raises(AccessError, match="both an HTTP server and object storage"):
        get_gdal_options(urls, is_signed=False)
