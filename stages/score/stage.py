"""The score stage: each scorer's values are one artifact, and the rewards made of them another."""

import json
from statistics import fmean
from typing import TYPE_CHECKING

from stages.core.config.score import PythonScorerConfig, RewardModelConfig, ScoreConfig
from stages.core.errors import StageError
from stages.core.job import Job, Stage
from stages.core.run import Run
from stages.core.tables import PROMPTS, ROLLOUTS, VALUES, Row, index_by, scores_table
from stages.score.python_function import PythonScorer
from stages.score.rewards import overriding_rule, reward_row
from stages.score.scorer import Failed, Outcome, Response, Scorer

if TYPE_CHECKING:
    from stages.score.implicit import ImplicitScorer

_MANY_UNFINISHED = 0.5


class ScoreStage(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.config.score is not None
        self.config: ScoreConfig = run.config.score
        self._scorers: dict[str, Scorer] = {}

    def warm_up(self) -> None:
        for scorer in self.config.scorers:
            if scorer.kind == "implicit":
                self._implicit()
            elif self.run.config.data.has_held_out or not scorer.eval_only:
                self._scorer(scorer.title)

    def perform(self, job: Job) -> None:
        if job.step.kind == "scorer" and job.step.settings["kind"] == "implicit":
            self._implicit().perform(job)
        elif job.step.kind == "scorer":
            self._run_scorer(job, job.step.name.rpartition("/")[2])
        else:
            self._combine(job)

    def _implicit(self) -> "ImplicitScorer":
        from stages.score.implicit import ImplicitScorer

        assert self.config.implicit is not None
        return ImplicitScorer(self.run, self.config.implicit)

    def _scorer(self, title: str) -> Scorer:
        if title not in self._scorers:
            config = next(scorer for scorer in self.config.scorers if scorer.title == title)
            if isinstance(config, RewardModelConfig):
                from stages.score.reward_model import RewardModelScorer  # Python scorers need no torch

                self._scorers[title] = RewardModelScorer(self.run, config)
            elif isinstance(config, PythonScorerConfig):
                self._scorers[title] = PythonScorer(self.run, config)
        return self._scorers[title]

    def _run_scorer(self, job: Job, title: str) -> None:
        total = job.inputs["rollouts"].rows.kept
        job.progress(0, total)
        scorer = self._scorer(title)
        prompts = index_by("prompt_id", job.read("prompts", PROMPTS))
        extras = {name: json.loads(prompt["extra_json"]) for name, prompt in prompts.items()}
        absent = dict.fromkeys(column for extra in extras.values() for column in extra)
        failures: list[Failed] = []
        needed: list[Outcome] = []  # those that no rule overrides
        for shard, rollouts in enumerate(ROLLOUTS.shards(self.run.store, job.inputs["rollouts"])):
            responses = [
                Response(
                    prompt=json.loads(prompts[rollout["prompt_id"]]["prompt_json"]),
                    is_chat=prompts[rollout["prompt_id"]]["is_chat"],
                    completion=rollout["completion"],
                    completion_ids=rollout["completion_token_ids"],
                    extra=absent | extras[rollout["prompt_id"]],
                )
                for rollout in rollouts
            ]
            outcomes = scorer.score(responses, job.advance)
            VALUES.write(
                job.folder, [_value_row(*both) for both in zip(rollouts, outcomes, strict=True)], shard
            )
            failures += [outcome for outcome in outcomes if isinstance(outcome, Failed)]
            needed += [
                outcome
                for rollout, outcome in zip(rollouts, outcomes, strict=True)
                if not overriding_rule(rollout, self.config)
            ]

        job.count(read=total, kept=total - len(failures), dropped=(failure.reason for failure in failures))
        self._check_failures(job, title, needed)

    def _check_failures(self, job: Job, title: str, outcomes: list[Outcome]) -> None:
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failed)]
        if not failures:
            return
        count = f"{len(failures)} of {len(outcomes)} responses"
        what = f"{title} gave no score for {count} (the first: {failures[0]})"
        limit = self.config.max_failed_share
        # Nothing is committed, so that the next run tries again after an outage.
        if len(failures) / len(outcomes) > limit:
            raise StageError(f"{what}, which is above score.max_failed_share = {limit}.")
        job.warn(job.step.name, what)

    def _combine(self, job: Job) -> None:
        self._check_unfinished(job)
        held_out = job.step.held_out
        titles = [scorer.title for scorer in self.config.running(held_out)]
        values = {title: index_by("sample_id", job.read(f"values/{title}", VALUES)) for title in titles}
        rewards: list[float] = []
        dropped: list[str] = []
        for shard, rollouts in enumerate(ROLLOUTS.shards(self.run.store, job.inputs["rollouts"])):
            rows = [
                reward_row(
                    rollout,
                    {title: values[title][rollout["sample_id"]] for title in titles},
                    self.config,
                    held_out,
                )
                for rollout in rollouts
            ]
            scores_table(titles, implicit=self.config.implicit is not None and not held_out).write(
                job.folder, rows, shard
            )
            rewards += [row["reward"] for row in rows if row["reward"] is not None]
            dropped += [row["reason"] for row in rows if row["reward"] is None]
        job.count(read=job.inputs["rollouts"].rows.kept, kept=len(rewards), dropped=dropped)
        job.summary = {"reward_mean": fmean(rewards) if rewards else None}

    def _check_unfinished(self, job: Job) -> None:
        if job.step.held_out or self.run.config.generate is None:
            return
        rollouts = job.inputs["rollouts"]
        share = rollouts.summary["unfinished_share"]
        what = f"{share:.0%} of the responses were cut off at generate.max_new_tokens"
        if share > self.config.max_unfinished_share:
            raise StageError(
                f"{what} = {rollouts.settings['max_new_tokens']}, which is above "
                f"score.max_unfinished_share = {self.config.max_unfinished_share}. Raise one of them."
            )
        if share > _MANY_UNFINISHED and self.config.unfinished == "keep":
            job.warn("unfinished", f"{what} and are scored as they stand; see score.unfinished")


def _value_row(rollout: Row, outcome: Outcome) -> Row:
    if isinstance(outcome, Failed):
        return {"sample_id": rollout["sample_id"], "value": None, "error": str(outcome)}
    return {"sample_id": rollout["sample_id"], "value": outcome, "error": None}
