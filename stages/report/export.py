"""Writing a run's tables and models where the user asks."""

import csv
import io
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stages.core.errors import InputError
from stages.core.hashing import digest_stream
from stages.core.location import Location
from stages.core.plan import Plan
from stages.core.sources import model_files
from stages.core.store import damaged
from stages.core.tables import Row
from stages.report.export_rows import MADE_BY, finished, table_rows
from stages.report.summary import evaluations


def export(plan: Plan, what: str, target: Path, iteration: int | None, policy: str | None) -> str:
    """Return a line that says what was written."""
    if what != "model" and what not in MADE_BY:
        raise InputError(f"Cannot export {what!r}. The choices are {', '.join(MADE_BY)} and model.")
    if iteration is not None and policy is not None:
        raise InputError("Give --iteration or --policy, not both.")
    version = None if policy is None else _policy_version(plan, policy)
    try:
        if what == "model":
            return _export_model(plan, target, iteration if version is None else version - 1, version == 0)
        return _export_table(plan, what, target, iteration, version)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error}") from None


def _policy_version(plan: Plan, policy: str) -> int:
    if policy == "best":
        scored = [figures for figures in evaluations(plan) if figures["reward_mean"] is not None]
        if not scored:
            raise InputError("--policy best needs held-out rewards, and this run has none.")
        return int(max(scored, key=lambda figures: figures["reward_mean"])["policy"])
    if not policy.isdecimal():
        raise InputError(f"--policy takes a number or `best`, not {policy!r}.")
    return int(policy)


def _export_model(plan: Plan, target: Path, iteration: int | None, is_initial: bool) -> str:
    trained = None if is_initial else finished(plan, "train", iteration)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder. Nothing was written.")
    source = plan.run.policy_folder(trained)
    if trained:
        names = [name.removeprefix("policy/") for name in trained.files if name.startswith("policy/")]
    else:
        names = model_files(Location.parse(str(source)))
    target.parent.mkdir(parents=True, exist_ok=True)
    # Copied aside first, so that a failure leaves no half model under the asked name.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
        copy = Path(scratch, "model")
        for name in names:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, copy / name)
            with (copy / name).open("rb") as stream:
                if trained and digest_stream(stream) != trained.files[f"policy/{name}"].digest:
                    raise damaged(Location.parse(str(source / name)), trained)
        copy.replace(target)
    version = int(trained.name.rpartition("/")[2]) + 1 if trained else 0
    return f"Wrote policy {version} to {target}"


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
