"""One iteration's share of the stored responses, in the tables that sampling and building would make."""

import json

from stages.core.config import Config
from stages.core.job import Job
from stages.core.prompt_order import prompts_of_iteration
from stages.core.tables import IMPORTED, IMPORTED_STEPS, PAIRS, PROMPTS, Row, Table, built_table, group_by

_SHARD_PROMPTS = 256


def stored_table(config: Config) -> Table:
    return IMPORTED_STEPS if config.shape == "steps" else IMPORTED


def write_slice(job: Job) -> None:
    run, step, prepared = job.run, job.step, job.inputs["prompts"]
    if step.iteration is None:
        prompts = job.read("prompts", PROMPTS)
    else:
        prompts = prompts_of_iteration(run.store, prepared, run.config.seed, step.iteration)
    stored = group_by("prompt_id", job.read("prompts", IMPORTED))
    when = "eval" if step.held_out else step.iteration
    groups = [
        [row | {"sample_id": f"{when}-{row['sample_id']}"} for row in stored[prompt["prompt_id"]]]
        for prompt in prompts
    ]
    job.summary = {name: prepared.summary[name] for name in ("tokenizer", "max_tokens")}
    for shard, start in enumerate(range(0, len(groups), _SHARD_PROMPTS)):
        rows = [row for group in groups[start : start + _SHARD_PROMPTS] for row in group]
        stored_table(run.config).write(job.folder, rows, shard, tokenizer=job.summary["tokenizer"])

    responses = [row for group in groups for row in group]
    job.count(read=len(responses), kept=len(responses))
    place = {"iteration": step.iteration or 0}
    if run.config.shape == "pairs":
        PAIRS.write(
            job.folder, [place | _pair(prompt, *group) for prompt, group in zip(prompts, groups, strict=True)]
        )
    elif run.config.shape != "completions":
        built_table(run.config.material).write(job.folder, [place | row for row in responses])


def _pair(prompt: Row, chosen: Row, rejected: Row) -> Row:
    return {
        "prompt_id": prompt["prompt_id"],
        "chosen_id": chosen["sample_id"],
        "rejected_id": rejected["sample_id"],
        "consistency": json.loads(prompt["extra_json"]).get("consistency"),
    }
