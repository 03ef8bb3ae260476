"""Files of the real hub. These need huggingface_hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

# Of a model that it lacks, the hub says 401 or 404, and a mirror also 403. With 429 or a 5xx it is out of service.
LACKING_OR_BUSY = (401, 403, 404, 429)
# By name, since huggingface_hub's HTTP library differs between its versions, and a GPU node may have any of them.
NO_CONNECTION = {"NetworkError", "TimeoutException", "ProxyError", "OfflineModeIsEnabled"}


def is_out_of_reach(error: BaseException) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in LACKING_OR_BUSY or error.response.status_code >= 500
    if isinstance(error, LocalEntryNotFoundError):  # what the library raises for any failed call, without a copy
        return error.__cause__ is None or is_out_of_reach(error.__cause__)
    return any(kind.__name__ in NO_CONNECTION for kind in type(error).__mro__)


@contextmanager
def skipping_without_hub(name: str) -> Iterator[None]:
    """Any other error, such as a full disk, a damaged file or a wrong call, fails the test."""
    try:
        yield
    except Exception as error:
        if not is_out_of_reach(error):
            raise
        pytest.skip(f"the hub is out of reach or lacks {name}: {type(error).__name__}")


def download(name: str, **patterns: list[str]) -> Path:
    with skipping_without_hub(name):
        return Path(snapshot_download(name, **patterns))
