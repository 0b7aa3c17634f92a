"""Which prompts each iteration samples from."""

import contextlib
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError

from stages.core.hashing import derive_seed
from stages.core.manifest import Manifest
from stages.core.plan import Task
from stages.core.store import Store, key_folder
from stages.core.tables import PROMPTS, Row, index_by

PACE_FILE = "pace.json"


class Pace(BaseModel):
    """`prompts` prompts are used every `iterations` iterations."""

    prompts: int
    iterations: int

    def start_of(self, iteration: int) -> int:
        return iteration * self.prompts // self.iterations


def read_pace(store: Store, prepared: Manifest) -> Pace:
    return Pace.model_validate_json(store.read(prepared, PACE_FILE))


def earlier_pace(store: Store, task: Task) -> Pace | None:
    """That of an earlier attempt: from its manifest, or from its file if the manifest is damaged."""
    attempts = store.attempts(task.step.shelf, task.key)
    if readable := next(filter(None, attempts), None):
        return Pace.model_validate(readable.summary["pace"])
    for folder in (store.root / key_folder(task.step.shelf, task.key)).children() if attempts else ():
        with contextlib.suppress(ValidationError):
            return Pace.model_validate_json((folder / PACE_FILE).read_if_present() or b"")
    return None


def prompts_of_iteration(store: Store, prepared: Manifest, seed: int, iteration: int) -> list[Row]:
    prompts = index_by("prompt_id", PROMPTS.rows(store, prepared))
    return [prompts[name] for name in deal(prompts, read_pace(store, prepared), seed, iteration)]


def deal(prompt_ids: Iterable[str], pace: Pace, seed: int, iteration: int) -> list[str]:
    """Deal like cards: every prompt once, then a reshuffle, and never one prompt twice in a hand."""
    everything = list(prompt_ids)
    deck: list[str] = []
    hand: list[str] = []
    shuffles = 0
    for turn in range(iteration + 1):
        size = pace.start_of(turn + 1) - pace.start_of(turn)
        hand, deck = deck[:size], deck[size:]
        if len(hand) < size:
            deck = sorted(everything, key=lambda name: derive_seed(seed, "order", shuffles, name))
            shuffles += 1
            held = set(hand)
            drawn = dict.fromkeys([name for name in deck if name not in held][: size - len(hand)])
            hand, deck = [*hand, *drawn], [name for name in deck if name not in drawn]
    return hand
