"""The `train` section: what all algorithms share, then one class each."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from stages.core.config.deepspeed import read_deepspeed
from stages.core.config.fields import Bits, Dtype, ModelName, ModelStageSection, Section, Share, Text, listed

# What `build` makes of the scores for an algorithm to learn from.
Material = Literal["pairs", "winners", "advantages", "samples", "steps"]
Reference = Literal["initial", "previous"]


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    alpha: PositiveFloat = 32.0
    target_modules: Annotated[list[str], BeforeValidator(listed), Field(min_length=1)] = ["all-linear"]
    load_in_bits: Bits | None = None


class TrainConfig(ModelStageSection):
    UNKEYED = ModelStageSection.UNKEYED | {
        "nodes",
        "offload",
        "deepspeed",
        "empty_iteration",
        "processes",
        "zero_stage",
        "gradient_checkpointing",
        "packing",
        "flex_attention",
        "micro_batch_tokens",
        "logit_chunk_tokens",
        "save_seconds",
    }

    MATERIAL: ClassVar[Material]

    algorithm: str
    lora: LoraConfig | None = None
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
    empty_iteration: Literal["stop", "skip"] = "stop"
    dtype: Dtype = "auto"
    processes: PositiveInt = 1
    zero_stage: Annotated[int, Field(ge=0, le=3)] | None = None
    nodes: PositiveInt = 1
    offload: Literal["none", "optimizer", "all"] = "none"
    deepspeed: Annotated[dict[str, Any] | None, BeforeValidator(read_deepspeed)] = None
    gradient_checkpointing: bool = False
    packing: bool = True
    flex_attention: bool = True
    micro_batch_tokens: PositiveInt | None = None
    logit_chunk_tokens: PositiveInt = 512
    save_seconds: NonNegativeFloat = 600.0

    @property
    def deepspeed_stage(self) -> int | None:
        """The ZeRO stage in use, or None when training runs without DeepSpeed."""
        stage: int | None = (self.deepspeed or {}).get("zero_optimization", {}).get("stage", self.zero_stage)
        if stage is None and (self.processes > 1 or self.offload != "none" or self.deepspeed is not None):
            return 3 if self.offload == "all" else 2
        return stage

    @property
    def loss_reference(self) -> Reference | None:
        """Whose log-probs the objective reads, if any."""
        return None

    @property
    def bits(self) -> Bits | None:
        return self.lora.load_in_bits if self.lora else None

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        if self.processes % self.nodes:
            raise ValueError(
                f"processes counts the ranks of all nodes, so must be a multiple of {self.nodes}"
            )
        if self.zero_stage not in (None, self.deepspeed_stage):
            raise ValueError(f"zero_stage is {self.zero_stage}, but `deepspeed` says {self.deepspeed_stage}")
        least = {"none": 0, "optimizer": 1, "all": 3}[self.offload]
        if (self.deepspeed_stage or 0) < least:
            raise ValueError(f"offload: {self.offload} needs a zero_stage of at least {least}")
        if self.bits and self.deepspeed_stage == 3:
            raise ValueError("ZeRO-3 cannot shard the weights of lora.load_in_bits; use zero_stage 2")
        return self


class ReferencedConfig(TrainConfig):
    reference: Reference = "initial"

    @property
    def loss_reference(self) -> Reference | None:
        return self.reference


class DpoConfig(ReferencedConfig):
    MATERIAL = "pairs"

    algorithm: Literal["dpo"] = "dpo"
    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    beta: PositiveFloat = 0.1
    simpo_margin: NonNegativeFloat = 0.0
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    nll_weight: NonNegativeFloat = 0.0
    consistency_method: Literal["original", "consistency_avg", "consistency_dyn"] = "original"
    logprob_temperature: PositiveFloat | None = None

    @property
    def loss_reference(self) -> Reference | None:
        return None if self.loss == "simpo" else self.reference

    @model_validator(mode="after")
    def _check_margin(self) -> Self:
        if self.simpo_margin and self.loss != "simpo":
            raise ValueError("simpo_margin does nothing unless train.loss is simpo")
        return self


class PolicyGradientConfig(ReferencedConfig):
    MATERIAL: ClassVar[Material] = "advantages"

    kl_coef: NonNegativeFloat = 0.05
    clip_range: Annotated[float, Field(gt=0, lt=1)] = 0.2
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0

    @property
    def loss_reference(self) -> Reference | None:
        return self.reference if self.kl_coef else None


class PpoConfig(PolicyGradientConfig):
    MATERIAL = "samples"

    algorithm: Literal["ppo"]
    kl_coef: NonNegativeFloat = 0.2
    kl_control: Literal["adaptive", "fixed"] = "adaptive"
    kl_target: PositiveFloat = 6.0
    kl_horizon: PositiveInt = 10_000
    kl_penalty: Literal["kl", "abs", "mse"] = "kl"
    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    whiten_advantages: bool = True
    value_coef: PositiveFloat = 0.1
    value_clip_range: PositiveFloat = 0.2
    critic: ModelName | None = None
    step_rewards: bool = False


class RlooConfig(PolicyGradientConfig):
    algorithm: Literal["rloo"]


class GrpoConfig(PolicyGradientConfig):
    algorithm: Literal["grpo"]
    kl_coef: NonNegativeFloat = 0.04
    kl_bias_correction: bool = True
    clip_range_high: PositiveFloat | None = None
    average_over: Literal["tokens", "sequences"] = "tokens"


class BestOfKConfig(ReferencedConfig):
    MATERIAL = "winners"

    algorithm: Literal["best_of_k"]


class SftConfig(TrainConfig):
    MATERIAL = "samples"

    algorithm: Literal["sft"]


class RewardModelTrainConfig(TrainConfig):
    MATERIAL = "pairs"

    algorithm: Literal["reward_model"]


class PrmConfig(TrainConfig):
    MATERIAL = "steps"

    algorithm: Literal["prm"]
    after_error: Literal["cut", "keep"] = "cut"
    step_marker: Text | None = None
    step_separator: Text | None = None
    good_token: Text | None = None
    bad_token: Text | None = None


AlgorithmConfig = (
    DpoConfig
    | PpoConfig
    | RlooConfig
    | GrpoConfig
    | BestOfKConfig
    | SftConfig
    | RewardModelTrainConfig
    | PrmConfig
)
ALGORITHMS: dict[str, type[TrainConfig]] = {
    get_args(section.model_fields["algorithm"].annotation)[0]: section
    for section in get_args(AlgorithmConfig)
}
