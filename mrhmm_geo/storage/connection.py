"""Resolve the endpoint, credentials and proxy of a remote URL, for both GDAL and fsspec.

Each library reads different environment variables and files. This module reads those of both, and
returns the same settings in the form that each library takes. Every process resolves its own
settings, so no credentials travel to a worker. No storage library is imported for a local path.
"""

import csv
import os
import re
import threading
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from mrhmm_geo.errors import InputError

HTTP_RETRY_CONFIG = {"GDAL_HTTP_MAX_RETRY": "3", "GDAL_HTTP_RETRY_DELAY": "0.5"}
"""The default number of retries, and the seconds before the first. The delay then doubles."""


class AccessError(InputError, PermissionError):
    """Credentials or a permission are missing."""


def get_gdal_options(urls: Sequence[str], *, is_signed: bool) -> dict[str, str]:
    """Return GDAL's options for reading `urls`. `is_signed` applies to those in S3.

    The result contains credentials, so it must not be logged or passed to `rasterio.Env`.
    """
    schemes = {url.partition("://")[0] for url in urls}
    # The S3 endpoint always applies, because GDAL may open a source that is not among `urls`.
    options = _get_s3_gdal_options()
    if "gs" in schemes:
        options |= _get_gcs_gdal_options()
    if "az" in schemes:
        options |= _get_azure_gdal_options()
    if "s3" in schemes:
        options["AWS_NO_SIGN_REQUEST"] = "NO" if is_signed else "YES"
        if is_signed:
            credentials = get_s3_credentials()
            options["AWS_ACCESS_KEY_ID"] = credentials.access_key
            options["AWS_SECRET_ACCESS_KEY"] = credentials.secret_key
            options["AWS_SESSION_TOKEN"] = credentials.token or ""
    if schemes - {"http", "https"}:
        overrides = _get_options_without_http_credentials()
        if overrides and schemes & {"http", "https"}:
            raise AccessError(
                "A VRT and its sources are on both an HTTP server and object storage, and GDAL "
                "would send the server's credentials to both. Unset GDAL_HTTP_USERPWD, "
                "GDAL_HTTP_BEARER, GDAL_HTTP_HEADERS and GDAL_HTTP_HEADER_FILE, and use ~/.netrc "
                "or signed URLs."
            )
        options |= overrides
    elif _get_first_variable("GDAL_HTTP_USERPWD", "GDAL_HTTP_BEARER"):
        # GDAL would remember a redirect to a presigned URL, and send these to that host.
        options["CPL_VSIL_CURL_USE_S3_REDIRECT"] = "NO"
    return options


def is_enabled(variable: str, *, default: bool = False) -> bool:
    """Return the Boolean value of an environment variable, by GDAL's rules."""
    value = os.environ.get(variable)
    return value.upper() not in ("NO", "FALSE", "OFF", "0") if value else default


def _get_first_variable(*names: str) -> str:
    """Return the first non-empty value of the environment variables `names`, or else ""."""
    return next(filter(None, map(os.environ.get, names)), "")


def _read_file_version(path: str) -> tuple[int, ...] | None:
    """Return a value that changes when the file is edited or replaced, or None if it is missing."""
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 (`Path` would triple the cost, for each remote read)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


# Amazon S3 and compatible services


class _AwsState(NamedTuple):
    """Everything that the S3 settings depend on, as the key of their caches."""

    variables: tuple[tuple[str, str], ...]
    config_path: str
    credentials_path: str
    file_versions: tuple[tuple[int, ...] | None, ...]


def _read_aws_state() -> _AwsState:
    config_path, credentials_path = (
        os.path.expanduser(path)  # noqa: PTH111 (`Path` raises if there is no home directory)
        for path in (
            os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config",
            _get_first_variable("AWS_SHARED_CREDENTIALS_FILE", "CPL_AWS_CREDENTIALS_FILE")
            or "~/.aws/credentials",
        )
    )
    return _AwsState(
        tuple((name, os.environ.get(name, "")) for name in os.environ if name.startswith("AWS_")),
        config_path,
        credentials_path,
        (_read_file_version(config_path), _read_file_version(credentials_path)),
    )


@lru_cache(1)
def _read_aws_profile(state: _AwsState) -> dict[str, str]:
    """Return the selected profile's settings, with those of its `services` section for S3."""
    if not any(state.file_versions):
        return {}
    import configparser

    parser = configparser.RawConfigParser()
    with suppress(configparser.Error, UnicodeError):  # botocore reports it if S3 is used
        parser.read([state.config_path, state.credentials_path])
    name = _get_first_variable("AWS_DEFAULT_PROFILE", "AWS_PROFILE") or "default"
    profile: dict[str, str] = {}
    for section in filter(parser.has_section, (f"profile {name}", name)):
        profile |= parser[section]
    s3_section = parser.get(f"services {profile.get('services')}", "s3", fallback="")
    return profile | dict(re.findall(r"(\w+) *= *(\S+)", s3_section))


class _S3Settings(NamedTuple):
    endpoint: str | None
    """The URL of the service, or None for Amazon S3."""
    region: str | None
    uses_virtual_hosting: bool
    """Whether the bucket's name is prefixed to the host of `endpoint`."""


def _resolve_s3_settings() -> _S3Settings:
    profile = _read_aws_profile(_read_aws_state())
    gdal_endpoint = os.environ.get("AWS_S3_ENDPOINT")
    if gdal_endpoint and "://" not in gdal_endpoint:
        scheme = "https" if is_enabled("AWS_HTTPS", default=True) else "http"
        gdal_endpoint = f"{scheme}://{gdal_endpoint}"
    return _S3Settings(
        endpoint=_get_first_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        or gdal_endpoint
        or profile.get("endpoint_url"),
        region=_get_first_variable("AWS_DEFAULT_REGION", "AWS_REGION") or profile.get("region"),
        uses_virtual_hosting=is_enabled("AWS_VIRTUAL_HOSTING"),
    )


def _get_s3_gdal_options() -> dict[str, str]:
    settings = _resolve_s3_settings()
    options = {}
    if settings.endpoint:
        url = urlsplit(settings.endpoint)
        options["AWS_S3_ENDPOINT"] = url.netloc + url.path.rstrip("/")
        options["AWS_HTTPS"] = "NO" if url.scheme == "http" else "YES"
        options["AWS_VIRTUAL_HOSTING"] = "TRUE" if settings.uses_virtual_hosting else "FALSE"
    if settings.region:
        options["AWS_REGION"] = settings.region
    if credentials_path := os.environ.get("AWS_SHARED_CREDENTIALS_FILE"):
        options["CPL_AWS_CREDENTIALS_FILE"] = credentials_path
    return options


def get_s3_options(*, is_signed: bool) -> dict[str, Any]:
    """Return the arguments of the S3 file system. They contain no credentials."""
    settings = _resolve_s3_settings()
    config: dict[str, Any] = {}
    if settings.endpoint:
        config["s3"] = {"addressing_style": "virtual" if settings.uses_virtual_hosting else "path"}
    endpoint = settings.endpoint or "https://s3.amazonaws.com"
    if proxy := _get_proxy(endpoint, {}):  # botocore finds the system's proxies by itself
        config["proxies"] = {urlsplit(endpoint).scheme: proxy}
    return {
        "anon": not is_signed,
        "endpoint_url": settings.endpoint,
        "requester_pays": bool(os.environ.get("AWS_REQUEST_PAYER")),
        "client_kwargs": {"region_name": settings.region},
        "config_kwargs": config,
    }


_aws_session_lock = threading.Lock()


def get_s3_credentials() -> Any:
    """Return the current `access_key`, `secret_key` and `token`, from botocore's provider chain.

    The chain runs again when a variable or a file changes, and botocore renews temporary
    credentials before they expire. Raise AccessError if there are none.
    """
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        with _aws_session_lock:
            credentials = _create_aws_session(_read_aws_state()).get_credentials()
        if credentials is not None:
            return credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise OSError(f"The AWS credentials cannot be loaded: {error}") from None
    raise AccessError(
        "No AWS credentials were found in the environment, in the AWS files or from a role. "
        "Provide them on the client and on every worker, or set AWS_NO_SIGN_REQUEST=YES to read "
        "a public bucket."
    )


@lru_cache(1)
def _create_aws_session(state: _AwsState) -> Any:
    from botocore.session import Session

    session = Session()
    session.set_config_variable("credentials_file", state.credentials_path)
    return session


# Google Cloud Storage


def _resolve_gcs_endpoint() -> str:
    endpoint = _get_first_variable("STORAGE_EMULATOR_HOST", "CPL_GS_ENDPOINT")
    endpoint = (endpoint or "https://storage.googleapis.com").rstrip("/")
    return endpoint if "://" in endpoint else f"http://{endpoint}"


def _find_gcs_credentials_file() -> str | None:
    """Return the file with the application default credentials, or None to use the machine's."""
    if path := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        if not Path(path).is_file():  # gcsfs would send the text to the server, as a token
            raise AccessError(
                "GOOGLE_APPLICATION_CREDENTIALS must be the path of an existing file."
            )
        return path
    parent = os.environ.get("APPDATA", "") if os.name == "nt" else "~/.config"
    directory = Path(os.environ.get("CLOUDSDK_CONFIG") or f"{parent}/gcloud").expanduser()
    default_path = directory / "application_default_credentials.json"
    return str(default_path) if default_path.is_file() else None


def _get_gcs_gdal_options() -> dict[str, str]:
    options = {"CPL_GS_ENDPOINT": f"{_resolve_gcs_endpoint()}/"}
    if is_enabled("GS_NO_SIGN_REQUEST"):
        return options
    # GDAL would prefer these two, which gcsfs cannot use.
    options |= {"GS_SECRET_ACCESS_KEY": "", "GS_OAUTH2_REFRESH_TOKEN": ""}
    if path := _find_gcs_credentials_file():
        return options | {"GOOGLE_APPLICATION_CREDENTIALS": path}
    return options | {"CPL_MACHINE_IS_GCE": "YES"}


def get_gcs_options() -> dict[str, Any]:
    """Return the arguments of gcsfs's file system."""
    options = {
        "endpoint_url": _resolve_gcs_endpoint(),
        "requester_pays": os.environ.get("GS_USER_PROJECT", False),
    }
    if is_enabled("GS_NO_SIGN_REQUEST"):
        return options | {"token": "anon"}
    if path := _find_gcs_credentials_file():
        # fsspec caches an instance for each set of arguments, so a rotated key gets a new one.
        return options | {"token": path, "token_version": _read_file_version(path)}
    return options | {"token": "cloud"}


# Azure Blob Storage


def _resolve_azure_settings() -> dict[str, str]:
    """Return the fields of a connection string. `BlobEndpoint` is always among them."""
    if text := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        fields = dict(field.strip().partition("=")[::2] for field in text.split(";"))
    else:
        fields = {
            "AccountName": _get_first_variable(
                "AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"
            ),
            "AccountKey": _get_first_variable(
                "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_ACCOUNT_KEY"
            ),
            "SharedAccessSignature": os.environ.get("AZURE_STORAGE_SAS_TOKEN", "").lstrip("?"),
            "BlobEndpoint": os.environ.get("CPL_AZURE_ENDPOINT", ""),
        }
    fields = {name: value for name, value in fields.items() if value}
    has_credentials = "AccountKey" in fields or "SharedAccessSignature" in fields
    if fields.keys().isdisjoint(("AccountName", "BlobEndpoint")) or not (
        has_credentials or is_enabled("AZURE_NO_SIGN_REQUEST")
    ):
        raise AccessError(
            "az:// URLs need AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with one of "
            "AZURE_STORAGE_ACCESS_KEY, AZURE_STORAGE_SAS_TOKEN and AZURE_NO_SIGN_REQUEST=YES."
        )
    if "BlobEndpoint" not in fields:
        host = f"{fields['AccountName']}.blob.{fields.get('EndpointSuffix', 'core.windows.net')}"
        fields["BlobEndpoint"] = f"{fields.get('DefaultEndpointsProtocol', 'https')}://{host}"
    return fields


def _get_azure_gdal_options() -> dict[str, str]:
    fields = _resolve_azure_settings()
    key = fields.get("AccountKey", "")
    token = fields.get("SharedAccessSignature", "")
    return {
        "AZURE_STORAGE_CONNECTION_STRING": "",
        "AZURE_STORAGE_ACCESS_TOKEN": "",
        "CPL_AZURE_ENDPOINT": fields["BlobEndpoint"].rstrip("/"),
        # GDAL requires a name, which only a signature by the key uses.
        "AZURE_STORAGE_ACCOUNT": fields.get("AccountName", "unnamed"),
        "AZURE_STORAGE_ACCESS_KEY": key,
        "AZURE_STORAGE_SAS_TOKEN": token,
        "AZURE_NO_SIGN_REQUEST": "NO" if key or token else "YES",
    }


def get_azure_options() -> dict[str, Any]:
    """Return the arguments of adlfs's file system."""
    fields = _resolve_azure_settings()
    return {"connection_string": ";".join(map("=".join, fields.items()))}


# HTTP servers

_PROXY_VARIABLES = "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"


def get_http_options(url: str) -> dict[str, Any]:
    """Return the arguments of the HTTP file system for `url`."""
    headers = _read_http_headers()
    if "authorization" not in map(str.lower, headers) and not urlsplit(url).username:
        token = os.environ.get("GDAL_HTTP_BEARER")
        if token and os.environ.get("GDAL_HTTP_AUTH", "").upper() == "BEARER":
            headers["Authorization"] = f"Bearer {token}"
        elif user_and_password := os.environ.get("GDAL_HTTP_USERPWD"):
            headers["Authorization"] = f"Basic {b64encode(user_and_password.encode()).decode()}"
    retry_count, retry_delay = (os.environ.get(*item) for item in HTTP_RETRY_CONFIG.items())
    system_proxies = _read_system_proxies(tuple(map(os.environ.get, _PROXY_VARIABLES)))
    # `trust_env` reads ~/.netrc, and finds the proxy for the target of a redirect. It costs two
    # thread switches for each request, and aiohttp refuses its password next to such a header.
    needs_environment = _has_netrc() or not system_proxies.keys().isdisjoint(("http", "https"))
    is_trusted = needs_environment and "authorization" not in map(str.lower, headers)
    return {
        "encoded": True,  # a signed URL must reach its server unchanged
        "headers": headers,
        "proxy": _get_proxy(url, system_proxies),
        "client_kwargs": {"trust_env": is_trusted},
        "retries": int(retry_count),
        "retry_wait": float(retry_delay),
    }


@lru_cache(1)
def _read_system_proxies(values: tuple[str | None, ...]) -> dict[str, str]:
    """Scan the entire environment, once for each set of `values` of `_PROXY_VARIABLES`."""
    return getproxies()


def _has_netrc() -> bool:
    """Return whether aiohttp might find a file with passwords."""
    default_path = "~/_netrc" if os.name == "nt" else "~/.netrc"
    return "NETRC" in os.environ or os.access(os.path.expanduser(default_path), os.F_OK)  # noqa: PTH111


def _get_options_without_http_credentials() -> dict[str, str]:
    """Override the credentials for HTTP servers, which GDAL would also send to object storage."""
    overrides = {
        "GDAL_HTTP_HEADERS": {"GDAL_HTTP_HEADERS": ""},
        "GDAL_HTTP_HEADER_FILE": {"GDAL_HTTP_HEADER_FILE": os.devnull},
        # curl would send an empty value too, unless it has to negotiate the method first.
        "GDAL_HTTP_USERPWD": {"GDAL_HTTP_USERPWD": "", "GDAL_HTTP_AUTH": "ANYSAFE"},
        "GDAL_HTTP_BEARER": {"GDAL_HTTP_AUTH": "ANYSAFE"},
    }
    return {
        name: value
        for variable, options in overrides.items()
        if variable in os.environ
        for name, value in options.items()
    }


def _read_http_headers() -> dict[str, str]:
    """Parse `GDAL_HTTP_HEADERS` and the file at `GDAL_HTTP_HEADER_FILE`."""
    text = os.environ.get("GDAL_HTTP_HEADERS", "")
    # Commas separate headers, except in CRLF-separated lines and in the value of a single header.
    is_raw = "\r\n" in text or ":" not in text.partition(",")[2]
    lines = text.splitlines() if is_raw else next(csv.reader([text], escapechar="\\"))
    if header_file := os.environ.get("GDAL_HTTP_HEADER_FILE"):
        lines += Path(header_file).read_text().splitlines()
    pairs = (line.split(":", 1) for line in lines if ":" in line)
    return {name.strip(): value.strip() for name, value in pairs}


def _get_proxy(url: str, system_proxies: dict[str, str]) -> str | None:
    """Return GDAL's proxy for `url`, or else the entry for its scheme in `system_proxies`."""
    parts = urlsplit(url)
    proxy = (
        (parts.scheme == "https" and os.environ.get("GDAL_HTTPS_PROXY"))
        or os.environ.get("GDAL_HTTP_PROXY")
        or system_proxies.get(parts.scheme)
    )
    if not proxy or proxy_bypass(parts.hostname or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
