"""Reading a data file as records that remember where they came from."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from stages.core.errors import InputError
from stages.core.text import decode_text, encoding_of, holds_nul, undecodable

_PARQUET_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Record:
    place: str  # "file, line 3", for messages
    values: dict[str, Any]


def read_records(name: str, data: bytes) -> list[Record]:
    return list(stream_records(name, io.BytesIO(data)))


def stream_records(name: str, file: IO[bytes]) -> Iterator[Record]:
    """From the file's start, a piece at a time. Only a JSON array is loaded whole."""
    readers = {"jsonl": _json_lines, "json": _json, "parquet": _parquet, "txt": _text_lines}
    reader = readers.get(name.rpartition(".")[2].lower())
    if reader is None:
        raise InputError(f"{name}: Baton reads .jsonl, .json, .parquet and .txt files.")
    is_empty = True
    for place, values in reader(name, file):
        if not isinstance(values, dict):
            raise InputError(f'{place}: expected an object such as {{"prompt": "..."}}, not {values!r:.60}')
        is_empty = False
        yield Record(place, values)
    if is_empty:
        raise InputError(f"{name} has no rows.")


def _lines(name: str, file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, decoded as `decode_text` would."""
    file.seek(0)
    encoding = encoding_of(file.read(4))
    file.seek(0)
    text, number = io.TextIOWrapper(file, encoding), 0
    try:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise holds_nul(name)
            if line.strip():
                yield number, line.removesuffix("\n")
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start) + 1  # it decodes a block of lines ahead
        raise undecodable(name, number, error) from None
    finally:
        if not file.closed:
            text.detach()  # or it would close the file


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


def _json_lines(name: str, file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, line {number}", _parse(line, name, number)) for number, line in _lines(name, file))


def _json(name: str, file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    _, first = next(_lines(name, file), (0, ""))
    if not first.lstrip().startswith("["):  # `datasets` writes JSON lines under this extension
        return _json_lines(name, file)
    file.seek(0)
    rows = _parse(decode_text(file.read(), name), name, 1)
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _parquet(name: str, file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    try:
        # Buffered, because one row group can be the whole file.
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{name}, row {number}", row
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name}: not a readable Parquet file: {error}") from None


def _text_lines(name: str, file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, line {number}", {"prompt": line}) for number, line in _lines(name, file))
