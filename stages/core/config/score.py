"""The `score` section and its scorers."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from stages.core.config.fields import (
    Bits,
    ChatTemplate,
    Dtype,
    Endpoint,
    Function,
    ModelName,
    ModelStageSection,
    PathOrUrl,
    ResponseRule,
    ScorerName,
    Section,
    Share,
    Text,
    listed,
)


class ScorerSection(Section):
    name: ScorerName | None = None
    weight: float = 1.0
    eval_only: bool = False
    when: dict[str, Annotated[list[str | int | float | bool], BeforeValidator(listed)]] = {}


class RewardModelConfig(ScorerSection):
    UNKEYED = frozenset({"batch_size"})

    kind: Literal["reward_model"]
    model: ModelName
    label: str | None = None
    chat_template: ChatTemplate = "auto"
    include_prompt: bool = True
    dtype: Dtype = "auto"
    load_in_bits: Bits | None = None
    batch_size: PositiveInt = 32

    @property
    def title(self) -> str:
        return self.name or self.model.rstrip("/").rpartition("/")[2]


class PythonScorerConfig(ScorerSection):
    UNKEYED = frozenset({"import_root", "retries"})

    kind: Literal["python"]
    function: Function
    import_root: PathOrUrl = Field(".", validate_default=True)
    retries: NonNegativeInt = 2

    @property
    def file(self) -> str:
        return self.function.rpartition(":")[0]

    @property
    def function_name(self) -> str:
        return self.function.rpartition(":")[2]

    @property
    def title(self) -> str:
        return self.name or self.function_name


class ImplicitScorerConfig(ScorerSection):
    kind: Literal["implicit"]
    reference: ModelName
    dtype: Dtype = "auto"

    @property
    def title(self) -> str:
        return self.name or "implicit"


class PrmScorerConfig(ScorerSection):
    kind: Literal["prm"]
    model: ModelName
    preset: Literal["versaprm", "math_shepherd", "qwen_math"] | None = None
    separator: Text | None = None
    reduce: Literal["min", "last", "mean", "product", "max"] = "min"
    dtype: Dtype = "auto"
    load_in_bits: Bits | None = None

    @property
    def title(self) -> str:
        return self.name or self.model.rstrip("/").rpartition("/")[2]


class MathScorerConfig(ScorerSection):
    UNKEYED = frozenset({"processes"})

    kind: Literal["math"]
    column: Text = "answer"
    require_marker: bool = True
    timeout: PositiveFloat = 5.0
    processes: PositiveInt = 2

    @property
    def title(self) -> str:
        return self.name or "math"


class JudgeConfig(ScorerSection, Endpoint):
    UNKEYED = Endpoint.UNKEYED

    kind: Literal["judge"]
    rubric: Text
    columns: Annotated[list[Text], BeforeValidator(listed)] = []
    min_score: float = 0.0
    max_score: float = 10.0
    max_tokens: PositiveInt = 512

    @property
    def title(self) -> str:
        return self.name or "judge"

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.min_score >= self.max_score:
            raise ValueError("min_score must be below max_score")
        if {"prompt", "response"} & set(self.columns):
            raise ValueError("columns: the judge is shown `prompt` and `response` already")
        return self


ScorerConfig = (
    RewardModelConfig
    | PythonScorerConfig
    | ImplicitScorerConfig
    | PrmScorerConfig
    | MathScorerConfig
    | JudgeConfig
)

MODEL_SCORERS = ("reward_model", "prm", "implicit")


class ScoreConfig(ModelStageSection):
    UNKEYED = ModelStageSection.UNKEYED | {"max_failed_share", "workers"}

    scorers: Annotated[list[Annotated[ScorerConfig, Field(discriminator="kind")]], Field(min_length=1)]
    unfinished: ResponseRule = "keep"
    max_unfinished_share: Share = 1.0
    min_tokens: NonNegativeInt = 0
    too_short: ResponseRule = "drop"
    max_failed_share: Share = 0.5
    workers: PositiveInt = 1

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        titles = [scorer.title for scorer in self.scorers]
        for title in titles:
            if titles.count(title) > 1:
                raise ValueError(f"two scorers are called {title!r}; give each its own `name`")
        if self.too_short != "drop" and not self.min_tokens:
            raise ValueError("too_short does nothing until score.min_tokens says what is too short")
        if all(scorer.eval_only for scorer in self.scorers):
            raise ValueError("every scorer is eval_only, so training samples would have no reward")
        implicit = [scorer for scorer in self.scorers if scorer.kind == "implicit"]
        if len(implicit) > 1 or any(scorer.eval_only or scorer.when for scorer in implicit):
            raise ValueError("there can be one implicit scorer, and it takes neither eval_only nor when")
        roots: dict[str, str] = {}
        for scorer in self.python_scorers:
            if roots.setdefault(scorer.file, scorer.import_root) != scorer.import_root:
                raise ValueError(f"the scorers in {scorer.file} must have the same import_root")
        return self

    @property
    def python_scorers(self) -> list[PythonScorerConfig]:
        return [scorer for scorer in self.scorers if isinstance(scorer, PythonScorerConfig)]

    @property
    def implicit(self) -> ImplicitScorerConfig | None:
        return next((scorer for scorer in self.scorers if isinstance(scorer, ImplicitScorerConfig)), None)

    def running(self, held_out: bool) -> list[ScorerConfig]:
        """A policy's opinion of its own samples is no measure of it, so it stays off the held-out ones."""
        if held_out:
            return [scorer for scorer in self.scorers if scorer.kind != "implicit"]
        return [scorer for scorer in self.scorers if not scorer.eval_only]

    def rewarding(self, held_out: bool) -> list[ScorerConfig]:
        """Those whose weighted sum is the reward. The eval_only ones count only where no other runs."""
        running = self.running(held_out)
        return [scorer for scorer in running if not scorer.eval_only] or running
