"""The first few responses of an iteration or an evaluation, with their prompts and scores."""

import json
from itertools import islice

from stages.core.manifest import Manifest
from stages.core.plan import Plan
from stages.core.tables import PROMPTS, ROLLOUTS, SCORES, Row, Table, index_by

_SHOWN = ("sample_id", "prompt_id", "completion", "finish_reason")


def sample_rows(plan: Plan, name: str, count: int) -> list[Row]:
    """For the step `name`; most kinds have none. Held-out prompts are the same ones for every policy."""
    store, made, kind = plan.run.store, plan.done[name], plan.steps[name].kind
    inputs = {role: plan.done.get(entry.name) for role, entry in made.inputs.items()}
    if kind == "score" or kind == "evaluate":
        sampled, scored = inputs.get("rollouts"), made if kind == "score" else inputs.get("scores")
    else:
        sampled, scored = made if kind == "generate" and not plan.run.config.score else None, None
    if not count or sampled is None:
        return []
    rollouts = list(islice(ROLLOUTS.stream(store, sampled, _SHOWN), count))
    # By its key, since a fork's inherited samples may have had other prompts than its own.
    prepared = store.find(sampled.inputs["prompts"].name, sampled.inputs["prompts"].key)

    def joined(
        table: Table, source: Manifest | None, column: str, columns: list[str] | None
    ) -> dict[str, Row]:
        wanted = {row[column] for row in rollouts}
        rows = table.stream(store, source, columns, (column, wanted)) if source else iter(())
        return index_by(column, islice(rows, len(wanted)))

    prompts = joined(PROMPTS, prepared, "prompt_id", ["prompt_id", "prompt_json"])
    scores = joined(SCORES, scored, "sample_id", None)
    return [
        {
            "prompt": _text(prompts.get(row["prompt_id"])),
            "completion": row["completion"],
            **{
                column: value
                for column, value in scores.get(row["sample_id"], {}).items()
                if column == "reward" or column.startswith("score/")
            },
            "finish_reason": row["finish_reason"],
            "sample_id": row["sample_id"],
        }
        for row in rollouts
    ]


def _text(row: Row | None) -> str:
    prompt = json.loads(row["prompt_json"]) if row else ""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message.get('content')}" for message in prompt)
