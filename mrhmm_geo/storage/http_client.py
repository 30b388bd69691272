"""An HTTP file system that never mistakes a failure for a missing file, and logs no credentials."""

import logging
from http import HTTPStatus
from typing import Any

from aiohttp import ClientError, ClientResponseError
from fsspec.implementations.http import HTTPFileSystem

from mrhmm_geo.storage.paths import redact_urls


class HttpClient(HTTPFileSystem):
    """Retries `exists`, for which fsspec makes one attempt and returns False if it fails."""

    async def _exists(self, path: str, strict: bool = False, **options: Any) -> bool:
        try:
            await self._cat_file(path, 0, 1, **options)
        except FileNotFoundError:
            return False
        except (ClientError, TimeoutError) as error:
            if isinstance(error, ClientResponseError) and not (
                error.status in self.retry_statuses
                or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
            ):
                # A server that forbids listing answers 403 for a missing file. An empty file
                # has no first byte.
                return error.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
            reason = redact_urls(error) or type(error).__name__
            raise OSError(f"{redact_urls(path)} cannot be reached: {reason}") from None
        return True


def _redact_record(record: logging.LogRecord) -> bool:
    """Remove the credentials in a URL, and the request headers in the `repr` of an error."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            f"{type(value).__name__}: {value}" if isinstance(value, Exception) else value
            for value in record.args
        )
    record.msg, record.args, record.exc_info = redact_urls(record.getMessage()), (), None
    return True


for _name in "fsspec", "fsspec.http":
    logging.getLogger(_name).addFilter(_redact_record)
