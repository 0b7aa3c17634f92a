"""What keeps up with a run from the orchestrator's process, and never fails it."""

from typing import Protocol

from stages.core.activity import Activity
from stages.core.manifest import Manifest
from stages.core.step import Step


class Follower(Protocol):
    """Made as `Follower(plan, say)`, under the run's lock. The plan is current at every call."""

    def running(self, step: Step, activity: Activity | None) -> None:
        """Called several times a second for each step that is being made."""

    def finished(self, step: Step, manifest: Manifest) -> None: ...

    def close(self) -> None:
        """Called when the command ends, for whatever reason, and also if it had nothing to do."""
