"""Objects in S3, through s3fs, which retries what fails in passing."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from .._base.optional import require
from .disk import CHUNK_BYTES, PARALLEL_FILES, Stamp

KMS_VARIABLE = "RINGFUSE_S3_KMS_KEY_ID"


class S3Store:
    def __init__(self, seconds_to_look: float | None) -> None:
        self._timeout = seconds_to_look
        s3fs = require("s3fs", "An s3:// URI")
        # Beside the newest boto3, `pip install s3fs` settles for 0.4.2, which pins no botocore.
        if s3fs.__version__.startswith("0."):
            raise ImportError(
                f"s3fs {s3fs.__version__} is too old for an s3:// URI: pip install 'ringfuse[jobs]'"
            )
        key = os.environ.get(KMS_VARIABLE)
        self._files = s3fs.S3FileSystem(
            endpoint_url=os.environ.get("S3_ENDPOINT_URL") or None,
            use_listings_cache=False,
            skip_instance_cache=True,
            config_kwargs={"max_pool_connections": 2 * PARALLEL_FILES},
            s3_additional_kwargs=key and {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key},
        )

    def stamp(self, uri: str) -> Stamp | None:
        with contextlib.suppress(FileNotFoundError):
            if (info := self._files.info(uri, timeout=self._timeout))["type"] == "file":
                return self._stamp(info)
        return None

    def find(self, uri: str) -> dict[str, Stamp]:
        return self.find_by_prefix(uri.rstrip("/") + "/")

    def find_by_prefix(self, uri: str) -> dict[str, Stamp]:
        """The names start after the prefix's last slash."""
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        found, more = {}, dict[str, str]()
        # fsspec's own `find` refuses a whole bucket, and hides that one is missing.
        while True:
            page = self._files.call_s3(
                "list_objects_v2", Bucket=bucket, Prefix=prefix, timeout=self._timeout, **more
            )
            for info in page.get("Contents", []):
                if not info["Key"].endswith("/"):
                    found[info["Key"][prefix.rfind("/") + 1 :]] = Stamp(info["Size"], info["ETag"])
            if not page.get("IsTruncated"):
                return found
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def read(self, uri: str, start: int) -> Iterator[bytes]:
        with self._files.open(uri, "rb", cache_type="none") as file:
            file.seek(start)
            yield from iter(functools.partial(file.read, CHUNK_BYTES), b"")

    def read_at_once(self, uri: str, start: int, length: int | None) -> bytes:
        end = None if length is None else start + length
        return bytes(self._files.cat_file(uri, start=start or None, end=end))

    def write(self, uri: str, chunks: Iterable[bytes], mode: int | None) -> None:
        metadata = {} if mode is None else {"mode": str(mode)}
        file = self._files.open(uri, "wb", autocommit=False, Metadata=metadata)
        try:
            with file:
                for chunk in chunks:
                    file.write(chunk)
            file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            raise

    def mode(self, uri: str) -> int | None:
        """In decimal, where the FUSE file systems for S3 keep it."""
        text = self._files.metadata(uri).get("mode", "")
        return int(text) & 0o777 if text.isdecimal() else None

    def move(self, old: str, new: str) -> None:
        # A copy in parts does not take the metadata along.
        self._files.cp_file(old, new, Metadata=self._files.metadata(old))
        self._files.rm_file(old)

    def remove_tree(self, uri: str) -> None:
        for name in self.find(uri):
            self._files.rm_file(f"{uri}/{name}")

    def remove(self, uri: str, within: str) -> None:
        self._files.rm_file(uri)

    @staticmethod
    def _stamp(info: dict[str, Any]) -> Stamp:
        return Stamp(info["size"], info.get("ETag"))
