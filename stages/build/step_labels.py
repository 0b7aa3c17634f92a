"""Math-Shepherd's labels: a step is as good as the solutions that can still be reached from it."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from stages.core.job import Job
from stages.core.tables import DROPPED, ROLLOUTS, SCORES, STEPS, Row, group_by, index_by


def monte_carlo_label(rewards: Sequence[float | None], soft: bool) -> float | None:
    """The share of continuations that are right, or whether any is. A value above 0 is right."""
    verdicts = [reward > 0 for reward in rewards if reward is not None]
    if not verdicts:
        return None
    return fmean(verdicts) if soft else float(any(verdicts))


def _verdict(score: Row, labeller: str) -> float | None:
    """A response with a fixed reward was marked as bad, whatever that reward is."""
    if score["reward"] is None:
        return None
    return 0.0 if score["reason"] else score[f"score/{labeller}"]


def label_steps(job: Job, scores: Mapping[str, Row], soft: bool) -> tuple[list[Row], dict[str, str]]:
    """The rows of `steps`, and the reason for each solution that has none."""
    rewards = index_by("sample_id", job.read("continuation_scores", SCORES))
    continued = group_by("prompt_id", job.read("continuations", ROLLOUTS))
    dropped = {row["id"]: row["reason"] for row in job.read("prefixes", DROPPED)}
    labeller: str = job.step.settings["labeller"]
    rows: list[Row] = []
    for solution in job.read("prefixes", STEPS):
        name = solution["sample_id"]
        if (reward := _verdict(scores[name], labeller)) is None:
            dropped[name] = scores[name]["reason"] or "not_routed"
            continue
        outcomes: list[list[float | None]] = [
            [_verdict(rewards[one["sample_id"]], labeller) for one in continued.get(f"{name}+{number}", ())]
            for number in range(len(solution["steps"]) - 1)
        ]
        outcomes.append([reward])
        labels = [monte_carlo_label(own, soft) for own in outcomes]
        rows.append(
            solution | {"iteration": job.step.iteration or 0, "labels": labels, "is_correct": reward > 0}
        )
    if len(found := {label for row in rows for label in row["labels"]} - {None}) == 1:
        job.warn("labels", f"every step has the label {found.pop():g}, which teaches a PRM nothing")
    return rows, dropped
