"""Decoding the text files that users write."""

import codecs

from stages.core.errors import InputError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or whatever a byte-order mark says, with every kind of line end made a newline."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise undecodable(name, data.count(b"\n", 0, error.start) + 1, error) from None
    if "\0" in text:
        raise holds_nul(name)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(start: bytes) -> str:
    """From a file's first four bytes."""
    return next((encoding for mark, encoding in _MARKS if start.startswith(mark)), "utf-8-sig")


def undecodable(name: str, line: int, error: UnicodeDecodeError) -> InputError:
    return InputError(
        f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
        f"{error.encoding.upper()}. Save the file as UTF-8."
    )


def holds_nul(name: str) -> InputError:
    return InputError(f"{name}: holds NUL bytes, so it is binary or UTF-16. Save the file as UTF-8.")
