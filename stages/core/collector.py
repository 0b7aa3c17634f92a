"""Keeping Python's garbage collector away from the records of a long run."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 20_000


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """While many lasting objects are made, the garbage collector would walk them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.freeze()  # they hold no cycles, so they are still freed with their last reference
        if was_on:
            gc.enable()
