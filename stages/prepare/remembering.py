"""A tokenizer that does not work on a prompt again for each of its responses."""

from functools import lru_cache
from typing import Any


class RememberingTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._encode = lru_cache(maxsize=16)(tokenizer.encode)

    def encode(self, text: str, *, add_special_tokens: bool, verbose: bool = False) -> list[int]:
        # Never verbose: prepare itself counts the rows that are too long.
        return list(self._encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)
