"""A run's tables as people want them: joined, with text beside the ids."""

import json
from typing import Any

from stages.core.errors import InputError
from stages.core.manifest import Manifest
from stages.core.plan import Plan
from stages.core.prompt_order import prompts_of_iteration
from stages.core.tables import METRICS, PAIRS, PROMPTS, ROLLOUTS, SCORES, Row, index_by

# The step that makes each table.
MADE_BY = {
    "prompts": "generate",
    "rollouts": "generate",
    "scores": "score",
    "pairs": "build",
    "metrics": "train",
}


def finished(plan: Plan, kind: str, index: int | str | None) -> Manifest:
    """The artifact of step `kind/index`; without an index, the last one that is done."""
    names = [name for name in plan.steps if name.rpartition("/")[0] == kind]
    if not names:
        raise InputError(f"This run has no {kind} step.")
    done = [name for name in names if name in plan.done]
    name = f"{kind}/{index}" if index is not None else (done or names[:1])[-1]
    if name not in names:
        raise InputError(f"This run has no {name}; the last is {names[-1]}.")
    if name not in done:
        raise InputError(f"{name} has not been made yet, or is stale. `baton run` makes it.")
    return plan.done[name]


def table_rows(plan: Plan, what: str, iteration: int | None, policy: int | None) -> list[Row]:
    store, held_out = plan.run.store, policy is not None
    if held_out and what in ("pairs", "metrics"):
        raise InputError(f"--policy picks held-out samples, which have no {what}. Use --iteration.")
    prepared = finished(plan, "prepare", "eval" if held_out else "train")
    prompts = PROMPTS.rows(store, prepared)
    if what == "prompts" and iteration is None:
        return [_prompt(row) for row in prompts]

    prefix = "eval-" if held_out else ""
    manifest = finished(plan, prefix + MADE_BY[what], policy if held_out else iteration)
    index = int(manifest.name.rpartition("/")[2])
    texts = {row["prompt_id"]: json.loads(row["prompt_json"]) for row in prompts}

    def rollouts(of: int) -> list[Row]:
        rows = ROLLOUTS.rows(store, plan.done[f"{prefix}generate/{of}"])
        return [row | {"prompt": texts[row["prompt_id"]]} for row in rows]

    match what:
        case "prompts":
            return [
                _prompt(row) for row in prompts_of_iteration(store, prepared, plan.run.config.seed, index)
            ]
        case "rollouts":
            return rollouts(index)
        case "scores":
            scores = index_by("sample_id", SCORES.rows(store, manifest))
            shown = ("sample_id", "prompt_id", "prompt", "completion", "finish_reason")
            return [{name: row[name] for name in shown} | scores[row["sample_id"]] for row in rollouts(index)]
        case "pairs":
            pairs = PAIRS.rows(store, manifest)
            origins = {pair["iteration"] for pair in pairs}
            samples = index_by("sample_id", (row for origin in origins for row in rollouts(origin)))
            return [
                pair
                | _trl_columns(
                    samples[pair["chosen_id"]], samples[pair["rejected_id"]], prepared.summary["is_chat"]
                )
                for pair in pairs
            ]
    return METRICS.rows(store, manifest)


def _prompt(row: Row) -> Row:
    own = {"prompt_id": row["prompt_id"], "prompt": json.loads(row["prompt_json"])}
    own["prompt_token_ids"] = row["prompt_token_ids"]
    return own | {name: value for name, value in json.loads(row["extra_json"]).items() if name not in own}


def _trl_columns(chosen: Row, rejected: Row, is_chat: bool) -> Row:
    """Messages if the policy saw a chat template, so that TRL applies one too."""
    prompt: Any = chosen["prompt"]
    if not is_chat:
        return {"prompt": prompt, "chosen": chosen["completion"], "rejected": rejected["completion"]}
    return {
        "prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt,
        "chosen": [{"role": "assistant", "content": chosen["completion"]}],
        "rejected": [{"role": "assistant", "content": rejected["completion"]}],
    }
