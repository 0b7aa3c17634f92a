"""The evaluate stage: one policy's held-out figures, and their change from policy 0."""

import json
from collections.abc import Callable

from stages.core.hashing import derive_seed
from stages.core.job import Job, Stage
from stages.core.tables import ROLLOUTS, SCORES, Row, index_by
from stages.evaluate.statistics import interval, mean, per_prompt


class EvaluateStage(Stage):
    def perform(self, job: Job) -> None:
        seed = derive_seed(self.run.config.seed, "bootstrap")
        rows = _joined(job, "rollouts", "scores")
        rewards = _by_prompt(rows, lambda row: row["reward"])
        scorers = [column.removeprefix("score/") for column in rows[0] if column.startswith("score/")]
        figures = {
            "policy": job.step.policy,
            "prompts": len(rewards),
            "reward_mean": mean(rewards.values()),
            "reward_interval": interval(rewards.values(), seed),
            "length_mean": mean([len(row["completion_token_ids"]) for row in rows]),
            "unfinished_share": mean([row["finish_reason"] == "length" for row in rows]),
            "scorers": {name: _scorer_figures(rows, f"score/{name}", seed) for name in scorers},
        }
        if "first_scores" in job.inputs:
            first = _by_prompt(_joined(job, "first_rollouts", "first_scores"), lambda row: row["reward"])
            changes = [reward - first[prompt] for prompt, reward in rewards.items() if prompt in first]
            figures |= {"reward_change": mean(changes), "reward_change_interval": interval(changes, seed)}

        dropped = [row["reason"] for row in rows if row["reward"] is None]
        job.count(read=len(rows), kept=len(rows) - len(dropped), dropped=dropped)
        job.summary = figures
        (job.folder / "figures.json").write_text(json.dumps(figures, indent=1))


def _joined(job: Job, rollouts_role: str, scores_role: str) -> list[Row]:
    scores = index_by("sample_id", job.read(scores_role, SCORES))
    return [rollout | scores[rollout["sample_id"]] for rollout in job.read(rollouts_role, ROLLOUTS)]


def _by_prompt(rows: list[Row], value: Callable[[Row], float | None]) -> dict[str, float]:
    return per_prompt((row["prompt_id"], value(row)) for row in rows)


def _scorer_figures(rows: list[Row], column: str, seed: int) -> Row:
    values = _by_prompt(rows, lambda row: row[column]).values()
    # For a classifier, above 0 means that its label is more likely than not.
    positive = _by_prompt(rows, lambda row: None if row[column] is None else row[column] > 0).values()
    return {
        "mean": mean(values),
        "interval": interval(values, seed),
        "positive_share": mean(positive),
        "positive_share_interval": interval(positive, seed),
    }
