from collections.abc import Callable

from stages.core.activity import Activity
from stages.core.manifest import Manifest
from stages.core.plan import Plan
from stages.core.step import Step


class PageKeeper:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self.plan, self.say = plan, say

    def running(self, step: Step, activity: Activity | None) -> None:
        pass

    def finished(self, step: Step, manifest: Manifest) -> None:
        pass

    def close(self) -> None:
        pass
