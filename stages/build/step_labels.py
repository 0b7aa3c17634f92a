"""Math-Shepherd's labels: a step is as good as the solutions that can still be reached from it."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from stages.core.job import Job
from stages.core.tables import DROPPED, ROLLOUTS, SCORES, STEPS, Row, group_by, index_by


def monte_carlo_label(rewards: Sequence[float | None], soft: bool) -> float | None:
    """The share of continuations that are right, or whether any is. A reward above 0 is right."""
    verdicts = [reward > 0 for reward in rewards if reward is not None]
    if not verdicts:
        return None
    return fmean(verdicts) if soft else float(any(verdicts))


def label_steps(job: Job, scores: Mapping[str, Row], soft: bool) -> tuple[list[Row], dict[str, str]]:
    """The rows of `steps`, and the reason for each solution that has none."""
    rewards = index_by("sample_id", job.read("continuation_scores", SCORES))
    continued = group_by("prompt_id", job.read("continuations", ROLLOUTS))
    dropped = {row["id"]: row["reason"] for row in job.read("prefixes", DROPPED)}
    rows = []
    for solution in job.read("prefixes", STEPS):
        name = solution["sample_id"]
        if (reward := scores[name]["reward"]) is None:
            dropped[name] = scores[name]["reason"]
            continue
        outcomes = [
            [rewards[one["sample_id"]]["reward"] for one in continued.get(f"{name}+{number}", ())]
            for number in range(len(solution["steps"]) - 1)
        ]
        labels = [monte_carlo_label(own, soft) for own in (*outcomes, [reward])]
        rows.append(
            solution | {"iteration": job.step.iteration or 0, "labels": labels, "is_correct": reward > 0}
        )
    return rows, dropped
