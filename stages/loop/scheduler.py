"""Having the plan's missing steps made, each by its stage's worker."""

import time
from collections.abc import Collection, Sequence
from typing import Protocol

from stages.core.activity import Activity, read_activity, record_failure
from stages.core.errors import StageError
from stages.core.manifest import Manifest
from stages.core.plan import Plan
from stages.core.step import Step
from stages.loop.local import LocalWorker

_DISPLAY_SECONDS = 0.25


class Observer(Protocol):
    def running(self, step: Step, activity: Activity | None) -> None: ...

    def finished(self, step: Step, manifest: Manifest) -> None: ...


class Scheduler:
    def __init__(
        self, plan: Plan, steps: Sequence[Step], observer: Observer, forced: Collection[str] = ()
    ) -> None:
        self.plan, self.observer = plan, observer
        self.wanted = {step.name: step for step in steps}
        self.forced = set(forced)
        self.workers: dict[str, LocalWorker] = {}
        self._warming_up = True

    def run(self) -> int:
        """Return how many steps were made."""
        made, shown = 0, 0.0
        try:
            self._assign()
            while self.workers:
                time.sleep(self.plan.run.store.root.poll_seconds)
                if (finished := self._collect()) or self._warming_up:
                    made += finished
                    self._assign()
                if time.monotonic() - shown > _DISPLAY_SECONDS:
                    shown = time.monotonic()
                    self._show()
            return made
        finally:
            for worker in self.workers.values():
                worker.ask_to_stop()
            for worker in self.workers.values():
                worker.stop()

    def _missing(self) -> list[Step]:
        return [
            step for name, step in self.wanted.items() if name in self.forced or name not in self.plan.done
        ]

    def _assign(self) -> None:
        missing = self._missing()
        stages = dict.fromkeys(step.stage for step in missing)
        for stage in [
            stage for stage, worker in self.workers.items() if stage not in stages and not worker.task
        ]:
            self.workers.pop(stage).stop()
        # All at once, so that they load side by side and a bad scorer fails before any sampling.
        for stage in stages:
            if stage not in self.workers:
                self.workers[stage] = LocalWorker(self.plan.run, stage)

        # vLLM sizes its cache by what is free as it starts, so nothing else may be loading then.
        if self._warming_up and not all(worker.is_ready() for worker in self.workers.values()):
            missing = [step for step in missing if step.stage == "prepare"]
        else:
            self._warming_up = False

        # A synchronous run takes turns, since its stages share the machine.
        overlaps = self.plan.run.config.staleness > 0
        for step in sorted(missing, key=_policy_first) if overlaps else missing:
            if not overlaps and self._is_busy():
                break
            is_ready = step.name in self.plan.tasks and not any(
                need.step in self.forced for need in step.needs.values()
            )
            if is_ready and self.workers[step.stage].task is None:
                self.workers[step.stage].send(self.plan.next_attempt(step.name))
        if missing and not self._is_busy():
            raise StageError(f"{missing[0].name} lost an input: another command has changed this run.")

    def _is_busy(self) -> bool:
        return any(worker.task for worker in self.workers.values())

    def _collect(self) -> int:
        count = 0
        for worker in self.workers.values():
            if task := worker.collect():
                count += 1
                if task.step.name in self.forced:
                    self.forced.remove(task.step.name)
                    self.plan.reload()
                else:
                    self.plan.refresh()
                self.observer.finished(task.step, self.plan.done[task.step.name])
            elif error := worker.failure():
                if worker.task:
                    record_failure(self.plan.run.store, worker.task, str(error))
                raise error
        return count

    def _show(self) -> None:
        for worker in self.workers.values():
            if worker.task:
                self.observer.running(worker.task.step, read_activity(self.plan.run.store, worker.task))


def _policy_first(step: Step) -> tuple[int, bool]:
    """A sampler finishes with one policy before it takes the next, and feeds the trainer first."""
    return (step.settings["policy_version"], step.held_out) if step.kind == "generate" else (0, False)
