"""Failures that Baton can explain. Anything else is a bug, and is shown with its traceback."""


class BatonError(Exception):
    exit_code = 1


class InputError(BatonError):
    """The config, a file or a command is wrong; the message names it."""

    exit_code = 2


class StageError(BatonError):
    """A stage could not produce a result that can be trusted."""


def missing_extra(extra: str, needed_for: str) -> InputError:
    return InputError(
        f"{needed_for} needs {extra}, which is not installed. "
        f"In Baton's checkout, run: pip install -c constraints.txt '.[{extra}]'"
    )
