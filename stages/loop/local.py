"""Workers as processes on this machine."""

import contextlib
import os
import signal
import subprocess
import uuid
from pathlib import Path

from stages.core.errors import BatonError, InputError, StageError
from stages.core.location import cache_folder
from stages.core.mailbox import Mailbox
from stages.core.plan import Task
from stages.core.processes import child_environment, stage_command
from stages.core.run import Run

_GRACE_SECONDS = 3
_LOG_TAIL_LINES = 40


class LocalWorker:
    """One warm stage process, given one task at a time."""

    def __init__(self, run: Run, stage: str) -> None:
        self.stage = stage
        self.task: Task | None = None
        self._root = run.store.root
        self._sent = 0
        self._mailbox = Mailbox(self._root, f"mail/{stage}-{uuid.uuid4().hex[:8]}")
        command = stage_command(run.config, stage, [str(self._root), "--serve", self._mailbox.address])
        run.save(self._mailbox.record_file)

        logs = Path(self._root.path) if self._root.is_local else cache_folder() / self._mailbox.address
        self.log_file = logs / "logs" / f"{stage}.log"
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        # OpenMP's default spinning makes a worker several times slower when anything shares its cores.
        environment = {"GOMP_SPINCOUNT": "10000", **child_environment()}
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,  # a group of its own, which can be ended as one
            )

    def is_ready(self) -> bool:
        return self._mailbox.is_ready()

    def send(self, task: Task) -> None:
        self._mailbox.send(self._sent, task)
        self.task, self._sent = task, self._sent + 1

    def collect(self) -> Task | None:
        """The task that the worker has just finished, if there is one."""
        if self.task is None or not self._mailbox.has_reply(self._sent - 1):
            return None
        finished, self.task = self.task, None
        return finished

    def failure(self) -> BatonError | None:
        code = self._process.poll()  # first, so that a report written just before the exit is seen
        reported = self._mailbox.failure()
        if reported and reported.exit_code == InputError.exit_code:
            return InputError(reported.message)
        if reported:
            what = f"failed:\n{reported.message}"
        elif code is not None:
            what = f"{_describe_exit(code)}. Its log ends:\n{self._log_tail()}"
        else:
            return None
        doing = f" (on {self.task.step.name})" if self.task else ""
        return StageError(
            f"The {self.stage} worker{doing} {what}\n"
            f"The whole log is {self.log_file}. What was finished is kept: the same command resumes."
        )

    def ask_to_stop(self) -> None:
        self._signal(signal.SIGTERM)

    def stop(self) -> None:
        self.ask_to_stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        self._signal(signal.SIGKILL)
        self._process.wait()
        with contextlib.suppress(OSError):
            if not self._root.is_local:
                name = self._mailbox.address.rpartition("/")[2]
                (self._root / "logs" / f"{name}.log").write(self.log_file.read_bytes())
            self._mailbox.remove()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _log_tail(self) -> str:
        with self.log_file.open("rb") as log:
            log.seek(self._log_start)
            return "\n".join(log.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:])


def _describe_exit(code: int) -> str:
    number = -code if code < 0 else code - 128
    if number == signal.SIGKILL:
        return "was killed by SIGKILL, as happens when memory runs out"
    if number in signal.valid_signals():
        return f"was ended by signal {number} ({signal.strsignal(number)})"
    return f"exited with code {code}"
