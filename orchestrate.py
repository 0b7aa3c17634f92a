"""The `baton` command line. Each command imports what it needs, so that `--help` is quick."""

import io
import json
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from stages.core.errors import BatonError

if TYPE_CHECKING:
    from stages.core.plan import Plan

app = typer.Typer(
    help="Post-train language models with stages that can be rerun and resumed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(help="The YAML config.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
RunDir = Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or the config that names it.")]
Iteration = Annotated[int | None, typer.Option(min=0, help="The iteration, counted from 0.")]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write.")] = Path(),
    recipe: Annotated[str, typer.Option(help="Which config to start from.")] = "quickstart",
) -> None:
    """Write a commented config and its sample files."""
    from stages.recipes import write_recipe

    files = write_recipe(recipe, folder)
    for file in files:
        print(f"Wrote {file}")
    configs = [folder / name for name in ("sft.yaml", "prm.yaml", "pipeline.yaml") if folder / name in files]
    print("Next: " + " && ".join(f"baton run {config}" for config in configs))


@app.command()
def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Make whatever is missing or stale. The same command resumes."""
    from stages.loop.lock import sole_orchestrator
    from stages.loop.scheduler import Scheduler
    from stages.report.progress import ProgressDisplay
    from stages.report.summary import print_summary

    plan, console = _plan(config, overrides or []), Console(highlight=False)
    with sole_orchestrator(plan.run.store.root), ProgressDisplay(console) as display:
        plan.run.save()
        print(f"{plan.run.store.root}: {len(plan.done)} of {len(plan.steps)} steps are done", flush=True)
        Scheduler(plan, list(plan.steps.values()), display).run()
    print_summary(plan, console)


@app.command()
def stage(
    name: Annotated[str, typer.Argument(help="prepare, generate, score, build, train or evaluate.")],
    config: ConfigFile,
    overrides: Overrides = None,
    iteration: Iteration = None,
    policy: Annotated[int | None, typer.Option(min=0, help="Work on this policy's held-out prompts.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Make it again even if it is done.")] = False,
) -> None:
    """Run one stage of one iteration."""
    from stages.core.selection import select
    from stages.loop.lock import sole_orchestrator
    from stages.loop.scheduler import Scheduler
    from stages.report.progress import ProgressDisplay

    plan = _plan(config, overrides or [])
    selection = select(plan, name, iteration, policy, [str(config), *(overrides or [])])
    forced = [step.name for step in selection.steps] if force else []
    with sole_orchestrator(plan.run.store.root), ProgressDisplay(Console(highlight=False)) as display:
        plan.run.save()
        if not Scheduler(plan, selection.support + selection.steps, display, forced).run():
            print(f"{name} is done already; --force makes it again.")


@app.command()
def status(
    run_dir: RunDir, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show each stage's state, and the held-out figures so far."""
    from stages.report.status import print_status, run_status

    figures = run_status(_open(run_dir))
    if as_json:
        print(json.dumps(figures, indent=1))
    else:
        print_status(figures, Console(highlight=False))


@app.command()
def export(
    run_dir: RunDir,
    what: Annotated[
        str,
        typer.Argument(help="prompts, rollouts, scores, pairs, selected, steps, metrics, model or adapter."),
    ],
    to: Annotated[Path, typer.Option(help="A .jsonl, .parquet or .csv file; for a model, a new folder.")],
    iteration: Iteration = None,
    policy: Annotated[
        str | None, typer.Option(metavar="N|best", help="That policy's model, or its held-out samples.")
    ] = None,
) -> None:
    """Copy a table or a model out of a run; by default, from its last finished iteration."""
    from stages.report.export import export

    print(export(_open(run_dir), what, to, iteration, policy))


def _plan(config: Path, overrides: list[str]) -> "Plan":
    from stages.core.config_file import load_config
    from stages.core.plan import Plan
    from stages.core.processes import disable_telemetry
    from stages.core.run import Run

    disable_telemetry()
    return Plan(Run.from_config(load_config(config, overrides)))


def _open(run_dir: str) -> "Plan":
    from stages.core.config_file import load_config
    from stages.core.plan import Plan
    from stages.core.run import Run

    is_config = run_dir.endswith((".yaml", ".yml")) and Path(run_dir).is_file()
    return Plan(Run.open(load_config(Path(run_dir)).run_dir if is_config else run_dir))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # model text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # Exiting by exception lets the scheduler stop its workers on the way out.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="baton")
    except BatonError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
