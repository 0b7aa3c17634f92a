"""The trainer's checks of the samples that it is given, and of its own reference."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from stages.core.errors import StageError
from stages.core.job import Job, log
from stages.core.manifest import Manifest
from stages.core.tables import Row
from stages.models.agreement import Gap, gap_limit
from stages.models.lora import adapter_off
from stages.models.packing import Group
from stages.models.sampling import Distribution
from stages.train.examples import Example, responses_of
from stages.train.runner import Runner

_CHECKED_PROMPTS = 8
_PROBE_TOKENS = 48


def check_lag(samples: Iterable[Row], iteration: int, staleness: int) -> None:
    for sample in samples:
        if not iteration - staleness <= sample["policy_version"] <= iteration:
            raise StageError(
                f"Sample {sample['sample_id']} of iteration {iteration} comes from policy "
                f"{sample['policy_version']}, which staleness = {staleness} does not allow."
            )


def check_sampler(job: Job, runner: Runner, examples: Sequence[Example], rollouts: Manifest) -> None:
    """The trainer holds the policy that sampled these, so it must find the same log-probs."""
    examples = examples[:_CHECKED_PROMPTS]
    stored = [response.sampler_logprobs for response in responses_of(examples)]
    distribution = Distribution(**rollouts.summary["sampling"]["distribution"])
    cause = (
        f"The likely cause: {rollouts.summary['engine']} held other weights than this policy's, "
        "or sampled with options that it did not report."
    )
    _compare(job, runner, "sampler", examples, distribution, stored, rollouts.summary["dtype"], cause)


def check_reference(
    job: Job, runner: Runner, examples: Sequence[Example], distribution: Distribution, reference: Manifest
) -> None:
    """The policy has not yet left its reference, so the two must agree and the loss start at ln 2."""
    examples = examples[:_CHECKED_PROMPTS]
    stored = [response.reference_logprobs for response in responses_of(examples)]
    cause = "The likely cause: the model has dropout or other noise that could not be switched off."
    _compare(job, runner, "reference", examples, distribution, stored, reference.summary["dtype"], cause)


def make_probe(runner: Runner, tokens: list[int], has_adapter: bool) -> dict[str, Any]:
    """Log-probs that an engine must repeat to show that it serves the new policy."""
    # One short of the sample, because an engine needs room in the context to answer.
    tokens = tokens[: max(2, len(tokens) - 1)][-_PROBE_TOKENS:]
    groups = [Group(tokens[:1], [tokens[1:]])]
    (logprobs,) = runner.outputs(groups, Distribution())
    probe: dict[str, Any] = {"token_ids": tokens, "logprobs": logprobs.tolist()}
    if has_adapter:
        with adapter_off(runner.model):
            probe["adapter_effect"] = (
                (runner.outputs(groups, Distribution())[0] - logprobs).abs().mean().item()
            )
    return probe


def _compare(
    job: Job,
    runner: Runner,
    other: str,
    examples: Sequence[Example],
    distribution: Distribution,
    stored: Sequence[Sequence[float]],
    stored_dtype: str,
    cause: str,
) -> None:
    own = [
        tokens.tolist() for tokens in runner.outputs([example.group for example in examples], distribution)
    ]
    gap = Gap.between(*([value for response in side for value in response] for side in (own, stored)))
    job.summary[f"{other}_gap"] = asdict(gap)
    log.info("the trainer's log-probs differ from the %s's by %s", other, gap)
    dtypes = [runner.model.precision, stored_dtype]
    if "previous" in job.inputs:  # the sampler got the policy rounded to that step's dtype
        dtypes.append(job.inputs["previous"].summary["dtype"])
    limit = gap_limit(job.run.config.checks, *dtypes)
    if gap.exceeds(limit):
        raise StageError(
            f"The trainer's log-probs differ from the {other}'s by {gap}, "
            f"above checks.max_logprob_gap = {limit}. {cause}"
        )
