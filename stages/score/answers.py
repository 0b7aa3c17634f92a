"""Finding the final answer in a solution's text."""

import re
from decimal import Decimal

_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|[-+]?\.\d+"
_HEDGES = r"or|and|to|not|million|billion|thousand|hundred|squared|cubed|times|plus|minus|over|pi"
_NUMBER_WITH_UNITS = re.compile(
    rf"(-?)(?:\\?\$|[€£])?\s*({_NUMBER})\s*(?:\\?[%$])?(?:\s+(?!(?:{_HEDGES})\b)[^\W\d_]{{2}}\S*)*",
    re.IGNORECASE,
)
# In order of precedence, after \boxed{}. "#### Step 2" is a Markdown heading, not an answer.
_LINE_MARKERS = (
    re.compile(r"(?<!#)####(?!#)[ \t]*(?![ \t]|\**[^\W\d_]{2}|\d+\.\s+\S)(.+)"),
    re.compile(r"^[ \t]*A:[ \t]*(.+)", re.MULTILINE),
    re.compile(
        r"(?:\banswer\s+is\b|\banswer[*_]*:)[\s:*_]*((?:(?!answer(?:\s+is\b|[*_]*:)).)+)", re.IGNORECASE
    ),
)


def final_answers(text: str, *, require_marker: bool = True) -> list[str]:
    """Every distinct answer that the text gives under its strongest marker. Reasoning gives none."""
    text = text.rpartition("</think>")[2]
    if "<think>" in text:
        return []
    found = _boxes(text)
    for marker in _LINE_MARKERS:
        found = found or _sentences(marker.findall(text))
    if not found and not require_marker:
        found = re.findall(rf"(?<![\w.])(?:{_NUMBER})", text)[-1:]
    return list(dict.fromkeys(filter(None, map(tidy, found))))


def tidy(answer: str) -> str:
    """A plain number loses its units and separators, so that equal ones are equal texts."""
    answer = answer.strip().strip("*_`").strip().removesuffix(".").strip("*_` ")
    if wrapped := re.fullmatch(r"\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]", answer):
        answer = next(filter(None, wrapped.groups())).strip()
    bare = answer.replace("{,}", ",").replace("**", "")
    match = _NUMBER_WITH_UNITS.fullmatch(bare) if len(bare) < 200 else None
    if not match or re.search(r"\d", bare[match.end(2) :]) or (match[1] and match[2][0] in "+-"):
        return answer
    digits = f"{Decimal(match[1] + match[2].replace(',', '')):f}"
    return (digits.rstrip("0").rstrip(".") if "." in digits else digits) + "\\%" * ("%" in bare)


def is_plain_number(answer: str) -> bool:
    return re.fullmatch(r"-?\d{1,200}", answer) is not None


def _boxes(text: str) -> list[str]:
    found = []
    for opening in re.finditer(r"\\(?:boxed|fbox)\s*\{", text):
        depth = 1
        for brace in re.compile(r"\\.|[{}]").finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                found.append(text[opening.end() : brace.start()])
                break
        else:
            break  # cut off inside a box
    return [answer for answer in found if answer.strip()]


def _sentences(lines: list[str]) -> list[str]:
    """Each line's first sentence. Beside one with a digit, the others are talk ("the answer is hard")."""
    firsts = [re.split(r"(?<=[.!])\s", line, maxsplit=1)[0] for line in lines]
    return [line for line in firsts if re.search(r"\d", line)] or firsts
