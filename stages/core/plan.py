"""The plan: which steps are done and which can run, given the config and the manifests alone."""

from pydantic import BaseModel

from stages.core.hashing import digest_json
from stages.core.manifest import Manifest
from stages.core.run import Run
from stages.core.step import Need, Step
from stages.core.steps import list_steps


class Task(BaseModel):
    """A step whose inputs all exist, and which therefore has a key."""

    step: Step
    key: str
    inputs: dict[str, Manifest]
    attempt: int = 0


class Plan:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.steps = {step.name: step for step in list_steps(run)}
        self.tasks: dict[str, Task] = {}
        self.done: dict[str, Manifest] = {}
        self.refresh()

    def refresh(self) -> None:
        """Look for what has been committed since the last look."""
        for name, step in self.steps.items():
            if name in self.done or any(need.step not in self.done for need in step.needs.values()):
                continue
            if name not in self.tasks:
                self.tasks[name] = self._task(step)
            if manifest := self.run.store.find(step.shelf, self.tasks[name].key):
                self.done[name] = manifest

    def reload(self) -> None:
        """Start over, because a new attempt may have replaced something that was done."""
        self.tasks, self.done = {}, {}
        self.refresh()

    def next_attempt(self, name: str) -> Task:
        attempt = self.done[name].attempt + 1 if name in self.done else 0
        return self.tasks[name].model_copy(update={"attempt": attempt})

    def _task(self, step: Step) -> Task:
        inputs = {role: self.done[need.step] for role, need in step.needs.items()}
        digests = {role: _identity(need, inputs[role]) for role, need in step.needs.items()}
        key = digest_json({"shelf": step.shelf, "settings": step.keyed, "inputs": digests})
        return Task(step=step, key=key[:20], inputs=inputs)


def _identity(need: Need, manifest: Manifest) -> str:
    digest = manifest.digest_of(need.part)
    return f"{manifest.key}:{digest}" if need.lineage else digest
