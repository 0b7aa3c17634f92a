"""The build stage: join rollouts with their rewards, and make what the algorithm learns from."""

from collections import Counter
from statistics import fmean, pstdev

from stages.build.builders import BUILDERS
from stages.build.pairing import Candidate
from stages.build.step_labels import label_steps
from stages.core.job import Job, Stage
from stages.core.tables import (
    DROPPED,
    ROLLOUTS,
    SCORES,
    STEPWISE,
    Row,
    built_table,
    group_by,
    index_by,
    sample_ids,
)


class BuildStage(Stage):
    def perform(self, job: Job) -> None:
        config = self.run.config
        assert config.build is not None
        rollouts = index_by("sample_id", job.read("rollouts", ROLLOUTS))
        scores = index_by("sample_id", job.read("scores", SCORES))
        counts: Counter[str] = Counter()
        if config.step_labels:
            rows, dropped = label_steps(job, scores, config.step_labels.soft)
        else:
            rows, dropped = self._by_prompt(job, rollouts, scores, counts)

        used = {name for row in rows for name in sample_ids(row)}
        job.count(read=len(rollouts), kept=len(used), dropped=dropped.values())
        if outranked := job.rows.dropped.get("penalty_outranks", 0) + counts.pop("penalty_outranks", 0):
            job.warn(
                "penalty",
                f"a fixed score beat the real ones for {outranked} responses; "
                "lower score.unfinished or score.too_short",
            )
        table = built_table(config.material)
        role = f"earlier_{table.name}"
        earlier = job.read(role, table) if role in job.inputs else []
        job.summary = {table.name: len(earlier) + len(rows), f"new_{table.name}": len(rows)}
        if config.material == "advantages":
            job.summary["flat_groups"] = dict(sorted(counts.items()))
        if config.implicit_scorer:
            job.summary["consistency"] = _consistency_figures(rows)
        if config.step_labels:
            labels = [label for row in rows for label in row["labels"] if label is not None]
            job.summary |= {"labels": len(labels), "label_mean": fmean(labels) if labels else None}
        if job.step.settings["step_rewards"]:
            table, rows = STEPWISE, [self._stepwise(row, scores[row["sample_id"]]) for row in rows]
        table.write(job.folder, earlier + rows)
        DROPPED.write(
            job.folder, [{"id": name, "reason": reason} for name, reason in sorted(dropped.items())]
        )

    def _by_prompt(
        self, job: Job, rollouts: dict[str, Row], scores: dict[str, Row], counts: Counter[str]
    ) -> tuple[list[Row], dict[str, str]]:
        config = self.run.config
        assert config.build is not None
        rows: list[Row] = []
        dropped: dict[str, str] = {}
        for prompt_id, group in group_by("prompt_id", rollouts.values()).items():
            if candidates := self._candidates(job, group, scores, dropped):
                built = BUILDERS[config.material](candidates, config.build, config)
                rows += [
                    {"iteration": job.step.iteration or 0, "prompt_id": prompt_id, **row}
                    for row in built.rows
                ]
                dropped |= built.dropped
                counts += built.counts
        return rows, dropped

    def _stepwise(self, row: Row, score: Row) -> Row:
        """A PRM's part of the reward moves from the last token to its steps. A fixed reward stays whole."""
        assert self.run.config.score is not None
        own: Row = {"step_rewards": [], "step_ends": [], "final_reward": row["reward"]}
        for scorer in () if score["reason"] else self.run.config.score.rewarding(held_out=False):
            if steps := score.get(f"steps/{scorer.title}"):
                own["step_rewards"] += [scorer.weight * step for step in steps]
                own["step_ends"] += score[f"step_ends/{scorer.title}"]
                own["final_reward"] -= scorer.weight * score[f"score/{scorer.title}"]
        return row | own

    def _candidates(
        self, job: Job, group: list[Row], scores: dict[str, Row], dropped: dict[str, str]
    ) -> list[Candidate]:
        config = self.run.config
        assert config.build is not None
        # A response that came as text can be longer than the model's context.
        limits = (
            (config.train.max_length, job.inputs["rollouts"].summary.get("max_tokens"))
            if config.train
            else ()
        )
        max_length = min(filter(None, limits), default=None)
        candidates = []
        for rollout in sorted(group, key=lambda rollout: rollout["sample_id"]):
            name, length = rollout["sample_id"], len(rollout["completion_token_ids"])
            reward, reason = scores[name]["reward"], scores[name]["reason"]
            if reward is None:
                dropped[name] = reason
            elif max_length and len(rollout["prompt_token_ids"]) + length > max_length:
                dropped[name] = "over_max_length"  # never clipped: the cut part may be what was scored
            else:
                score = reward if reason else reward - config.build.length_penalty * length
                candidates.append(
                    Candidate(name, rollout["completion"], score, bool(reason), self._implicit(scores[name]))
                )
        return candidates

    def _implicit(self, score: Row) -> tuple[float, float] | None:
        scorer = self.run.config.implicit_scorer
        if scorer is None or score.get("previous_implicit") is None:
            return None
        return score[f"score/{scorer.title}"], score["previous_implicit"]


def _consistency_figures(pairs: list[Row]) -> dict[str, float] | None:
    values = list(
        {pair["prompt_id"]: pair["consistency"] for pair in pairs if pair["consistency"] is not None}.values()
    )
    if not values:
        return None
    return {"mean": fmean(values), "min": min(values), "max": max(values), "std": pstdev(values)}
