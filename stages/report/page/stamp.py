"""The run's own report file, and the mark in it that says which state of the run it shows."""

from stages.core.hashing import digest_bytes
from stages.core.location import Location
from stages.core.plan import Plan

_HEAD_BYTES = 128


def report_file(plan: Plan) -> Location:
    return plan.run.store.root / "report.html"


def stamp(plan: Plan, state: str) -> str:
    made = sorted(manifest.prefix for manifest in plan.done.values())
    shown = "\n".join([state, plan.run.config.model_dump_json(exclude={"run_dir"}), *made])
    return f"<!-- baton {digest_bytes(shown.encode())[:24]} -->"


def is_outdated(plan: Plan, state: str) -> bool:
    """False if there is no report: a command that made nothing adds no file."""
    file = report_file(plan)
    try:
        head = file.fs.cat_file(file.path, start=0, end=_HEAD_BYTES)
    except FileNotFoundError:
        return False
    return stamp(plan, state).encode() not in head
