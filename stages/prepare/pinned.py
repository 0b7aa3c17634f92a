"""Reading a pinned data file that may not fit in memory."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from stages.core.hashing import digest_stream
from stages.core.sources import Pin, changed_during_run, locate


@contextlib.contextmanager
def open_pinned(source: str, pin: Pin) -> Iterator[IO[bytes]]:
    """A private copy, so that the bytes that were checked are the ones that are read."""
    # The copy loses its name once it is open, so a worker that is killed later leaves nothing behind.
    with tempfile.TemporaryDirectory(prefix="baton-source-", ignore_cleanup_errors=True) as folder:
        locate(source, pin).download(path := Path(folder, "data"))
        copy = path.open("rb")
    with copy:
        if digest_stream(copy) != pin.digest:
            raise changed_during_run(source)
        yield copy
