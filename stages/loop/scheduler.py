"""Having a goal's steps made, each by its stage's worker."""

import contextlib
import time
from typing import Protocol

from stages.core.activity import Activity, read_activity, record_failure
from stages.core.errors import BatonError
from stages.core.mailbox import Failure
from stages.core.manifest import Manifest
from stages.core.plan import Plan, Task
from stages.core.step import Step
from stages.core.work import Goal, Work, find_work, lost_input, parts_read
from stages.loop.garbage import remove_drafts, remove_leftovers
from stages.loop.local import LocalWorker
from stages.loop.retention import Pruner
from stages.loop.retries import Retries

_DISPLAY_SECONDS = 0.25


class Observer(Protocol):
    def running(self, step: Step, activity: Activity | None) -> None: ...

    def finished(self, step: Step, manifest: Manifest) -> None: ...

    def restoring(self, plan: Plan, work: Work) -> None:
        """Called before any damaged or pruned step of `work` is made again."""

    def say(self, line: str) -> None: ...


class Scheduler:
    """The caller holds the run's lock."""

    def __init__(self, plan: Plan, goal: Goal, observer: Observer, *, prunes: bool = False) -> None:
        self.plan, self.goal, self.observer = plan, goal, observer
        self.pruner = Pruner(plan, observer.say) if prunes else None
        self.retries = Retries(plan.run.config.launcher.retries)
        self.workers: dict[str, LocalWorker] = {}
        self._made: set[str] = set()  # prefixes
        self._warming_up = True

    def run(self) -> int:
        """Return how many steps were made."""
        self.plan.reload()  # another command may have held the lock since the plan was drawn up
        self.plan.audit()
        remove_leftovers(self.plan)
        shown = 0.0
        try:
            self._assign()
            while self.workers:
                time.sleep(self.plan.run.store.root.poll_seconds)
                if self._collect() or (self._warming_up and self._are_warm()):
                    self._assign()
                if time.monotonic() - shown > _DISPLAY_SECONDS:
                    shown = time.monotonic()
                    self._show()
            return len(self._made)
        finally:
            self._stop_workers()

    def _assign(self) -> None:
        self.plan.audit_found(self._made)
        if self.pruner:
            self.pruner.prune([worker.task for worker in self.workers.values() if worker.task])
        work = find_work(self.plan, self.goal)
        self.observer.restoring(self.plan, work)
        todo = [self.plan.steps[name] for name in work.todo]
        stages = dict.fromkeys(step.stage for step in todo)
        for stage in [
            stage for stage, worker in self.workers.items() if stage not in stages and not worker.task
        ]:
            self.workers.pop(stage).stop()
        # All at once, so that they load side by side and a bad scorer fails before any sampling.
        for stage in stages:
            if stage not in self.workers:
                self.workers[stage] = LocalWorker(self.plan.run, stage)

        # vLLM sizes its cache by what is free as it starts, so nothing else may be loading then.
        self._warming_up = self._warming_up and not self._are_warm()
        if self._warming_up:
            todo = [step for step in todo if step.kind == "prepare"]

        # A synchronous run takes turns, since its stages share the machine.
        overlaps = self.plan.run.config.staleness > 0
        for step in sorted(todo, key=_policy_first) if overlaps else todo:
            if not overlaps and self._is_busy():
                break
            if work.is_ready(self.plan, step.name) and self.workers[step.stage].task is None:
                task = self.plan.next_attempt(step.name, forced=step.name in self.goal.forced)
                self.workers[step.stage].send(task.model_copy(update={"halvings": self.retries.halvings}))
        if todo and not self._is_busy():
            raise lost_input(todo[0])

    def _are_warm(self) -> bool:
        return all(worker.is_ready() for worker in self.workers.values())

    def _is_busy(self) -> bool:
        return any(worker.task for worker in self.workers.values())

    def _collect(self) -> bool:
        """Whether anything has changed."""
        has_changed = False
        for worker in list(self.workers.values()):
            if task := worker.collect():
                self.retries.succeeded(worker)
                self._take_result(task)
            elif failure := worker.failure():
                self._recover(worker, failure)
            else:
                continue
            has_changed = True
        return has_changed

    def _take_result(self, task: Task) -> bool:
        """False if the task has committed nothing."""
        attempts = self.plan.run.store.attempts(task.step.shelf, task.key)
        if len(attempts) <= task.attempt or (made := attempts[task.attempt]) is None:
            return False
        self._made.add(made.prefix)
        self.goal.forced.discard(task.step.name)
        if task.attempt:
            self.plan.reload()
        else:
            self.plan.refresh()
        self.observer.finished(task.step, made)
        return True

    def _recover(self, worker: LocalWorker, failure: Failure) -> None:
        self.workers.pop(worker.stage).stop(at_once=True)
        task, damaged = worker.task, []
        if task and self._take_result(task):  # it died between its commit and its reply
            self.retries.succeeded(worker)
        elif task and failure.kind != "explained":
            for name in {need.step for need in task.step.needs.values()} & self.plan.done.keys():
                self.plan.audit("all" if failure.kind == "damage" else "changed", only=name)
                damaged += [name] if self.plan.damaged(name) or _lost_part(self.plan, task, name) else []
        if task:
            remove_drafts(self.plan.run.store, task.step.shelf, task.key)
        try:
            self.observer.say(self.retries.allow(worker, failure, damaged))
        except BatonError as error:
            if task:
                record_failure(self.plan.run.store, task, str(error))
            raise

    def _stop_workers(self) -> None:
        for worker in self.workers.values():
            worker.ask_to_stop()
        if any(worker.is_training for worker in self.workers.values()):
            with contextlib.suppress(OSError):  # the terminal may be gone
                self.observer.say("Stopping once the trainer has saved. Another Ctrl-C stops at once.")
        for worker in sorted(self.workers.values(), key=lambda worker: worker.is_training):
            worker.stop()

    def _show(self) -> None:
        for worker in self.workers.values():
            if worker.task:
                self.observer.running(worker.task.step, read_activity(self.plan.run.store, worker.task))


def _lost_part(plan: Plan, task: Task, name: str) -> bool:
    needs = [need for need in task.step.needs.values() if need.step == name]
    return any(parts_read(plan, task.step, need) & plan.pruned(name) for need in needs)


def _policy_first(step: Step) -> tuple[int, bool]:
    """A sampler finishes with one policy before it takes the next, and feeds the trainer first."""
    return (step.settings["policy_version"], step.held_out) if step.kind == "generate" else (0, False)
