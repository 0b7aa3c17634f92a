"""Reading a pinned data file that may not fit in memory."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from stages.core.hashing import digest_stream
from stages.core.location import Location
from stages.core.sources import changed_during_run


@contextlib.contextmanager
def open_pinned(location: Location, digest: str) -> Iterator[IO[bytes]]:
    """A private copy, so that the bytes that were checked are the ones that are read."""
    with tempfile.TemporaryFile(prefix="baton-source-") as copy:
        with location.fs.open(location.path, "rb") as source:
            shutil.copyfileobj(source, copy)
        copy.seek(0)
        if digest_stream(copy) != digest:
            raise changed_during_run(str(location))
        yield copy
