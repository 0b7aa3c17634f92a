"""Writing a run's tables and models where the user asks."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stages.core.errors import InputError
from stages.core.location import Location
from stages.core.plan import Plan
from stages.core.results import policy_version
from stages.core.tables import Row
from stages.report.export_model import export_model
from stages.report.export_rows import TABLES, table_rows


def export(plan: Plan, what: str, target: Path, iteration: int | None, policy: str | None) -> str:
    """Return a line that says what was written."""
    if what not in (*TABLES, "model", "adapter"):
        raise InputError(f"Cannot export {what!r}. The choices are {', '.join(TABLES)}, adapter and model.")
    if iteration is not None and policy is not None:
        raise InputError("Give --iteration or --policy, not both.")
    version = None if policy is None else policy_version(plan, policy)
    try:
        if what not in TABLES:
            return export_model(
                plan, what, target, iteration if version is None else version - 1, version == 0
            )
        return _export_table(plan, what, target, iteration, version)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error}") from None


def _export_table(plan: Plan, what: str, target: Path, iteration: int | None, policy: int | None) -> str:
    encode = {".jsonl": _as_json_lines, ".parquet": _as_parquet, ".csv": _as_csv}.get(target.suffix.lower())
    if encode is None:
        raise InputError(f"{target}: the name must end in .jsonl, .parquet or .csv.")
    rows = table_rows(plan, what, iteration, policy)
    Location.parse(str(target)).write(encode(rows))
    return f"Wrote {len(rows)} rows to {target}"


def _as_json_lines(rows: list[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _columns(rows: list[Row]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _as_parquet(rows: list[Row]) -> bytes:
    arrays = {}
    for name, values in _columns(rows).items():
        try:
            arrays[name] = pa.array(values)
            pq.write_table(pa.table({name: arrays[name][:0]}), io.BytesIO())
        except (pa.ArrowException, OverflowError):  # a user's column of mixed types, or of empty objects
            arrays[name] = pa.array([json.dumps(value) for value in values])
    buffer = io.BytesIO()
    pq.write_table(pa.table(arrays), buffer)
    return buffer.getvalue()


def _as_csv(rows: list[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(_columns(rows)))
    writer.writeheader()
    for row in rows:
        nested = {name: json.dumps(value) for name, value in row.items() if isinstance(value, list | dict)}
        writer.writerow(row | nested)
    return text.getvalue().encode(errors="backslashreplace")
