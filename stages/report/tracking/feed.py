"""Sending a tracker whatever of a run's history it lacks."""

import contextlib
import json
import zlib
from collections.abc import Callable
from typing import ClassVar, Protocol

from stages.core.activity import read_activity
from stages.core.errors import DamageError
from stages.core.plan import Plan
from stages.core.run import Run
from stages.core.tables import Row
from stages.report.tracking.figures import AXES, Figures, kind_of
from stages.report.tracking.ledger import Ledger, Sent
from stages.report.tracking.samples import sample_rows


class Sink(Protocol):
    """One open run of a tracker."""

    REWINDS: ClassVar[bool]  # a point hides those of its curve that lie further right and came earlier
    address: str

    def __init__(self, run: Run, ledger: Ledger) -> None: ...

    def log(self, kind: str, position: int, figures: Row, samples: list[Row]) -> None: ...

    def flush(self) -> None: ...

    def finish(self, *, failed: bool) -> None:
        """Return only once everything has arrived."""


class Feed:
    def __init__(self, plan: Plan, tracker: str, sink: type[Sink], say: Callable[[str], None]) -> None:
        """`say` is given an empty line whenever there is progress."""
        self.plan, self.tracker, self.say = plan, tracker, say
        self._figures, self._ledger = Figures(plan), Ledger.read(plan.run, tracker)
        self._sink_class = sink
        self._sink: Sink | None = None

    def catch_up(self) -> None:
        if self._is_outdated():
            self.finish()
            self._ledger = Ledger(number=self._ledger.number + 1)
            self.say(f"{self.tracker}: some figures that it has no longer hold, so a new run starts there")
        elif self._is_undecided():
            return
        rewound = set()
        for name, made in self._figures.finished().items():
            if kind_of(name) in rewound or not self._ledger.has(name, made.key, made.digest):
                with contextlib.suppress(DamageError):  # it is sent once it has been made again
                    self._send(name, self._figures.lines(name), self._samples(name))
                    self._ledger.sent[name] = Sent(key=made.key, digest=made.digest)
                    rewound |= {kind_of(name)} if self._sink_class.REWINDS else set()
        if (unfinished := self._figures.unfinished()) and unfinished[1]:
            task, lines = unfinished
            checksums = self._send(task.step.name, lines, [])
            self._ledger.sent[task.step.name] = Sent(key=task.key, checksums=checksums)
        if self._sink:
            self._sink.flush()

    def finish(self) -> None:
        """Only now does anything count as sent: a client that is killed loses what it had buffered."""
        if self._sink:
            waiting = map(self.plan.task, self.plan.keys.keys() - self.plan.done.keys())
            activities = (read_activity(self.plan.run.store, task) for task in waiting)
            self._sink.finish(failed=any(one and one.state == "failed" for one in activities))
            self._ledger.save(self.plan.run, self.tracker)
            self._sink = None

    def _is_outdated(self) -> bool:
        keys, done = self.plan.keys, self.plan.done
        return any(
            keys[name] != sent.key or (name in done and sent.digest not in (None, done[name].digest))
            for name, sent in self._ledger.sent.items()
            if name in keys
        )

    def _is_undecided(self) -> bool:
        """Whether a step that was sent is being made again, and may or may not come out the same."""
        return any(
            name in self.plan.steps and name not in (self.plan.done if sent.digest else self.plan.keys)
            for name, sent in self._ledger.sent.items()
        )

    def _samples(self, name: str) -> list[Row]:
        with contextlib.suppress(DamageError):  # the figures are worth having without them
            return sample_rows(self.plan, name, self.plan.run.config.track.samples)
        return []

    def _send(self, name: str, lines: list[str], samples: list[Row]) -> list[int]:
        """From the first line that is new, or that came out differently after going back to a save."""
        checksums = [zlib.crc32(line.encode()) for line in lines]
        earlier = self._ledger.sent[name].checksums if name in self._ledger.sent else []
        differing = (at for at, (old, new) in enumerate(zip(earlier, checksums, strict=False)) if old != new)
        if (start := next(differing, len(earlier))) >= len(lines):
            return max(earlier, checksums, key=len)
        for line in lines[start:]:
            figures = json.loads(line)
            kind = figures.pop("kind")
            self._open().log(kind, figures.pop(AXES[kind]), figures, samples)
            self._ledger.rows += 1
            self.say("")
        return checksums

    def _open(self) -> Sink:
        if self._sink is None:
            self._ledger.save(self.plan.run, self.tracker)  # its id must outlive a kill
            self._sink = self._sink_class(self.plan.run, self._ledger)
            self.say(f"{self.tracker}: {self._sink.address}")
        return self._sink
