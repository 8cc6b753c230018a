"""Copying runs' folders to S3."""

from pathlib import Path

from trainmark.launch import aws
from trainmark.results.store import RESULT_FILE


class Destination:
    def __init__(self, url: str) -> None:
        self.url = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix and f"{prefix}/"
        self._s3 = aws.client("s3")

    def check(self) -> None:
        """S3 names a missing bucket or a bad key even to one who may only write to it."""
        with aws.explaining(f"upload to {self.url}"), aws.tolerating("AccessDenied"):
            self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=0)

    def put(self, folder: Path) -> None:
        """`result.json` goes last, so that a run which has it there is whole."""
        files = [file for file in folder.rglob("*") if file.is_file()]
        with aws.explaining(f"upload to {self.url}"):
            for file in sorted(files, key=lambda file: file.name == RESULT_FILE):
                key = self._prefix + file.relative_to(folder.parent).as_posix()
                self._s3.upload_file(str(file), self._bucket, key)
