"""Everything that a config asks for, as steps with their settings and inputs, in running order."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel

from stages.core.config import RewardModelConfig, ScorerConfig, Section
from stages.core.run import Run

STAGES = ("prepare", "generate", "score", "build", "train", "evaluate")

Kind = Literal["prepare", "generate", "scorer", "score", "build", "reference", "train", "evaluate"]


class Need(BaseModel):
    step: str
    part: str = ""  # only the files under this prefix matter
    lineage: bool = False  # the input's own key matters too


class Step(BaseModel):
    kind: Kind
    name: str
    shelf: str  # the store's folder for this step's artifacts
    iteration: int | None = None  # set on the steps of the training loop
    policy: int | None = None  # set on the steps that evaluate a policy
    held_out: bool = False
    needs: dict[str, Need] = {}
    settings: dict[str, Any] = {}  # in full, for the manifest
    keyed: dict[str, Any] = {}  # those that go into the key

    @property
    def stage(self) -> str:
        return {"scorer": "score", "reference": "train"}.get(self.kind, self.kind)


def list_steps(run: Run) -> list[Step]:
    config = run.config
    steps = [_prepare(run, held_out=False)]
    if config.data.eval:
        steps.append(_prepare(run, held_out=True))
    steps += _evaluation(run, 0)
    for iteration in range(config.iterations):
        steps += _sampling(run, iteration, held_out=False)
        if config.build:
            steps.append(_build(run, iteration))
        if config.train:
            steps += _training(run, iteration)
            steps += _evaluation(run, iteration + 1)
    return steps


def _settings(section: Section | None, omit: tuple[str, ...] = (), **more: Any) -> dict[str, Any]:
    """A step's `settings` and `keyed`.

    Defaults and None stay out of the key, so a release that adds a setting leaves old keys as they are.
    """
    settings, keyed = {}, {}
    if section is not None:
        settings = section.model_dump(exclude=set(omit))
        keyed = section.model_dump(exclude={*omit, *section.UNKEYED}, exclude_defaults=True)
    given = {name: value for name, value in more.items() if value is not None}
    return {"settings": settings | more, "keyed": keyed | given}


def _template(run: Run, setting: str) -> str:
    return setting if setting in ("auto", "none") else run.pins[setting].digest


def _policy(version: int, role: str = "policy") -> dict[str, Need]:
    return {role: Need(step=f"train/{version - 1}", part="policy/")} if version else {}


def _prepare(run: Run, held_out: bool) -> Step:
    data = run.config.data
    name, source = ("prepare/eval", str(data.eval)) if held_out else ("prepare/train", data.train)
    settings = _settings(
        data,
        omit=("train", "eval", "chat_template", *(["prompts_per_iteration"] if held_out else [])),
        source=run.pins[source].digest,
        source_format=source.rpartition(".")[2].lower(),
        model=run.policy_digest(None),
        chat_template=_template(run, data.chat_template),
        max_new_tokens=run.config.generate.max_new_tokens,
    )
    return Step(kind="prepare", name=name, shelf=name, held_out=held_out, **settings)


def _sampling(run: Run, index: int, held_out: bool) -> Iterator[Step]:
    """Generate and score: for iteration `index`, or for policy `index` on the held-out prompts."""
    config = run.config
    if held_out:
        prefix, version = "eval-", index
        place: dict[str, Any] = {"policy": index, "held_out": True}
    else:
        prefix, version = "", max(0, index - config.staleness) if config.train else 0
        place = {"iteration": index}
    prompts = {"prompts": Need(step="prepare/eval" if held_out else "prepare/train")}
    name = f"{prefix}generate/{index}"
    settings = _settings(
        config.sampling_for(held_out), seed=config.seed, model=run.policy_digest(None), policy_version=version
    )
    yield Step(kind="generate", name=name, shelf=name, needs=prompts | _policy(version), **place, **settings)
    if config.score is None:
        return

    # One artifact per scorer, so that a new weight or another scorer's edit reruns no model.
    rollouts = {"rollouts": Need(step=name)}
    shelf = f"{prefix}scorer/{index}"
    values = {}
    for scorer in config.score.scorers:
        name = f"{shelf}/{scorer.title}"
        values[f"values/{scorer.title}"] = Need(step=name)
        settings = _scorer_settings(run, scorer)
        yield Step(kind="scorer", name=name, shelf=shelf, needs=prompts | rollouts, **place, **settings)
    name = f"{prefix}score/{index}"
    weights = [[scorer.title, scorer.weight] for scorer in config.score.scorers]
    settings = _settings(config.score, omit=("scorers",), weights=weights)
    yield Step(kind="score", name=name, shelf=name, needs=rollouts | values, **place, **settings)


def _scorer_settings(run: Run, scorer: ScorerConfig) -> dict[str, Any]:
    if isinstance(scorer, RewardModelConfig):
        content = {
            "model": run.pins[scorer.model].digest,
            "chat_template": _template(run, scorer.chat_template),
        }
    else:
        content = {"function": scorer.function_name, "source": run.pins[scorer.file].digest}
    return _settings(scorer, omit=("name", "weight"), **content)


def _keeps_history(run: Run) -> bool:
    return run.config.build is not None and run.config.build.history == "all"


def _build(run: Run, iteration: int) -> Step:
    config = run.config
    needs = {"rollouts": Need(step=f"generate/{iteration}"), "scores": Need(step=f"score/{iteration}")}
    if iteration and _keeps_history(run):
        needs["earlier_pairs"] = Need(step=f"build/{iteration - 1}", part="pairs")
    settings = _settings(config.build, seed=config.seed, max_length=config.train and config.train.max_length)
    name = f"build/{iteration}"
    return Step(kind="build", name=name, shelf=name, iteration=iteration, needs=needs, **settings)


def _training(run: Run, iteration: int) -> Iterator[Step]:
    config, train = run.config, run.config.train
    assert train is not None
    shared: dict[str, Any] = {"model": run.policy_digest(None), "temperature": config.generate.temperature}
    reference = iteration if train.reference == "previous" else 0
    needs = {"pairs": Need(step=f"build/{iteration}", part="pairs")}
    if iteration:
        # Two optimizer states can export the same policy, so the whole artifact and its key count.
        needs["previous"] = Need(step=f"train/{iteration - 1}", lineage=True)
    for origin in range(iteration + 1) if _keeps_history(run) else [iteration]:
        name = f"reference/{origin}/policy-{reference}"
        rollouts = Need(step=f"generate/{origin}")
        needs |= {f"rollouts/{origin}": rollouts, f"reference/{origin}": Need(step=name)}
        if origin == iteration or reference:  # a fixed reference has scored the earlier samples already
            pairs = Need(step=f"build/{origin}", part="pairs")
            yield Step(
                kind="reference",
                name=name,
                shelf=f"reference/{origin}",
                iteration=iteration,
                needs={"rollouts": rollouts, "pairs": pairs} | _policy(reference),
                **_settings(None, origin=origin, dtype=train.dtype, **shared),
            )
    settings = _settings(
        train,
        seed=config.seed,
        # These are saved with the policy.
        chat_template=_template(run, config.data.chat_template),
        stop=config.generate.stop,
        stop_token_ids=config.generate.stop_token_ids,
        **shared,
    )
    name = f"train/{iteration}"
    yield Step(kind="train", name=name, shelf=name, iteration=iteration, needs=needs, **settings)


def _evaluation(run: Run, policy: int) -> Iterator[Step]:
    config = run.config
    if not config.data.eval:
        return
    yield from _sampling(run, policy, held_out=True)
    if config.score:
        needs = {
            "rollouts": Need(step=f"eval-generate/{policy}"),
            "scores": Need(step=f"eval-score/{policy}"),
        }
        if policy:
            needs["first_rollouts"] = Need(step="eval-generate/0")
            needs["first_scores"] = Need(step="eval-score/0")
        name = f"evaluate/{policy}"
        settings = _settings(None, seed=config.seed)
        yield Step(
            kind="evaluate", name=name, shelf=name, policy=policy, held_out=True, needs=needs, **settings
        )
