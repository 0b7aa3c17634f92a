"""A count of this process's work, by which a slow task is told from a stalled one."""

_done = 0


def note_work() -> None:
    """Show that a task is not stalled, where its count of finished things moves too rarely to."""
    global _done
    _done += 1


def work_done() -> int:
    return _done
