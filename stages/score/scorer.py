"""What the score stage asks of a scorer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Response:
    prompt: str | list[dict[str, Any]]  # as the data had it
    is_chat: bool  # whether the policy saw the prompt as a conversation
    completion: str
    completion_ids: list[int]
    extra: dict[str, Any]


@dataclass(frozen=True)
class Failed:
    reason: str  # a short word to count by
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


Outcome = float | Failed
Progress = Callable[[int], None]  # told how many more responses are scored


class Scorer(Protocol):
    def score(self, responses: Sequence[Response], progress: Progress) -> list[Outcome]:
        """One outcome per response, in order."""
