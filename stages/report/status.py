"""Where a run stands."""

from typing import Any

from rich.console import Console
from rich.table import Table

from stages.core.activity import read_activity
from stages.core.plan import Plan
from stages.core.results import evaluations
from stages.core.step import Step
from stages.report.summary import evaluation_table

_STYLES = {"done": "green", "running": "cyan", "failed": "red", "stale": "yellow", "pending": "dim"}


def run_status(plan: Plan) -> dict[str, Any]:
    states = {name: _step_state(plan, step) for name, step in plan.steps.items()}
    by_iteration: dict[int, dict[str, list[Step]]] = {}
    for step in plan.steps.values():
        if step.iteration is not None:
            by_iteration.setdefault(step.iteration, {}).setdefault(step.stage, []).append(step)
    found = {state["state"] for state in states.values()}
    return {
        "state": next(state for state in ("running", "failed", "stale", "pending", "done") if state in found),
        "run_dir": str(plan.run.store.root),
        "iterations": [
            {
                "index": index,
                "stages": {name: _stage_state(plan, steps, states) for name, steps in stages.items()},
            }
            for index, stages in by_iteration.items()
        ],
        "evaluations": evaluations(plan),
        "errors": {name: state["error"] for name, state in states.items() if "error" in state},
    }


def print_status(status: dict[str, Any], console: Console) -> None:
    console.print(f"{status['run_dir']}: {status['state']}", markup=False, soft_wrap=True)
    table = Table("iteration", *status["iterations"][0]["stages"], box=None)
    for iteration in status["iterations"]:
        table.add_row(str(iteration["index"]), *map(_cell, iteration["stages"].values()))
    console.print(table)
    if status["evaluations"]:
        console.print()
        console.print(evaluation_table(status["evaluations"]))
    for name, error in status["errors"].items():
        console.print(f"\n{name}: {error}", markup=False, soft_wrap=True)


def _step_state(plan: Plan, step: Step) -> dict[str, Any]:
    store = plan.run.store
    activity = read_activity(store, plan.tasks[step.name]) if step.name in plan.tasks else None
    if activity and activity.is_alive:
        return {"state": "running", "done": activity.done, "total": activity.total}
    if step.name in plan.done:
        return {"state": "done"}
    if activity and activity.state == "failed":
        return {"state": "failed", "error": activity.error}
    # Scorers and references share a shelf, so what is on it says nothing about one of them.
    was_made = step.shelf == step.name and store.has_any(step.shelf)
    return {"state": "stale" if was_made else "pending"}


def _stage_state(plan: Plan, steps: list[Step], states: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A stage's last step makes its output; the ones before it only count while they run or fail."""
    own = [states[step.name] for step in steps]
    state = next((state for state in own if state["state"] in ("running", "failed")), own[-1])
    if state["state"] != "done":
        return {"digest": None, "seconds": None, **state}
    manifest = plan.done[steps[-1].name]
    return {
        "state": "done",
        "digest": manifest.digest,
        "seconds": round(sum(plan.done[step.name].seconds for step in steps), 3),
        "path": str(plan.run.store.root / manifest.prefix),
        "rows": manifest.rows.model_dump(),
        "summary": {name: value for name, value in manifest.summary.items() if name != "probe"},
    }


def _cell(stage: dict[str, Any]) -> str:
    text = f"[{_STYLES[stage['state']]}]{stage['state']}[/]"
    if stage["state"] == "done":
        return f"{text} {stage['seconds']:.1f} s"
    return f"{text} {stage['done']}/{stage['total']}" if stage.get("total") else text
