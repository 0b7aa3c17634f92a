"""Workers as processes on this machine."""

import contextlib
import json
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

from stages.core.activity import read_activity
from stages.core.errors import DISK_FULL, DISK_FULL_EXIT_CODE, InputError
from stages.core.location import cache_folder
from stages.core.mailbox import MAIL_FOLDER, PULSE_SECONDS, Failure, FailureKind, Mailbox
from stages.core.plan import Task
from stages.core.processes import child_environment, stage_command
from stages.core.run import Run
from stages.loop import keeper
from stages.loop.watchdog import Watchdog

_GRACE_SECONDS = 3
_LOG_TAIL_LINES = 40


class LocalWorker:
    """One warm stage process, given one task at a time."""

    def __init__(self, run: Run, stage: str) -> None:
        self.stage = stage
        self.task: Task | None = None
        self._run, self._root = run, run.store.root
        self._sent = 0
        self._mailbox = Mailbox(self._root, f"{MAIL_FOLDER}/{stage}-{uuid.uuid4().hex[:8]}")
        self._watchdog, self._watched_at = Watchdog(run.config.launcher), time.monotonic()
        self._memory_kills = memory_kills()
        command = stage_command(run.config, stage, [str(self._root), "--serve", self._mailbox.address])
        run.save(self._mailbox.record_file)

        logs = Path(self._root.path) if self._root.is_local else cache_folder() / self._mailbox.address
        self.log_file = logs / "logs" / f"{stage}.log"
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        # OpenMP's default spinning makes a worker several times slower when anything shares its cores.
        environment = {"GOMP_SPINCOUNT": "10000", **child_environment(), keeper.COMMAND: json.dumps(command)}
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", keeper.__name__],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches the orchestrator alone, which then stops the workers
            )

    @property
    def is_training(self) -> bool:
        return self.task is not None and self.task.step.kind == "train"

    def is_ready(self) -> bool:
        return self._mailbox.is_ready()

    def send(self, task: Task) -> None:
        self._mailbox.send(self._sent, task)
        self.task, self._sent, self._memory_kills = task, self._sent + 1, memory_kills()

    def collect(self) -> Task | None:
        """The task that the worker has just finished, if there is one."""
        if self.task is None or not self._mailbox.has_reply(self._sent - 1):
            return None
        finished, self.task = self.task, None
        return finished

    def failure(self) -> Failure | None:
        code = self._keeper.poll()  # first, so that a report written just before the exit is seen
        reported = self._mailbox.failure()
        if reported and reported.exit_code == InputError.exit_code:
            return reported
        if reported:
            return self._failure(f"failed:\n{reported.message}", reported.kind)
        if code == DISK_FULL_EXIT_CODE:
            return self._failure(f"failed:\n{DISK_FULL}", "explained")
        if code is not None and _signal_of(code) == signal.SIGKILL and memory_kills() > self._memory_kills:
            return self._failure("was killed by SIGKILL, because memory ran out", "memory")
        if what := self._hang() if code is None else _describe_exit(code):
            return self._failure(f"{what}.\nIts log ends:\n{self._log_tail()}", "crash")
        return None

    def ask_to_stop(self) -> None:
        self._keeper.terminate()

    def stop(self, *, at_once: bool = False) -> None:
        """A trainer is given time to save."""
        if not at_once:
            self.ask_to_stop()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.wait(
                    self._run.config.launcher.stop_seconds if self.is_training else _GRACE_SECONDS
                )
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in a driver cannot be killed
            self._keeper.wait(10 * _GRACE_SECONDS)
        self._keeper.kill()
        self._keeper.wait()
        with contextlib.suppress(OSError):
            if not self._root.is_local:
                name = self._mailbox.address.rpartition("/")[2]
                (self._root / "logs" / f"{name}.log").write(self.log_file.read_bytes())
            self._mailbox.remove()

    def _failure(self, what: str, kind: FailureKind) -> Failure:
        doing = f" (on {self.task.step.name})" if self.task else ""
        return Failure(message=f"The {self.stage} worker{doing} {what}", kind=kind)

    def _hang(self) -> str | None:
        if time.monotonic() - self._watched_at < PULSE_SECONDS:
            return None
        self._watched_at, train = time.monotonic(), self._run.config.train
        ranks = train.processes if train and self.stage == "train" else 1
        activity = read_activity(self._run.store, self.task) if self.task else None
        logged = self.log_file.stat().st_size if self.log_file.exists() else 0
        progress = self._sent, logged, activity and (activity.done, activity.work)
        pulses = [self._mailbox.pulse(rank) for rank in range(ranks)]
        return self._watchdog.verdict(pulses, progress, is_working=bool(self.task) or not self.is_ready())

    def _log_tail(self) -> str:
        with contextlib.suppress(OSError), self.log_file.open("rb") as log:
            log.seek(self._log_start)
            return "\n".join(log.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:])
        return ""


def memory_kills() -> int:
    """How many processes Linux has killed for want of memory, which it does with a bare SIGKILL."""
    with contextlib.suppress(OSError):
        return int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines())).get("oom_kill", 0))
    return 0


def _signal_of(code: int) -> int:
    return -code if code < 0 else code - 128


def _describe_exit(code: int) -> str:
    number = _signal_of(code)
    if number == signal.SIGKILL:
        return "was killed by SIGKILL"
    if number in signal.valid_signals():
        return f"was ended by signal {number} ({signal.strsignal(number)})"
    return f"exited with code {code}"
