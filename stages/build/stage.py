"""The build stage: join rollouts with their rewards, and make pairs."""

from stages.build.pairing import Candidate, pair_up
from stages.core.job import Job, Stage
from stages.core.tables import DROPPED, PAIRS, ROLLOUTS, SCORES, Row, group_by, index_by


class BuildStage(Stage):
    def perform(self, job: Job) -> None:
        rollouts = index_by("sample_id", job.read("rollouts", ROLLOUTS))
        scores = index_by("sample_id", job.read("scores", SCORES))
        pairs: list[Row] = []
        dropped: dict[str, str] = {}
        for group in group_by("prompt_id", rollouts.values()).values():
            pairs += self._pairs(job, group, scores, dropped)

        used = {pair[side] for pair in pairs for side in ("chosen_id", "rejected_id")}
        job.count(read=len(rollouts), kept=len(used), dropped=dropped.values())
        if outranked := job.rows.dropped.get("penalty_outranks"):
            job.warn(
                "penalty",
                f"{outranked} responses made no pair because a fixed score beat the real ones; "
                "lower score.unfinished or score.too_short",
            )
        earlier = job.read("earlier_pairs", PAIRS) if "earlier_pairs" in job.inputs else []
        job.summary = {"pairs": len(earlier) + len(pairs), "new_pairs": len(pairs)}
        PAIRS.write(job.folder, earlier + pairs)
        DROPPED.write(
            job.folder, [{"id": name, "reason": reason} for name, reason in sorted(dropped.items())]
        )

    def _pairs(
        self, job: Job, group: list[Row], scores: dict[str, Row], dropped: dict[str, str]
    ) -> list[Row]:
        config = self.run.config
        assert config.build is not None
        max_length = config.train.max_length if config.train else None
        candidates = []
        for rollout in group:
            name, length = rollout["sample_id"], len(rollout["completion_token_ids"])
            reward, reason = scores[name]["reward"], scores[name]["reason"]
            if reward is None:
                dropped[name] = reason
            elif max_length and len(rollout["prompt_token_ids"]) + length > max_length:
                dropped[name] = "over_max_length"  # never clipped: the cut part may be what was scored
            else:
                score = reward if reason else reward - config.build.length_penalty * length
                candidates.append(Candidate(name, rollout["completion"], score, is_penalised=bool(reason)))
        pairs, unpaired = pair_up(candidates, config.build, config.seed)
        dropped |= unpaired
        return [
            {
                "iteration": job.step.iteration,
                "prompt_id": group[0]["prompt_id"],
                "chosen_id": chosen.sample_id,
                "rejected_id": rejected.sample_id,
                "margin": chosen.score - rejected.score,
            }
            for chosen, rejected in pairs
        ]
