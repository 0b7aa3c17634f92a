"""What keeps up with a run from the orchestrator's process, and never fails it."""

from collections.abc import Callable
from typing import Protocol

from rich.console import Console

from stages.core.activity import Activity
from stages.core.manifest import Manifest
from stages.core.plan import Plan
from stages.core.step import Step
from stages.report.page.keeper import PageKeeper
from stages.report.progress import ProgressDisplay
from stages.report.tracking.follower import Tracking


class Follower(Protocol):
    """It is made under the run's lock, and the plan that it was given is current at every call."""

    def running(self, step: Step, activity: Activity | None) -> None:
        """Called several times a second for each step that is being made."""

    def finished(self, step: Step, manifest: Manifest) -> None: ...

    def close(self) -> None:
        """Called when the command ends, for whatever reason, and also if it had nothing to do."""


class FollowedDisplay(ProgressDisplay):
    def __init__(self, console: Console, plan: Plan) -> None:
        super().__init__(console)
        self._followers: dict[str, Follower] = {
            "the report": PageKeeper(plan, self.say),
            "tracking": Tracking(plan, self.say),
        }
        self._failed: set[str] = set()

    def __exit__(self, *exception: object) -> None:
        try:
            self._tell(lambda follower: follower.close())
        finally:
            super().__exit__(*exception)

    def running(self, step: Step, activity: Activity | None) -> None:
        super().running(step, activity)
        self._tell(lambda follower: follower.running(step, activity))

    def finished(self, step: Step, manifest: Manifest) -> None:
        super().finished(step, manifest)
        self._tell(lambda follower: follower.finished(step, manifest))

    def _tell(self, call: Callable[[Follower], None]) -> None:
        for name, follower in self._followers.items():
            try:
                call(follower)
            except Exception as error:
                if name not in self._failed:
                    self._failed.add(name)
                    self.say(f"warning: {name} failed, and the run goes on: {type(error).__name__}: {error}")
