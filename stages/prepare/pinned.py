"""Reading a pinned data file that may not fit in memory."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from stages.core.hashing import digest_stream
from stages.core.sources import Pin, changed_during_run, locate


@contextlib.contextmanager
def open_pinned(source: str, pin: Pin) -> Iterator[IO[bytes]]:
    """A private copy, so that the bytes that were checked are the ones that are read."""
    location = locate(source, pin)
    with tempfile.TemporaryFile(prefix="baton-source-") as copy:
        with location.fs.open(location.path, "rb") as original:
            shutil.copyfileobj(original, copy)
        copy.seek(0)
        if digest_stream(copy) != pin.digest:
            raise changed_during_run(source)
        yield copy
