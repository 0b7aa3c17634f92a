"""The evaluate stage: one policy's held-out figures, and their change from policy 0."""

import json
from collections.abc import Callable
from operator import itemgetter

from stages.core.hashing import derive_seed
from stages.core.job import Job, Stage
from stages.core.tables import LOSSES, REFERENCE, ROLLOUTS, SCORES, Row, group_by, index_by
from stages.evaluate.statistics import interval, mean, per_prompt, ratio_interval


class EvaluateStage(Stage):
    def perform(self, job: Job) -> None:
        seed = derive_seed(self.run.config.seed, "bootstrap")
        figures = _loss_figures(job, seed) if "losses" in job.inputs else _sample_figures(job, seed)
        job.summary = {"policy": job.step.policy, **figures}
        (job.folder / "figures.json").write_text(json.dumps(job.summary, indent=1))


def _loss_figures(job: Job, seed: int) -> Row:
    """Means over pairs or tokens, as in training; the intervals resample whole prompts."""
    rows = job.read("losses", LOSSES)
    # Rows of one prompt have ids that differ only after a dot.
    groups = group_by(
        "prompt", ({**row, "prompt": row["prompt_id"].partition(".")[0]} for row in rows)
    ).values()
    counts = [sum(row["count"] for row in group) for group in groups]
    figures: Row = {"prompts": len(groups), "count": round(sum(counts))}
    for name in ("loss", "accuracy"):
        sums = [sum(row[name] for row in group) for group in groups]
        figures[name] = sum(sums) / sum(counts)
        figures[f"{name}_interval"] = ratio_interval(sums, counts, seed)
    job.count(read=len(rows), kept=len(rows))
    return figures


def _sample_figures(job: Job, seed: int) -> Row:
    rows = _joined(job, "")
    first = _joined(job, "first_") if "first_rollouts" in job.inputs else None
    rewards = _by_prompt(rows, itemgetter("reward"))
    scorers = [column.removeprefix("score/") for column in rows[0] if column.startswith("score/")]
    figures = {
        "prompts": len(rewards if scorers else group_by("prompt_id", rows)),
        "reward_mean": mean(rewards.values()),
        "reward_interval": interval(rewards.values(), seed),
        "length_mean": mean([len(row["completion_token_ids"]) for row in rows]),
        "unfinished_share": mean([row["finish_reason"] == "length" for row in rows]),
        "scorers": {name: _scorer_figures(rows, f"score/{name}", seed) for name in scorers},
    }
    if first:
        before = _by_prompt(first, itemgetter("reward"))
        changes = [reward - before[prompt] for prompt, reward in rewards.items() if prompt in before]
        figures |= {"reward_change": mean(changes), "reward_change_interval": interval(changes, seed)}
    if "reference" in job.inputs:
        reference = index_by("sample_id", job.read("reference", REFERENCE))
        kl = _by_prompt(
            rows,
            lambda row: sum(row["sampler_logprobs"]) - sum(reference[row["sample_id"]]["reference_logprobs"]),
        ).values()
        figures |= {"kl": mean(kl), "kl_interval": interval(kl, seed)}

    dropped = [row["reason"] for row in rows if scorers and row["reward"] is None]
    job.count(read=len(rows), kept=len(rows) - len(dropped), dropped=dropped)
    return figures


def _joined(job: Job, prefix: str) -> list[Row]:
    rollouts = job.read(f"{prefix}rollouts", ROLLOUTS)
    if f"{prefix}scores" not in job.inputs:
        return [rollout | {"reward": None} for rollout in rollouts]
    scores = index_by("sample_id", job.read(f"{prefix}scores", SCORES))
    return [rollout | scores[rollout["sample_id"]] for rollout in rollouts]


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
