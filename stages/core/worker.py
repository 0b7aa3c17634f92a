"""`python -m stages.NAME`: run one stage by hand, or serve an orchestrator's requests."""

import argparse
import importlib
import itertools
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from stages.core.config_file import load_config
from stages.core.errors import BatonError
from stages.core.job import Stage, execute, log
from stages.core.location import Location
from stages.core.mailbox import Failure, Mailbox
from stages.core.plan import Plan
from stages.core.processes import (
    RENDEZVOUS,
    child_environment,
    disable_telemetry,
    end_with_parent,
    run_ranks,
    stage_command,
)
from stages.core.run import Run
from stages.core.selection import select, stage_flags


def create_stage(name: str, run: Run) -> Stage:
    """Imported only when there is work, because most stages take seconds to import."""
    stage: Stage = getattr(importlib.import_module(f"stages.{name}.stage"), f"{name.title()}Stage")(run)
    return stage


def main(name: str) -> NoReturn:
    arguments = _parser(name).parse_intermixed_args()
    if not sys.flags.safe_path:  # as under the orchestrator: nothing is imported from the current folder
        del sys.path[0]
    _log_to_stderr()
    disable_telemetry()
    end_with_parent()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    mailbox = Mailbox(Location.parse(arguments.config), arguments.serve) if arguments.serve else None
    try:
        code = _serve(name, arguments.config, mailbox) if mailbox else _by_hand(name, arguments)
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else 1
    except Exception as error:
        failure = _describe(error)
        print(failure.message, file=sys.stderr)
        if mailbox:
            mailbox.fail(failure)
        code = failure.exit_code
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit waits for engine threads and for ranks that may never answer.
    os._exit(code)


def _parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m stages.{name}", description=f"Run Baton's {name} stage.")
    parser.add_argument("config", help="the YAML config")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="settings to change")
    parser.add_argument("--iteration", type=int, help="the iteration, counted from 0")
    parser.add_argument("--policy", type=int, help="work on this policy's held-out prompts instead")
    parser.add_argument("--force", action="store_true", help="make it again even if it is done")
    # The orchestrator passes a mailbox here, and the run directory in place of the config.
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    return parser


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.propagate = False
    log.setLevel(logging.ERROR if _is_rank() and os.environ["RANK"] != "0" else logging.INFO)


def _describe(error: Exception) -> Failure:
    if isinstance(error, BatonError):
        return Failure(message=str(error), exit_code=error.exit_code)
    return Failure(message="".join(traceback.format_exception(error)).rstrip(), exit_code=1)


def _needs_ranks(name: str, run: Run) -> bool:
    train = run.config.train
    return name == "train" and train is not None and train.deepspeed_stage is not None and not _is_rank()


def _is_rank() -> bool:
    return RENDEZVOUS in os.environ


def _start_ranks(run: Run) -> int:
    assert run.config.train is not None
    return run_ranks([sys.executable, "-P", "-m", "stages.train", *sys.argv[1:]], run.config.train.processes)


def _serve(name: str, run_dir: str, mailbox: Mailbox) -> int:
    run = Run.open(run_dir, mailbox.record_file)
    if _needs_ranks(name, run):
        return _start_ranks(run)
    stage = create_stage(name, run)
    stage.warm_up()
    if stage.is_leader:
        mailbox.report_ready()
    for number in itertools.count():
        while (task := mailbox.request(number)) is None:
            time.sleep(run.store.root.poll_seconds)
        execute(stage, task)
        if stage.is_leader:
            mailbox.reply(number)
    return 0


def _by_hand(name: str, arguments: argparse.Namespace) -> int:
    run = Run.from_config(load_config(Path(arguments.config), arguments.overrides))
    config_arguments = [arguments.config, *arguments.overrides]
    plan = Plan(run)
    selection = select(plan, name, arguments.iteration, arguments.policy, config_arguments)
    run.save()
    for step in selection.support:
        if step.name not in plan.done:
            command = stage_command(run.config, step.stage, [*config_arguments, *stage_flags(step)])
            if code := subprocess.run(command, env=child_environment(), check=False).returncode:
                return code if code > 0 else 128 - code
            plan.refresh()

    stage = None
    for step in selection.steps:
        if step.name in plan.done and not arguments.force:
            log.info("%s: already done; --force makes it again", step.name)
        elif _needs_ranks(name, run):
            return _start_ranks(run)
        else:
            stage = stage or create_stage(name, run)
            execute(stage, plan.next_attempt(step.name))
            plan.reload()
    return 0
