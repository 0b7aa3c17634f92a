"""Reading a data file as records that remember where they came from."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stages.core.errors import InputError
from stages.core.text import decode_text


@dataclass(frozen=True)
class Record:
    place: str  # "file, line 3", for messages
    values: dict[str, Any]


def read_records(name: str, data: bytes) -> list[Record]:
    readers = {"jsonl": _json_lines, "json": _json, "parquet": _parquet, "txt": _text_lines}
    reader = readers.get(name.rpartition(".")[2].lower())
    if reader is None:
        raise InputError(f"{name}: Baton reads .jsonl, .json, .parquet and .txt files.")
    records = []
    for place, values in reader(name, data):
        if not isinstance(values, dict):
            raise InputError(f'{place}: expected an object such as {{"prompt": "..."}}, not {values!r:.60}')
        records.append(Record(place, values))
    if not records:
        raise InputError(f"{name} has no rows.")
    return records


def _lines(name: str, data: bytes) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also splits at separators that JSON allows inside a string.
    lines = decode_text(data, name).split("\n")
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        place = f"{name}, line {first_line + error.lineno - 1}"
        raise InputError(f"{place}: not valid JSON: {error.msg} (column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}, line {first_line}: {error}") from None


def _unique_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(items)
    if len(values) < len(items):
        keys = [key for key, _ in items]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
    return values


def _json_lines(name: str, data: bytes) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, line {number}", _parse(line, name, number)) for number, line in _lines(name, data))


def _json(name: str, data: bytes) -> Iterator[tuple[str, Any]]:
    text = decode_text(data, name)
    if not text.lstrip().startswith("["):  # `datasets` writes JSON lines under this extension
        return _json_lines(name, data)
    return ((f"{name}, row {number}", row) for number, row in enumerate(_parse(text, name, 1), 1))


def _parquet(name: str, data: bytes) -> Iterator[tuple[str, Any]]:
    try:
        rows = pq.ParquetFile(pa.BufferReader(data)).read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name}: not a readable Parquet file: {error}") from None
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _text_lines(name: str, data: bytes) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, line {number}", {"prompt": line}) for number, line in _lines(name, data))
