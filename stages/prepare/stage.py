"""The prepare stage: read a data file, and tokenise each prompt once for the whole run."""

import json
from collections import Counter
from typing import Any

from jinja2 import TemplateError

from stages.core.errors import InputError
from stages.core.hashing import digest_json
from stages.core.job import Job, Stage
from stages.core.prompt_order import PACE_FILE, Pace, read_pace
from stages.core.run import Run
from stages.core.tables import DROPPED, PROMPTS, Row
from stages.models.description import context_length, load_model_config
from stages.models.tokenizer import (
    Messages,
    as_messages,
    encode_chat,
    encode_opening,
    load_policy_tokenizer,
    opening_tokens,
    uses_template,
    vocabulary_digest,
)
from stages.prepare.prompts import split_record
from stages.prepare.records import Record, read_records

_SHARD_ROWS = 50_000


class PrepareStage(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.tokenizer: Any = load_policy_tokenizer(run)
        self.is_chat = uses_template(self.tokenizer, run.config.data.chat_template)
        self.opening = opening_tokens(self.tokenizer)

    def perform(self, job: Job) -> None:
        data = self.run.config.data
        source = str(data.eval) if job.step.held_out else data.train
        records = read_records(source, self.run.read_source(source))
        limit, limit_origin = self._length_limit()
        kept: list[Row] = []
        dropped: list[Row] = []
        seen: Counter[str] = Counter()
        for number, record in enumerate(records, 1):
            job.progress(number, len(records))
            row = self._row(record, seen)
            length = len(row["prompt_token_ids"])
            if length and (limit is None or length <= limit):
                kept.append(row)
            else:
                place = record.place.removeprefix(f"{source}, ")
                dropped.append({"id": place, "reason": "prompt_too_long" if length else "empty_prompt"})

        job.count(read=len(records), kept=len(kept), dropped=(row["reason"] for row in dropped))
        if dropped:
            reasons = f"{job.rows.describe_drops()}; the first is {dropped[0]['id']}"
            if "prompt_too_long" in job.rows.dropped:
                reasons += f"; {limit_origin} allows {limit} tokens"
            if not kept:
                raise InputError(f"{source}: no prompt is left ({reasons}).")
            job.warn(job.step.name, f"{source}: dropped {len(dropped)} of {len(records)} rows ({reasons})")

        job.summary = {"tokenizer": vocabulary_digest(self.tokenizer), "is_chat": self.is_chat}
        for shard, start in enumerate(range(0, len(kept), _SHARD_ROWS)):
            rows = kept[start : start + _SHARD_ROWS]
            PROMPTS.write(job.folder, rows, shard, tokenizer=job.summary["tokenizer"])
        DROPPED.write(job.folder, dropped)
        if not job.step.held_out:
            pace = self._pace(job, len(kept))
            (job.folder / PACE_FILE).write_text(pace.model_dump_json())
            form = "through the chat template" if self.is_chat else "as plain text"
            job.note("prompts", f"{pace.prompts / pace.iterations:.6g} prompts an iteration, {form}")

    def _row(self, record: Record, seen: Counter[str]) -> Row:
        prompt, extra = split_record(record)
        content = digest_json(prompt)[:16]
        seen[content] += 1
        is_empty = not (prompt.strip() if isinstance(prompt, str) else prompt)
        return {
            # From the content, so that adding or moving rows changes no other prompt's seeds.
            "prompt_id": content if seen[content] == 1 else f"{content}.{seen[content]}",
            "prompt_json": json.dumps(prompt),
            "prompt_token_ids": [] if is_empty else self._encode(prompt, record.place),
            "is_chat": self.is_chat,
            "extra_json": json.dumps(extra, default=str),
        }

    def _encode(self, prompt: str | Messages, place: str) -> list[int]:
        if self.is_chat:
            try:
                return encode_chat(self.tokenizer, as_messages(prompt), ask_for_reply=True)
            except TemplateError as error:
                raise InputError(f"{place}: the chat template failed: {error}") from None
        if not isinstance(prompt, str):
            raise InputError(
                f"{place}: a list of messages needs a chat template, and data.chat_template is none "
                "or the model has none. Set data.chat_template to a Jinja file."
            )
        return encode_opening(self.tokenizer, prompt, self.opening)

    def _length_limit(self) -> tuple[int | None, str]:
        config = self.run.config
        folder = self.run.model_folder(config.model, weights=False)
        context = context_length(load_model_config(folder, config.trust_remote_code))
        asked, new_tokens = config.data.max_prompt_tokens, config.generate.max_new_tokens
        if context and new_tokens >= context:
            raise InputError(f"generate.max_new_tokens: {new_tokens} fills the model's context of {context}.")
        if context and (asked is None or asked > context - new_tokens):
            return context - new_tokens, "the model's context less generate.max_new_tokens"
        return asked, "data.max_prompt_tokens"

    def _pace(self, job: Job, available: int) -> Pace:
        config = self.run.config
        if wanted := config.data.prompts_per_iteration:
            if wanted > available:
                job.warn("pace", f"data.prompts_per_iteration is {wanted}, but there are only {available}")
            return Pace(prompts=min(wanted, available), iterations=1)
        # The iteration count is in no key: a run that is extended keeps the pace it began with.
        if earlier := self.run.store.find(job.step.shelf, job.task.key):
            return read_pace(self.run.store, earlier)
        return Pace(prompts=available, iterations=min(config.iterations, available))
