"""How the orchestrator and one worker talk: numbered files in the run directory."""

import contextlib
import itertools
import threading
import time
from typing import Literal

from pydantic import BaseModel

from stages.core.location import Location
from stages.core.plan import Task

MAIL_FOLDER = "mail"
PULSE_SECONDS = 1.0

# `explained` would only happen again; the others are worth another try.
FailureKind = Literal["explained", "crash", "damage", "memory"]


class Failure(BaseModel):
    message: str
    exit_code: int = 1
    kind: FailureKind = "crash"


class Mailbox:
    """The orchestrator writes request n; the worker commits its artifact, then writes reply n."""

    def __init__(self, root: Location, address: str) -> None:
        self.address = address
        self._folder = root / address

    @property
    def record_file(self) -> str:
        """The worker's own copy of the run record, which a later command cannot change under it."""
        return f"{self.address}/run.json"

    def start_pulse(self, rank: int) -> None:
        """Show that this process is alive, for as long as it is."""

        def beat() -> None:
            for count in itertools.count():
                with contextlib.suppress(OSError):
                    (self._folder / f"pulse-{rank}").write(str(count).encode())
                time.sleep(PULSE_SECONDS)

        threading.Thread(target=beat, daemon=True).start()

    def pulse(self, rank: int) -> bytes | None:
        return (self._folder / f"pulse-{rank}").read_if_present()

    def report_ready(self) -> None:
        (self._folder / "ready").write(b"ready")

    def is_ready(self) -> bool:
        return (self._folder / "ready").exists()

    def send(self, number: int, task: Task) -> None:
        (self._folder / f"request-{number}.json").write(task.model_dump_json().encode())

    def request(self, number: int) -> Task | None:
        data = (self._folder / f"request-{number}.json").read_if_present()
        return Task.model_validate_json(data) if data else None

    def reply(self, number: int) -> None:
        (self._folder / f"reply-{number}").write(b"done")

    def has_reply(self, number: int) -> bool:
        return (self._folder / f"reply-{number}").exists()

    def fail(self, failure: Failure) -> None:
        # The first failure is the cause; other ranks fail only because they lost a peer.
        (self._folder / "failure.json").create(failure.model_dump_json().encode())

    def failure(self) -> Failure | None:
        data = (self._folder / "failure.json").read_if_present()
        return Failure.model_validate_json(data) if data else None

    def remove(self) -> None:
        self._folder.remove()
