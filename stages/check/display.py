"""The findings in a terminal. Nothing here is read as markup, and nothing depends on colour."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import Console
from rich.text import Text

from stages.check.estimates import readable_size
from stages.check.findings import Findings, Passage, Steps

_OPEN, _CLOSE, _BREAK = "⟦", "⟧", "↵"
_KEPT_CHARACTERS = 400  # at each end of a long span
_TRIAL_CHARACTERS = 70


def print_findings(findings: Findings, console: Console) -> None:
    for title, lines in _sections(findings):
        if lines:
            console.print(Text(escaped(title), "bold"), soft_wrap=True)
            for line in lines:
                console.print(
                    Text("  ") + (Text(escaped(line)) if isinstance(line, str) else line), soft_wrap=True
                )
            console.print()
    for word, style, messages in (
        ("warning", "yellow", findings.warnings),
        ("problem", "red", findings.problems),
    ):
        for message in messages:
            text = "\n  ".join(map(escaped, message.split("\n")))
            console.print(Text(f"{word}: {text}", style), soft_wrap=True)
    if not findings.problems:
        console.print(Text("Nothing was found that would stop the run.", "green"))


def _sections(findings: Findings) -> Iterator[tuple[str, Sequence[str | Text]]]:
    yield "Data", list(_data(findings))
    for example in findings.examples:
        yield (
            f"As the {example.seen_by} sees it"
            + f" ({example.note})" * bool(example.passages and example.note),
            ([line for passage in example.passages for line in _passage(passage)] or [example.note]),
        )
    columns = ("count", "min", "p50", "p90", "p99", "max", "limit")
    rows = [
        [one.of, *(str(getattr(one, name)).replace("None", "-") for name in columns)]
        for one in findings.lengths
    ]
    yield (
        "Lengths in tokens, of the training rows that are kept",
        _table([["", *columns], *rows]) if rows else [],
    )
    for (scorer, is_stand_in), trials in groupby(findings.trials, lambda one: (one.scorer, one.is_stand_in)):
        lines = [
            f"{one.error or format(one.value, '.6g'):>8}  {_shortened(one.response)!r}" for one in trials
        ]
        yield f"{scorer}, tried on {'stand-in' if is_stand_in else 'stored'} responses", lines
    yield "Steps", list(_steps(findings.steps)) if findings.steps else []
    sizes = [
        f"{model.role}: {model.parameters:,} parameters"
        + f", {model.trained:,} of them trained" * bool(model.trained)
        for model in findings.models
    ]
    yield "Models", sizes
    for title, amounts in (
        ("Disk, by arithmetic (tables and downloads come on top)", findings.disk),
        ("Memory, by arithmetic (activations and the KV cache come on top)", findings.memory),
    ):
        yield title, _table([[amount.of, readable_size(amount.bytes)] for amount in amounts])


def _data(findings: Findings) -> Iterator[str]:
    for data in findings.data:
        drops = ", ".join(f"{count:,} {reason}" for reason, count in data.dropped.items())
        yield f"{data.name}: {data.read:,} rows read, {data.kept:,} kept" + f"; dropped: {drops}" * bool(
            drops
        )
        yield from (f"  {note}" for note in data.notes)


def _steps(steps: Steps) -> Iterator[str]:
    yield f"iterations: {steps.iterations:,}, over {steps.rows:,} rows ({steps.passes:.0%} of the data)"
    if steps.samples:
        yield f"responses to sample: {steps.samples:,}"
    if steps.optimizer_steps is not None:
        bound = "" if steps.is_exact else " at most, since a prompt with nothing to learn from is left out"
        yield f"optimizer steps: {steps.optimizer_steps:,}{bound}"
    yield f"{steps.done:,} of the plan's {steps.total:,} steps are done"


def _passage(passage: Passage) -> Iterator[Text]:
    """Behind a bar, so that no line of the data can pass for one of the report."""
    text = Text()
    for span in passage.spans:
        lines = (escaped(line, _OPEN + _CLOSE + _BREAK) for line in _elided(span.text).split("\n"))
        is_marker = span.marked and span.text.isspace()  # as a PRM's often is, which reads best on one line
        shown = (_BREAK if is_marker else f"{_BREAK}\n").join(lines)
        if span.marked:
            text.append(f"{_OPEN}{shown}{_CLOSE}" + f"={span.label}" * bool(span.label), "green")
            text.append("\n" * (is_marker or bool(span.label)))
        else:
            text.append(shown)
    counts = f"{len(passage.token_ids)} tokens" + f", {len(passage.marked)} marked" * bool(passage.marked)
    if heading := ", ".join(filter(None, (passage.name, counts * bool(passage.token_ids)))):
        yield Text(escaped(heading), "cyan")
    for line in text.split("\n"):
        yield Text.assemble(("│ ", "dim"), line)


def _elided(text: str) -> str:
    if (hidden := len(text) - 2 * _KEPT_CHARACTERS) < 100:
        return text
    return f"{text[:_KEPT_CHARACTERS]}‹{hidden:,} more characters›{text[-_KEPT_CHARACTERS:]}"


def _shortened(text: str) -> str:
    return text if len(text) <= _TRIAL_CHARACTERS else text[: _TRIAL_CHARACTERS - 1] + "…"


def escaped(text: str, reserved: str = "") -> str:
    return "".join(one if one.isprintable() and one not in reserved else ascii(one)[1:-1] for one in text)


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
