"""One orchestrator per run directory."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from stages.core.errors import InputError
from stages.core.location import Location


@contextlib.contextmanager
def sole_orchestrator(root: Location) -> Iterator[None]:
    """The system frees the lock when its holder dies, so it never needs clearing. Local folders only."""
    if not root.is_local:
        yield
        return
    try:
        Path(root.path).mkdir(parents=True, exist_ok=True)
        file = Path(root.path, "lock").open("a")  # noqa: SIM115 (closed below)
    except OSError as error:
        raise InputError(f"run_dir: cannot write to {root}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another `baton` command is working on {root}. Wait for it, or stop it."
            ) from None
        except OSError:
            pass  # a file system without locks; commits are still exclusive
        yield
