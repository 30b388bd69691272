"""An S3 file system that signs with the current credentials and names a missing permission."""

from typing import Any

from aiobotocore.credentials import AioCredentials
from aiobotocore.session import AioSession
from s3fs import S3FileSystem

from mrhmm_geo.storage.connection import AccessError, get_s3_credentials


class _CurrentCredentials(AioCredentials):
    async def get_frozen_credentials(self) -> Any:
        """Return the credentials for one request."""
        return get_s3_credentials()


class _Session(AioSession):
    async def get_credentials(self) -> AioCredentials:
        return _CurrentCredentials(access_key="", secret_key="")


class S3Client(S3FileSystem):
    """Signs each request with `get_s3_credentials`, so that it outlives a rotation of the keys.

    An instance holds no credentials. Pickled to a worker, it uses those of the worker.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(session=_Session(), **options)

    async def _call_s3(self, method: str, *arguments: Any, **parameters: Any) -> Any:
        try:
            return await super()._call_s3(method, *arguments, **parameters)
        except PermissionError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if method != "list_objects_v2" or code != "AccessDenied":
                raise
            bucket = parameters["Bucket"]
            raise AccessError(
                f"Access to s3://{bucket}/{parameters.get('Prefix', '').rstrip('/')} is denied. "
                f"Finding objects, and telling whether one exists, needs the s3:ListBucket "
                f"permission on the bucket {bucket}; reading one needs s3:GetObject. A "
                "requester-pays bucket also needs AWS_REQUEST_PAYER=requester."
            ) from None
