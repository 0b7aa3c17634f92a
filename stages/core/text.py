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
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
            f"{error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{name}: holds NUL bytes, so it is binary or UTF-16. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
