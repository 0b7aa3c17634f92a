"""Which of a tracker's runs this run is, and what that has been sent."""

import os
import uuid
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from stages.core.hashing import digest_json
from stages.core.location import Location
from stages.core.run import Run
from stages.report.tracking.figures import Figures
from stages.report.tracking.metrics_file import TRACKING_FOLDER


class Sent(BaseModel):
    key: str
    digest: str | None = None  # once the step is finished
    checksums: list[int] = []  # until then, one for each of its lines


class Ledger(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    number: int = 1  # goes up when figures that were sent no longer hold, as a tracker cannot take them back
    rows: int = 0
    sent: dict[str, Sent] = {}

    @classmethod
    def read(cls, run: Run, tracker: str) -> Self:
        try:
            return cls.model_validate_json(_file(run, tracker).read_if_present() or b"")
        except ValidationError:
            return cls()

    def save(self, run: Run, tracker: str) -> None:
        _file(run, tracker).write(self.model_dump_json().encode())

    def title(self, run: Run) -> str:
        return run.store.root.name + f"-{self.number}" * (self.number > 1)

    def has(self, name: str, key: str, digest: str) -> bool:
        sent = self.sent.get(name)
        return sent is not None and (sent.key, sent.digest) == (key, digest)

    def has_all(self, figures: Figures) -> bool:
        return all(self.has(name, made.key, made.digest) for name, made in figures.finished().items())


def wandb_place(run: Run) -> tuple[str, str | None]:
    """The project and the entity."""
    track, variable = run.config.track, os.environ.get
    return track.project or variable("WANDB_PROJECT") or "baton", track.entity or variable("WANDB_ENTITY")


def _file(run: Run, tracker: str) -> Location:
    """Each wandb project, server and mode has its own, and so is sent everything."""
    if tracker == "wandb":
        mode, server = os.environ.get("WANDB_MODE") or "online", os.environ.get("WANDB_BASE_URL")
        tracker += "-" + digest_json([wandb_place(run), mode, server])[:8]
    return run.store.root / TRACKING_FOLDER / f"{tracker}.json"
