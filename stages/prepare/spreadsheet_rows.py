"""CSV and TSV as spreadsheets save them. Every cell stays the text that was typed."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

from stages.core.errors import InputError
from stages.prepare import rows
from stages.prepare.rows import Reading, Record, plain_name, too_large

_SEPARATORS = {",": "CSV", ";": "CSV with semicolons", "\t": "TSV", "|": "CSV with bars"}
_NO_SEPARATOR = "\0"  # which no text holds
_HEAD_LINES = 50  # in which the header is looked for

Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class _Layout:
    separator: str
    header_line: int
    is_spaced: bool  # a space follows every separator
    has_quotes: bool = True


def read_spreadsheet(reading: Reading, start: Callable[[], IO[bytes]], usual: str) -> Iterator[Record]:
    head = list(islice(reading.lines(start()), _HEAD_LINES))
    if (layout := _find_layout(reading, head, usual)) is None:
        return
    if "\t" in (layout.separator, usual) and not _is_well_quoted(reading, start(), layout):
        layout = replace(layout, has_quotes=False)  # most programs write TSV without any
    reading.format = _SEPARATORS.get(layout.separator, _SEPARATORS[usual])
    table = _table(reading, reading.lines(start()), layout)
    _, header = next(table)
    names = _names(header, reading.at(layout.header_line))
    if any(text.strip() and not _named_separator(text) for _, text in head[: layout.header_line - 1]):
        reading.remarks["title"] = f"{reading.at(layout.header_line)} is the header; all above it is skipped"
    width = max(at for at, name in enumerate(names, 1) if name)
    line, cells = layout.header_line, header
    for line, cells in table:
        if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
            raise _wrong_width(reading.at(line), cells, names[:width], layout)
        if cells == header:
            reading.remarks["header"] = f"{reading.at(line)} repeats the header, and is skipped"
            continue
        named = enumerate(zip(names, cells, strict=False), 1)
        values = {name or f"column_{at}": cell for at, (name, cell) in named if name or cell.strip()}
        yield reading.record(line, values, is_typed=False)
    if re.fullmatch(r"\s*(grand )?(total|sum)s?:?\s*", cells[0], re.IGNORECASE):
        reading.remarks["total"] = f"{reading.at(line)} looks like a row of totals, but is read as data"


def _table(reading: Reading, lines: Lines, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """From the header on: each row that is not blank, and the line that it starts on."""
    first = last = layout.header_line
    size = 0

    def texts() -> Iterator[str]:
        nonlocal last, size
        for last, text in islice(lines, layout.header_line - 1, None):  # noqa: B007
            if (size := size + len(text) + 1) > rows.MAX_ROW_CHARACTERS + 1:
                raise too_large(reading.at(first))
            yield text.removeprefix("\ufeff") + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_CHARACTERS))
    try:
        for cells in csv.reader(
            texts(),
            delimiter=layout.separator,
            skipinitialspace=layout.is_spaced,
            quoting=csv.QUOTE_MINIMAL if layout.has_quotes else csv.QUOTE_NONE,
            strict=True,
        ):
            if any(cell.strip() for cell in cells):
                yield first, cells
            first, size = last + 1, 0
    except csv.Error as error:
        cause = "is never closed" if "end of data" in str(error) else "has more text after its closing quote"
        raise _BadQuotes(
            f'{reading.at(first)}: a quoted cell {cause}. Inside a quoted cell, a quote is written "".'
        ) from None


class _BadQuotes(InputError):
    pass


def _is_well_quoted(reading: Reading, file: IO[bytes], layout: _Layout) -> bool:
    with contextlib.suppress(_BadQuotes):
        # A stray quote can also swallow the separators and lines up to the next one.
        return not any(
            "\t" in cell and "\n" in cell and cell.count("\t") == cell.count("\n") * (len(cells) - 1)
            for _, cells in _table(reading, reading.lines(file), layout)
            for cell in cells
        )
    return False


def _named_separator(line: str) -> str | None:
    """Excel takes the separator from a first line such as `sep=;`."""
    match = re.fullmatch(r'"?sep=(.)"? *', line, re.IGNORECASE)
    return match[1] if match else None


def _find_layout(reading: Reading, head: list[tuple[int, str]], usual: str) -> _Layout | None:
    """The header is the first line that names a known column and is as wide as the rows below it."""
    named = _named_separator(head[0][1]) if head else None
    candidates = []
    for separator in [named] if named else dict.fromkeys([usual, *_SEPARATORS]):
        for line, text in head[bool(named) :]:
            cells = next(csv.reader([text[:100_000]], delimiter=separator, skipinitialspace=True), [])
            if not any(cell.strip(f" \t{''.join(_SEPARATORS)}") for cell in cells):
                continue
            is_spaced = len(cells) > 1 and text.count(separator) == text.count(f"{separator} ")
            layout = _Layout(separator, line, is_spaced)
            is_known = any(plain_name(cell) in reading.expected for cell in cells)
            candidates.append((is_known, layout, cells))
    known = [one for one in candidates if one[0]]
    ranked = [
        (_fits(reading, head, layout, cells), -layout.header_line, len(cells), layout)
        for _, layout, cells in known or candidates
    ]
    if not ranked:
        return None
    # Below a header of one column, any line fits: no separator is needed, so none is looked for.
    first = max(ranked, key=lambda one: one[1:3])
    *_, width, layout = max(ranked, key=lambda one: one[:3]) if any(one[0] for one in ranked) else first
    return layout if width > 1 else replace(layout, separator=_NO_SEPARATOR)


def _fits(reading: Reading, head: list[tuple[int, str]], layout: _Layout, cells: list[str]) -> bool:
    """Whether a line could be the header of several columns, and not a title or a note on the export."""
    widths: Counter[int] = Counter()
    filled = 0
    with contextlib.suppress(InputError):  # the head may end inside a cell
        for _, below in islice(_table(reading, iter(head), layout), 1, None):
            widths[len(below)] += 1
            filled = max(filled, sum(bool(cell.strip()) for cell in below))
    named = sum(bool(cell.strip()) for cell in cells)
    return (
        len(cells) > 1
        and named + 1 >= filled
        and all(width == len(cells) for width, _ in widths.most_common(1))
    )


def _names(header: list[str], place: str) -> list[str]:
    names = [plain_name(cell) for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{place}: the header has two columns called {name!r:.60}.")
    return names


def _wrong_width(place: str, cells: list[str], names: list[str], layout: _Layout) -> InputError:
    hint = f" A cell that holds {layout.separator!r} needs quotes around it." * (len(cells) > len(names))
    return InputError(
        f"{place}: the row has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header on line "
        f"{layout.header_line} has {len(names)} ({', '.join(names):.200}).{hint} It starts {cells[0]!r:.40}."
    )
