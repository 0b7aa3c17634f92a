"""Lists and conversations that a file spells out as text, as a spreadsheet's cell must."""

import ast
import contextlib
import json
import re
from dataclasses import replace
from typing import Any

from stages.core.errors import InputError
from stages.prepare.rows import Record, check_nesting

_CONVERSATIONS = ("messages", "conversations")
_MAY_BE_CONVERSATIONS = ("prompt", "chosen", "rejected", "completion")
_STRUCTURED = (
    *_CONVERSATIONS,
    *("completions", "responses", "finish_reasons", "consistency", "winner"),
    *("steps", "labels", "mistake_index", "is_correct", "final_answer_correct"),
)
_OPENS_TURNS = re.compile(r"\s*\[\s*\{")
# A string or the end of another value, and the gap after it if a value follows with no comma.
_VALUE_END = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[}\w.])(\s++(?=['"{\w-]))?""")


def with_structure(record: Record) -> Record:
    row, place = record.values, record.place
    names = [name for name in _CONVERSATIONS if _opens_turns(row.get(name))] if record.is_typed else row
    decoded = {name: _decoded(name, row, place) for name in names}
    return replace(record, values=row | decoded) if decoded else record


def _opens_turns(cell: Any) -> bool:
    return isinstance(cell, str) and _OPENS_TURNS.match(cell) is not None


def _decoded(name: str, row: dict[str, Any], place: str) -> Any:
    cell = row[name]
    if name in _STRUCTURED or (name == "label" and "steps" in row):
        value = None if cell == "" else spelled(cell, place)
        if name in _CONVERSATIONS and _opens_turns(value):  # or it would pass for a text prompt
            raise InputError(f"{place}: {name} starts like a list, but cannot be read as one. Is it cut off?")
        return value
    if name in _MAY_BE_CONVERSATIONS and _opens_turns(cell):
        turns = spelled(cell, place)
        if isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns):
            return turns
    return cell


def spelled(cell: Any, place: str) -> Any:
    """JSON, or Python as pandas and `datasets` write it. Anything else stays text."""
    for parse in (json.loads, _python_value) if isinstance(cell, str) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            check_nesting(value := parse(cell), place)
            return value
    return cell


def _python_value(cell: str) -> Any:
    if cell.lstrip().startswith(("[", "{")):
        # numpy prints `['a' 'b']`, which Python would take for the one text "ab".
        cell = _VALUE_END.sub(lambda found: found[1] + "," * bool(found[2]), cell)
    return json.loads(json.dumps(ast.literal_eval(cell)))
