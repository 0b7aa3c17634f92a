"""The prepare stage: read a data file, and tokenise each row once for the whole run."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from jinja2 import TemplateError

from stages.core.errors import InputError
from stages.core.hashing import derive_seed, digest_json
from stages.core.job import Job, Stage
from stages.core.prompt_order import PACE_FILE, Pace, earlier_pace
from stages.core.run import Run
from stages.core.tables import DROPPED, PROMPTS, Row
from stages.core.working import note_work
from stages.models.description import context_length, load_model_config
from stages.models.encoding import Encoder
from stages.models.tokenizer import as_messages, vocabulary_digest
from stages.prepare.pinned import open_pinned
from stages.prepare.records import Record, stream_records
from stages.prepare.remembering import RememberingTokenizer
from stages.prepare.shapes import Parsed, Unusable, parse
from stages.prepare.slices import stored_table, write_slice
from stages.prepare.step_labels import parse_steps

_ROWS_OF = {
    "prompts": "prompts",
    "completions": "prompts with stored completions",
    "pairs": "pairs",
    "demonstrations": "demonstrations",
    "steps": "rows of labelled steps",
}


class PrepareStage(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        config = run.config
        self.encoder = Encoder(run)
        self.encoder.tokenizer = RememberingTokenizer(self.encoder.tokenizer)
        folder = run.model_folder(config.model, weights=False)
        self.context = context_length(load_model_config(folder, config.trust_remote_code))
        limits = (self.context, config.train.max_length if config.train else None)
        self.max_tokens = min(filter(None, limits), default=None)  # of a prompt with a stored response

    def perform(self, job: Job) -> None:
        if job.step.kind == "slice":
            write_slice(job)
            return
        source = self.run.config.data.source(job.step.held_out)
        vocabulary = vocabulary_digest(self.encoder.tokenizer)
        prompts = job.writer(PROMPTS, tokenizer=vocabulary)
        responses = job.writer(stored_table(self.run.config), tokenizer=vocabulary)
        dropped = job.writer(DROPPED)
        reasons: Counter[str] = Counter()
        seen: Counter[str] = Counter()
        first_dropped = ""
        for record in self._records(job, source):
            parsed = None
            try:
                parsed = self._parse(record, job.step.held_out)
                if self._belongs(parsed, job.step.held_out):
                    prompt, own = self._rows(parsed, record, seen)
                    prompts.extend([prompt])
                    responses.extend(own)
            except Unusable as why:
                if self._belongs(parsed, job.step.held_out):
                    place = record.place.removeprefix(f"{source}, ")
                    dropped.extend([{"id": place, "reason": str(why)}])
                    reasons[str(why)] += 1
                    first_dropped = first_dropped or place
            except TemplateError as error:
                raise InputError(f"{record.place}: the chat template failed: {error}") from None

        job.count(read=prompts.count + dropped.count, kept=prompts.count, dropped=reasons.elements())
        self._report_drops(job, source, first_dropped)
        job.summary = {"tokenizer": vocabulary, "is_chat": self.encoder.is_chat}
        prompts.close()
        dropped.close()
        if responses.count:
            job.summary["max_tokens"] = self.context  # not the setting, which would be in no digest
            responses.close()
        if not job.step.held_out:
            pace = self._pace(job, prompts.count)
            (job.folder / PACE_FILE).write_text(pace.model_dump_json())
            job.summary["pace"] = pace.model_dump()
            what = _ROWS_OF[self.run.config.shape]
            form = ", through the chat template" if self.encoder.is_chat else ", as plain text"
            form *= self.run.config.shape != "steps"  # a PRM has a layout of its own
            job.note("prompts", f"{pace.prompts / pace.iterations:.6g} {what} an iteration{form}")

    def _records(self, job: Job, source: str) -> Iterator[Record]:
        with open_pinned(source, self.run.pins[source]) as file:
            total = 0
            for _ in stream_records(source, file):  # finds a broken line before any time goes into tokens
                note_work()
                total += 1
            for number, record in enumerate(stream_records(source, file), 1):
                job.progress(number, total)
                yield record

    def _parse(self, record: Record, held_out: bool) -> Parsed:
        config = self.run.config
        return (
            parse_steps(record, config.data, held_out)
            if config.shape == "steps"
            else parse(record, config.shape)
        )

    def _belongs(self, parsed: Parsed | None, held_out: bool) -> bool:
        """`data.eval_share` splits by a conversation's opening, which every algorithm reads alike."""
        share = self.run.config.data.eval_share
        if share is None or parsed is None:
            return share is None or not held_out
        opening = takewhile(lambda turn: turn["role"] != "assistant", as_messages(parsed.prompt))
        turns = [[turn["role"], turn["content"]] for turn in opening]
        return held_out == (derive_seed("held-out", digest_json(turns)) < share * 2**63)

    def _rows(self, parsed: Parsed, record: Record, seen: Counter[str]) -> tuple[Row, list[Row]]:
        prompt, shape = parsed.prompt, self.run.config.shape
        content = digest_json(prompt)[:16]
        seen[content] += 1
        # From the content, so that adding or moving rows changes no other prompt's seeds.
        prompt_id = content if seen[content] == 1 else f"{content}.{seen[content]}"
        is_empty = not (prompt.strip() if isinstance(prompt, str) else prompt)
        ids = [] if is_empty else self.encoder.prompt(prompt, record.place)
        if not ids:
            raise Unusable("empty_prompt")
        if len(ids) > (self._prompt_limit()[0] or math.inf):
            raise Unusable("prompt_too_long")

        if shape == "demonstrations":
            encoded = list(self.encoder.conversation(parsed.replies, record.place))
        else:
            encoded = [self.encoder.reply(reply, record.place) for reply in parsed.replies]
        # Never clipped. Of stored completions, `build` drops the long ones alone.
        longest = max((len(one.prompt) + len(one.response) for one in encoded), default=0)
        if shape != "completions" and longest > (self.max_tokens or math.inf):
            raise Unusable("over_max_length")
        if shape == "pairs" and encoded[0].response == encoded[1].response:
            raise Unusable("identical_responses")
        row = {
            "prompt_id": prompt_id,
            "prompt_json": json.dumps(prompt),
            "prompt_token_ids": ids,
            "is_chat": self.encoder.is_chat or not isinstance(prompt, str),
            "opens_reasoning": self.encoder.tokenizer.decode(ids[-12:]).rstrip().endswith("<think>"),
            "extra_json": json.dumps(parsed.extra, default=str),
        }
        responses = enumerate([*map(self.encoder.row, encoded), *parsed.solutions])
        return row, [
            {"sample_id": f"{prompt_id}-{index}", "prompt_id": prompt_id, "sample_index": index, **own}
            for index, own in responses
        ]

    def _report_drops(self, job: Job, source: str, first: str) -> None:
        rows = job.rows
        if not rows.read:
            side = "held-out" if job.step.held_out else "training"
            raise InputError(f"data.eval_share: it leaves {source} no {side} row.")
        if not rows.dropped:
            return
        reasons = f"{rows.describe_drops()}; the first is {first}"
        if "prompt_too_long" in rows.dropped:
            limit, origin = self._prompt_limit()
            reasons += f"; {origin} allows {limit} tokens"
        if "over_max_length" in rows.dropped:
            reasons += f"; train.max_length or the model's context allows {self.max_tokens} tokens"
        if not rows.kept:
            raise InputError(f"{source}: no prompt is left ({reasons}).")
        job.warn(job.step.name, f"{source}: dropped {rows.read - rows.kept} of {rows.read} rows ({reasons})")

    def _prompt_limit(self) -> tuple[int | None, str]:
        config, context = self.run.config, self.context
        asked = config.data.max_prompt_tokens
        if config.generate and context:
            new_tokens = config.generate.max_new_tokens
            if new_tokens >= context:
                raise InputError(
                    f"generate.max_new_tokens: {new_tokens} fills the model's context of {context}."
                )
            if asked is None or asked > context - new_tokens:
                return context - new_tokens, "the model's context less generate.max_new_tokens"
        return asked, "data.max_prompt_tokens"

    def _pace(self, job: Job, available: int) -> Pace:
        config = self.run.config
        if wanted := config.data.prompts_per_iteration:
            if wanted > available:
                job.warn("pace", f"data.prompts_per_iteration is {wanted}, but there are only {available}")
            return Pace(prompts=min(wanted, available), iterations=1)
        # The iteration count is in no key: a run that is extended keeps the pace it began with.
        return earlier_pace(self.run.store, job.task) or Pace(
            prompts=available, iterations=min(config.iterations, available)
        )
