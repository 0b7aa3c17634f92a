"""Finding the prompt in a record."""

import json
from typing import Any

from stages.core.errors import InputError
from stages.prepare.records import Record

PROMPT_COLUMNS = ("prompt", "messages", "question", "query")
_RESERVED_COLUMNS = ("prompts", "completions", "completion_ids")


def split_record(record: Record) -> tuple[str | list[dict[str, Any]], dict[str, Any]]:
    """The prompt, and the other columns, which reward functions get."""
    values = record.values
    present = [name for name in PROMPT_COLUMNS if name in values]
    if not present:
        raise InputError(
            f"{record.place}: found no prompt. Its columns are {', '.join(map(repr, values)) or 'none'}; "
            f"one must be called {' or '.join(PROMPT_COLUMNS)}."
        )
    if taken := [name for name in _RESERVED_COLUMNS if name in values]:
        raise InputError(f"{record.place}: reward functions use the name {taken[0]!r}; rename that column.")
    column = next((name for name in present if values[name] is not None), present[0])
    prompt = "" if values[column] is None else values[column]
    if not isinstance(prompt, str):
        prompt = _conversation(prompt, column, record.place)
    try:
        json.dumps(prompt, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise InputError(f"{record.place}: {column} holds half of a Unicode surrogate pair.") from None
    return prompt, {name: value for name, value in values.items() if name != column}


def _conversation(messages: Any, column: str, place: str) -> list[dict[str, Any]]:
    if not isinstance(messages, list):
        raise InputError(f"{place}: {column} must be text or a list of messages, not {messages!r:.60}")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InputError(f"{place}: message {number} of {column} needs a text `role` and `content`.")
    # Parquet pads every message with the keys of the others, and templates test whether a key is there.
    messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    if column == "messages" and messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]  # a whole conversation: the policy writes the last turn
    if messages and messages[-1]["role"] == "assistant":
        raise InputError(f"{place}: {column} ends with an assistant turn, so there is nothing to reply to.")
    return messages
