"""What a run prints at its end: figures before and after, a few samples, and where the model is."""

import json
import shlex
from typing import Any

from rich.console import Console
from rich.table import Table

from stages.core.config import RewardModelConfig
from stages.core.plan import Plan
from stages.core.tables import PROMPTS, ROLLOUTS, index_by
from stages.report.lines import number, with_interval

_SAMPLES = 4
_SAMPLE_CHARACTERS = 300


def evaluations(plan: Plan) -> list[dict[str, Any]]:
    return [
        plan.done[name].summary for name in plan.steps if name.startswith("evaluate/") and name in plan.done
    ]


def evaluation_table(figures: list[dict[str, Any]]) -> Table:
    table = Table("policy", "held-out reward [95%]", "change [95%]", "tokens", "cut off", box=None)
    for row in figures:
        table.add_row(
            str(row["policy"]),
            with_interval(row["reward_mean"], row["reward_interval"], ".2f"),
            with_interval(row["reward_change"], row["reward_change_interval"], "+.2f")
            if row["policy"]
            else "",
            f"{row['length_mean']:.1f}",
            f"{row['unfinished_share']:.0%}",
        )
    return table


def print_summary(plan: Plan, console: Console) -> None:
    config, root = plan.run.config, plan.run.store.root
    lines = []
    if figures := evaluations(plan):
        console.print()
        console.print(evaluation_table(figures))
        lines += ["", *_scorer_lines(plan, figures[0], figures[-1])]
    if config.data.eval:
        lines += _sample_lines(plan, config.iterations if config.train else 0)
    run_dir = shlex.quote(str(root))
    if config.train:
        policy = root / plan.done[f"train/{config.iterations - 1}"].prefix / "policy"
        lines += [
            "",
            f"The model is in {policy}",
            f"To copy it out: baton export {run_dir} model --to FOLDER",
        ]
    else:
        what = "pairs" if config.build else "scores" if config.score else "rollouts"
        lines += ["", f"To read the results: baton export {run_dir} {what} --to {what}.jsonl"]
    console.print("\n".join(lines), markup=False, emoji=False, soft_wrap=True)


def _scorer_lines(plan: Plan, first: dict[str, Any], last: dict[str, Any]) -> list[str]:
    assert plan.run.config.score is not None
    lines = []
    for scorer in plan.run.config.score.scorers:
        ends = [figures["scorers"][scorer.title] for figures in ([first] if first is last else [first, last])]
        line = f"{scorer.title}: mean " + " -> ".join(number(end["mean"], ".2f") for end in ends)
        if isinstance(scorer, RewardModelConfig) and scorer.label:
            line += f", share {scorer.label} " + " -> ".join(
                number(end["positive_share"], ".0%") for end in ends
            )
        lines.append(line)
    return lines


def _sample_lines(plan: Plan, last_policy: int) -> list[str]:
    """The first held-out prompts, not the most flattering ones."""
    store = plan.run.store
    prompts = next(PROMPTS.shards(store, plan.done["prepare/eval"]))[:_SAMPLES]
    samples = {}
    for policy in sorted({0, last_policy}):
        rollouts = next(ROLLOUTS.shards(store, plan.done[f"eval-generate/{policy}"]))
        samples[policy] = index_by("prompt_id", (row for row in rollouts if row["sample_index"] == 0))
    lines = []
    for prompt in prompts:
        if prompt["prompt_id"] in samples[0]:
            text = json.loads(prompt["prompt_json"])
            lines += ["", _quoted(text if isinstance(text, str) else text[-1]["content"])]
            for policy, rows in samples.items():
                lines.append(f"  policy {policy}: {_quoted(rows[prompt['prompt_id']]['completion'])}")
    return lines


def _quoted(text: str) -> str:
    """repr() keeps line breaks and terminal escapes in model text from acting."""
    return repr(text if len(text) <= _SAMPLE_CHARACTERS else text[:_SAMPLE_CHARACTERS] + "…")
