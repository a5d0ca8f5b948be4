"""A path as a user gives it."""

import os
import re
from pathlib import Path

# pathlib turns gs://bucket into gs:/bucket, so the usual schemes are known with one slash too.
_URL = re.compile(
    r"[a-z][a-z0-9+.:-]+://|(abfss?|az|file|ftp|gcs|gs|hdfs|hf|https?|oss|r2|s3a?|sftp|ssh|wasbs?):[/\\]",
    re.IGNORECASE,
)


def local(path: str | os.PathLike[str]) -> Path:
    """`path` made absolute, with ~ expanded. A URL is refused."""
    text = os.fspath(path)
    if _URL.match(text):
        raise ValueError(
            f"{text} is a URL, and {text.partition(':')[0]}:// is not supported; give a local path, such as "
            "the folder where a bucket is mounted"
        )
    return Path(os.path.expanduser(text)).absolute()
