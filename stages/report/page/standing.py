"""Whether a run is done, running, failed or unfinished."""

from dataclasses import dataclass, field

from stages.core.activity import read_activity
from stages.core.config import Config
from stages.core.plan import Plan


@dataclass(frozen=True)
class Standing:
    state: str  # done, running, failed or unfinished
    errors: list[str] = field(default_factory=list)


def standing(plan: Plan, *, is_running: bool = False, error: str | None = None) -> Standing:
    """Only a step whose inputs exist can be running or have failed, so few files are looked at."""
    if is_running and len(plan.done) < len(plan.steps):
        return Standing("running")
    waiting = [plan.task(name) for name in plan.keys if name not in plan.done]
    found = [(task, activity) for task in waiting if (activity := read_activity(plan.run.store, task))]
    if any(activity.is_alive for _, activity in found) and error is None:
        return Standing("running")
    errors = [
        f"{task.step.title}: {activity.error}" for task, activity in found if activity.state == "failed"
    ]
    if errors or error:
        return Standing("failed", errors or [str(error)])
    return Standing("unfinished" if waiting else "done")


def closing_kind(config: Config) -> str:
    """Of the step that ends an iteration."""
    return "train" if config.train else "build" if config.build else "score" if config.score else "generate"
