"""Every setting, with its default and its limits. docs/configuration.md explains them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)


def _config_folder(info: ValidationInfo) -> Path | None:
    """None for a config read back from a run directory, whose paths are resolved already."""
    return info.context["folder"] if info.context else None


def _resolve_path(value: str, info: ValidationInfo) -> str:
    if not value.strip():
        raise ValueError("must not be empty")
    if re.search(r"://[^/]*:[^/]*@", value):
        raise ValueError("a URL must not hold a password, as the run records it; use the environment")
    folder = _config_folder(info)
    if folder is None or "://" in value:
        return value
    return str(folder / Path(value).expanduser())


def _resolve_model(value: str, info: ValidationInfo) -> str:
    """A folder wins over a hub name, and so does anything that is written like a path."""
    resolved, folder = _resolve_path(value, info), _config_folder(info)
    could_be_on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@\S+)?", value)
    return value if folder and could_be_on_hub and not Path(resolved).exists() else resolved


def _resolve_template(value: str, info: ValidationInfo) -> str:
    return value if value in ("auto", "none") else _resolve_path(value, info)


def _resolve_interpreter(value: str, info: ValidationInfo) -> str:
    return _resolve_path(value, info) if "/" in value else value


def _resolve_function(value: str, info: ValidationInfo) -> str:
    source, _, name = value.rpartition(":")
    if not source.endswith(".py") or not name.isidentifier():
        raise ValueError('must be a Python file and a function in it, as in "rewards.py:brevity"')
    return f"{_resolve_path(source, info)}:{name}"


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _check_rule(value: Any) -> Any:
    if value in ("keep", "drop") or type(value) in (int, float):
        return value
    raise ValueError(f"must be keep, drop or a number, not {value!r}")


def _check_name(value: str) -> str:
    if not value or "/" in value or not value.isprintable():
        raise ValueError("must be printable text without a slash")
    return value


PathOrUrl = Annotated[str, AfterValidator(_resolve_path)]
ModelName = Annotated[str, AfterValidator(_resolve_model)]
ChatTemplate = Annotated[str, AfterValidator(_resolve_template)]
Share = Annotated[float, Field(ge=0, le=1)]
Dtype = Literal["auto", "float32", "bfloat16"]
ResponseRule = Annotated[Literal["keep", "drop"] | float, BeforeValidator(_check_rule)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    # Settings that say where or how fast a stage runs, or when it gives up, and never what it makes.
    UNKEYED: ClassVar[frozenset[str]] = frozenset()


class StageSection(Section):
    UNKEYED = frozenset({"python"})

    python: Annotated[str, AfterValidator(_resolve_interpreter)] | None = None


class DataConfig(Section):
    train: PathOrUrl
    eval: PathOrUrl | None = None
    prompts_per_iteration: PositiveInt | None = None
    chat_template: ChatTemplate = "auto"
    max_prompt_tokens: PositiveInt | None = None


class GenerateConfig(StageSection):
    UNKEYED = StageSection.UNKEYED | {"batch_size", "gpu_memory_utilization"}

    engine: Literal["auto", "vllm", "transformers"] = "auto"
    samples_per_prompt: PositiveInt = 4
    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    min_p: Share = 0.0
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = []
    include_stop_string: bool = False
    stop_token_ids: Annotated[list[NonNegativeInt], BeforeValidator(_listed)] = []
    dtype: Dtype = "auto"
    shard_size: PositiveInt = 256
    batch_size: PositiveInt = 64
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.3


class ScorerSection(Section):
    name: Annotated[str, AfterValidator(_check_name)] | None = None
    weight: float = 1.0


class RewardModelConfig(ScorerSection):
    UNKEYED = frozenset({"batch_size"})

    kind: Literal["reward_model"]
    model: ModelName
    label: str | None = None
    chat_template: ChatTemplate = "auto"
    include_prompt: bool = True
    dtype: Dtype = "auto"
    batch_size: PositiveInt = 32

    @property
    def title(self) -> str:
        return self.name or self.model.rstrip("/").rpartition("/")[2]


class PythonScorerConfig(ScorerSection):
    UNKEYED = frozenset({"import_root", "retries"})

    kind: Literal["python"]
    function: Annotated[str, AfterValidator(_resolve_function)]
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


ScorerConfig = RewardModelConfig | PythonScorerConfig


class ScoreConfig(StageSection):
    UNKEYED = StageSection.UNKEYED | {"max_failed_share"}

    scorers: Annotated[list[Annotated[ScorerConfig, Field(discriminator="kind")]], Field(min_length=1)]
    unfinished: ResponseRule = "keep"
    max_unfinished_share: Share = 1.0
    min_tokens: NonNegativeInt = 0
    too_short: ResponseRule = "drop"
    max_failed_share: Share = 0.5

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        titles = [scorer.title for scorer in self.scorers]
        for title in titles:
            if titles.count(title) > 1:
                raise ValueError(f"two scorers are called {title!r}; give each its own `name`")
        if self.too_short != "drop" and not self.min_tokens:
            raise ValueError("too_short does nothing until score.min_tokens says what is too short")
        roots: dict[str, str] = {}
        for scorer in self.python_scorers:
            if roots.setdefault(scorer.file, scorer.import_root) != scorer.import_root:
                raise ValueError(f"the scorers in {scorer.file} must have the same import_root")
        return self

    @property
    def python_scorers(self) -> list[PythonScorerConfig]:
        return [scorer for scorer in self.scorers if isinstance(scorer, PythonScorerConfig)]


class BuildConfig(StageSection):
    pairing: Literal["best_worst", "best_random", "all_pairs"] = "best_worst"
    min_margin: NonNegativeFloat = 0.0
    length_penalty: float = 0.0
    history: Literal["current", "all"] = "current"


class TrainConfig(StageSection):
    UNKEYED = StageSection.UNKEYED | {
        "processes",
        "zero_stage",
        "gradient_checkpointing",
        "packing",
        "flex_attention",
        "micro_batch_tokens",
        "logit_chunk_tokens",
    }

    algorithm: Literal["dpo"] = "dpo"
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    beta: PositiveFloat = 0.1
    reference: Literal["initial", "previous"] = "initial"
    batch_size: PositiveInt = 8
    epochs: PositiveInt = 1
    max_length: PositiveInt | None = None
    learning_rate: NonNegativeFloat = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    schedule_iterations: PositiveInt = 1
    warmup_steps: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.0
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    adam_epsilon: PositiveFloat = 1e-8
    max_grad_norm: NonNegativeFloat = 1.0
    state: Literal["carry", "reset"] = "carry"
    dtype: Dtype = "auto"
    processes: PositiveInt = 1
    zero_stage: Annotated[int, Field(ge=0, le=3)] | None = None
    gradient_checkpointing: bool = False
    packing: bool = True
    flex_attention: bool = True
    micro_batch_tokens: PositiveInt | None = None
    logit_chunk_tokens: PositiveInt = 512

    @property
    def deepspeed_stage(self) -> int | None:
        """The ZeRO stage in use, or None when training runs without DeepSpeed."""
        return 2 if self.zero_stage is None and self.processes > 1 else self.zero_stage


class EvaluateConfig(Section):
    samples_per_prompt: PositiveInt = 1
    temperature: NonNegativeFloat | None = None


class ChecksConfig(Section):
    max_logprob_gap: PositiveFloat | None = None


class LauncherConfig(Section):
    kind: Literal["local"] = "local"


class Config(Section):
    run_dir: PathOrUrl
    model: ModelName
    trust_remote_code: bool = False
    seed: int = 0
    iterations: PositiveInt = 1
    staleness: NonNegativeInt = 0
    data: DataConfig
    generate: GenerateConfig
    score: ScoreConfig | None = None
    build: BuildConfig | None = None
    train: TrainConfig | None = None
    evaluate: EvaluateConfig = EvaluateConfig()
    checks: ChecksConfig = ChecksConfig()
    launcher: LauncherConfig = LauncherConfig()

    @model_validator(mode="before")
    @classmethod
    def _build_runs_before_train(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("train") is not None and values.get("build") is None:
            return {**values, "build": {}}
        return values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        generate, train = self.generate, self.train
        for key, value in (("generate", generate.temperature), ("evaluate", self.evaluate.temperature)):
            if value and value < 0.01:  # vLLM would raise it to 0.01 behind the trainer's back
                raise ValueError(f"{key}.temperature: must be 0 (greedy) or at least 0.01")
        if self.evaluate != EvaluateConfig() and not self.data.eval:
            raise ValueError("evaluate: there is nothing to evaluate on; set data.eval")
        if self.build and not self.score:
            raise ValueError("score: is required, because pairs are built from scores")
        if self.build and generate.samples_per_prompt < 2:
            raise ValueError("generate.samples_per_prompt: a pair needs at least 2 samples")
        if self.build and (generate.temperature == 0 or generate.top_k == 1):
            key = "top_k" if generate.temperature else "temperature"
            raise ValueError(f"generate.{key}: greedy samples are all the same, so they make no pair")
        decays_once = train and train.schedule != "constant" and train.state == "carry"
        if train and decays_once and self.iterations > train.schedule_iterations:
            raise ValueError(
                f"train.schedule_iterations: the {train.schedule} schedule ends after "
                f"{train.schedule_iterations} of the {self.iterations} iterations; raise it, "
                "or use train.schedule=constant"
            )
        return self

    def sampling_for(self, held_out: bool) -> GenerateConfig:
        if not held_out:
            return self.generate
        return self.generate.model_copy(update=self.evaluate.model_dump(exclude_none=True))

    def interpreter(self, stage: str) -> str | None:
        # `prepare` holds the policy's tokenizer, so it needs the libraries that `generate` has.
        section = getattr(self, "generate" if stage == "prepare" else stage)
        return section.python if isinstance(section, StageSection) else None
