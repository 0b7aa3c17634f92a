"""Trying a scorer on the prepared data before there is anything to score, for `check` and a run's start."""

import json
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from stages.core.config.score import ScorerConfig
from stages.core.errors import MERGE_SYSTEM
from stages.core.manifest import Manifest
from stages.core.plan import Plan
from stages.core.run import Run
from stages.core.spool import SpooledDict, SpooledGroups
from stages.core.tables import PROMPTS, ROLLOUTS, Row
from stages.core.working import note_work
from stages.score.rewards import overriding_rule
from stages.score.routing import data_warning, is_routed, response_to
from stages.score.scorer import Failed, Outcome, Response, Scorer, Tokenised

STAND_INS = (
    "This text stands in for a response.\n\nThe answer is 42.",
    "Yes.",
    "<think>Two and five make seven.</think>\n<answer>\\boxed{7}</answer>",
    "I am not sure, and it would take a good many more words than these to say why that is",
)
_SHORTEST = "a"  # so that a prompt is too long with it only if it is with any response
_TRIED = 8
_WHAT_FAILS = {
    "template_failed": "its chat template fails",
    "bad_gold": "the gold answer does not parse",
    "too_long": "the text is too long",
    "empty_text": "the text is empty",
}


@dataclass
class Verdict:
    problems: list[str] = field(default_factory=list)  # each would stop the run
    warnings: list[str] = field(default_factory=list)


def scorers_with_data(plan: Plan) -> list[tuple[ScorerConfig, str]]:
    """Each scorer, with each prepare step whose rows it scores."""
    score, steps = plan.run.config.score, plan.steps.values()
    used = {(step.name.rpartition("/")[2], step.held_out) for step in steps if step.kind == "scorer"}
    return [
        (scorer, "prepare/eval" if held_out else "prepare/train")
        for scorer in (score.scorers if score else ())
        for held_out in (False, True)
        if (scorer.title, held_out) in used
    ]


def stand_in(prompt: Row, text: str) -> Row:
    """A rollout. Its ids are borrowed from the prompt, since a reward function's worker has no tokenizer."""
    ids = prompt["prompt_token_ids"][-len(text.split()) :]
    return {"completion": text, "completion_token_ids": ids}


class Rehearsal:
    """Stored responses are used where the run scores those, and otherwise stand-ins."""

    def __init__(self, run: Run, config: ScorerConfig, scorer: Scorer, prepared: Manifest) -> None:
        assert run.config.score is not None
        self.run, self.config, self.scorer, self.prepared = run, config, scorer, prepared
        self.rules, self.is_real = run.config.score, run.config.generate is None
        self.where = "data.eval" if prepared.name == "prepare/eval" else "data.train"
        self.count = 0
        self.lengths = array("l")  # in its own tokens
        self.failures: Counter[str] = Counter()
        self.sample: list[Response] = []  # from all over the data, and none that is known to fail
        self.outcomes: list[Outcome] = []  # of the sample
        self._first: dict[str, tuple[Response, Failed]] = {}
        self._warnings: dict[str, None] = {}

    def look_over(self, most: int | None = None) -> None:
        """Render every prompt that goes to the scorer, or about `most` of them."""
        store = self.run.store
        routed, absent = self._routed()
        if self.config.kind in ("python", "judge"):  # which take any text
            most = _TRIED
        chosen = routed[:: math.ceil(len(routed) / most) or 1] if most else routed
        sampled, wanted = set(chosen[:: math.ceil(len(chosen) / _TRIED) or 1]), ("prompt_id", set(chosen))
        stored = ROLLOUTS.stream(store, self.prepared, where=wanted) if self.is_real else ()
        rollouts = SpooledGroups("prompt_id", stored)
        for prompt in PROMPTS.stream(store, self.prepared, where=wanted):
            own = rollouts[prompt["prompt_id"]] if self.is_real else [stand_in(prompt, _SHORTEST)]
            usable = [row for row in own if self._look_at(response_to(prompt, absent, row), row)]
            if usable and (prompt["prompt_id"] in sampled or not self.sample):
                turn = len(self.sample)
                rollout = usable[turn % len(usable)]
                if not self.is_real:
                    rollout = stand_in(prompt, STAND_INS[turn % len(STAND_INS)])
                self.sample.append(response_to(prompt, absent, rollout))
            note_work()

    def try_out(self) -> None:
        """Only a scorer that needs no weights and no server. A stand-in is never the right answer."""
        if self.sample and (self.config.kind == "python" or (self.config.kind == "math" and self.is_real)):
            self.outcomes = self.scorer.score(self.sample, lambda count: None)

    def verdict(self) -> Verdict:
        verdict, limit = Verdict(warnings=list(self._warnings)), self.rules.max_failed_share
        stops = self.failures.total() > limit * self.count
        for line in self._failure_lines():
            if stops:
                verdict.problems.append(f"{line}. That is above score.max_failed_share = {limit}.")
            else:
                verdict.warnings.append(f"{line}. Those get no score.")
        verdict.warnings += self._room_warnings()
        failed = [outcome for outcome in self.outcomes if isinstance(outcome, Failed)]
        if not (self.is_real or any(one.reason != "returned_none" for one in failed)) or not failed:
            return verdict
        worst = max(failed, key=lambda one: (one.is_bug, one.reason != "returned_none"))
        line = (
            f"{self.config.title} gave no score for {len(failed)} of {len(self.outcomes)} "
            f"{'stored' if self.is_real else 'stand-in'} responses to {self.where} ({worst})"
        )
        if len(failed) == len(self.outcomes) and limit < 1 and (self.is_real or worst.is_bug):
            verdict.problems.append(f"{line}.")
        else:
            verdict.warnings.append(f"{line}.")
        return verdict

    def _routed(self) -> tuple[list[str], Row]:
        extras, absent = SpooledDict(), Row()
        for row in PROMPTS.stream(self.run.store, self.prepared, ["prompt_id", "extra_json"]):
            extra = json.loads(row["extra_json"])
            absent |= dict.fromkeys(extra)
            if is_routed(self.config, extra):
                extras[row["prompt_id"]] = extra
        warning = data_warning(self.config, self.scorer, extras, absent)
        if warning and not extras:  # any other is about rows that `view` fails, which are counted below
            self._warnings[f"{self.config.title}, on {self.where}: {warning}"] = None
        return list(extras), absent

    def _look_at(self, response: Response, rollout: Row) -> bool:
        if self.is_real and overriding_rule(rollout, self.rules):  # its score is not used
            return False
        self.count += 1
        if warning := self.scorer.check_prompt(response.prompt):
            self._warnings[f"{self.config.title}: {warning}"] = None
        view = self.scorer.view(response)
        if isinstance(view, Failed):
            self.failures[view.reason] += 1
            self._first.setdefault(view.reason, (response, view))
        elif isinstance(view, Tokenised):
            self.lengths.append(len(view.token_ids))
        return not isinstance(view, Failed)

    def _failure_lines(self) -> Iterator[str]:
        for reason, count in self.failures.items():
            response, failed = self._first[reason]
            turns = response.prompt
            text = turns if isinstance(turns, str) else turns[-1]["content"]
            has_system = not isinstance(turns, str) and any(turn["role"] == "system" for turn in turns)
            advice = f"; {MERGE_SYSTEM}" if reason == "template_failed" and has_system else ""
            yield (
                f"{self.config.title}: {_WHAT_FAILS.get(reason, reason)} for {count} of {self.count} "
                f"{'responses' if self.is_real else 'prompts'} in {self.where} "
                f"(the first, at the prompt {text[:50]!r}: {failed.detail or reason}{advice})"
            )

    def _room_warnings(self) -> list[str]:
        """Only a guide: the scorer may cut a response into more tokens than the policy does."""
        new = 0 if self.is_real else self.run.config.sampling.max_new_tokens
        if not (tight := sum(length - 1 + new > self.scorer.max_tokens for length in self.lengths)):
            return []
        return [
            f"{self.config.title} reads {self.scorer.max_tokens:.0f} tokens, so for {tight} of {self.count} "
            f"prompts in {self.where} a response of generate.max_new_tokens = {new} may get no score."
        ]
