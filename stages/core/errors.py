"""Failures that Baton can explain. Anything else is a bug, and is shown with its traceback."""

import errno
import os

# A worker on a full disk may be unable to write why it stops, so its exit code says it.
DISK_FULL_EXIT_CODE = errno.ENOSPC
DISK_FULL = (
    "The disk is full. What was finished is kept: free some space (see `baton gc` and the retention "
    "settings), and the same command resumes. Large data also needs room in $TMPDIR."
)
MERGE_SYSTEM = "data.merge_system=true moves the system text into the first user turn"
_PACKAGES = {"s3": "s3fs", "slurm": "submitit"}


class BatonError(Exception):
    exit_code = 1


class InputError(BatonError):
    """The config, a file or a command is wrong; the message names it."""

    exit_code = 2


class StageError(BatonError):
    """A stage could not produce a result that can be trusted."""


class DamageError(StageError):
    """A committed file is not what its manifest says. The orchestrator has it made again."""


class OutOfMemory(StageError):
    """The trainer cannot go on in this process. The orchestrator restarts it with half the token budget."""


def is_disk_full(error: BaseException) -> bool:
    """By its text, because safetensors and tokenizers wrap the system's error in their own."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


def missing_extra(extra: str, needed_for: str) -> InputError:
    return InputError(
        f"{needed_for} needs {_PACKAGES.get(extra, extra)}, which is not installed. "
        f"In Baton's checkout, run: pip install -c constraints.txt '.[{extra}]'"
    )
